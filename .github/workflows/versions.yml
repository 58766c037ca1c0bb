name: Versions

# constraints.txt pins what CI tests. This tries the two ends of the ranges in pyproject.toml.
on:
  pull_request:
    paths: ["pyproject.toml", "fedbench/**", "tests/**", ".github/workflows/versions.yml"]
  # A new torch can break fedbench/utils/batching.py with no change here.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        resolution: [lowest-direct, highest]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: bash .github/test_versions.sh ${{ matrix.resolution }} "$RUNNER_TEMP/venv"
