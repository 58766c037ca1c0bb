name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/mirror
          key: mirror-${{ hashFiles('fedbench/datasets/**') }}
          restore-keys: mirror-
      - run: make .venv/.dev
      - run: .venv/bin/python download/build_mirror.py ~/mirror
      # Simulators need a network namespace, which Ubuntu keeps from unprivileged users.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: FEDBENCH_MIRROR=~/mirror bash .ci/run
        env:
          PYTEST_ADDOPTS: --forbid-skips
