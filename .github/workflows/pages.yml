name: Publish the boards and the manual

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/.docs
      - name: Fetch the data for the examples. A page whose data is missing says so.
        run: |
          for name in $(ls leaderboards); do
            case $name in *.*|_*|*suite|picai*) continue ;; esac
            timeout 120 .venv/bin/fedbench download "$name" || echo "::warning::No examples of $name"
          done
      - run: make site
        env:
          FEDBENCH_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
