name: Verify entries

# This executes submitted code. It must stay on `pull_request`, with a read-only token and no secrets.
on:
  pull_request:
    paths: ["leaderboards/**"]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the base branch's fedbench, so that an entry cannot bring its own verifier
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git worktree add "$RUNNER_TEMP/base" "$BASE"
          cd "$RUNNER_TEMP/base"
          pip install --constraint constraints.txt ".[privacy,nnunet]"
      - name: Allow the namespace that takes the network from submitted code
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - name: Verify each new or changed entry
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: bash "$RUNNER_TEMP/base/leaderboards/verify_changed.sh" "$BASE"
