#!/usr/bin/env bash
# Runs the demo and the table tests at one end of the ranges in pyproject.toml. Needs uv.
set -euo pipefail
usage="usage: test_versions.sh lowest-direct|highest VENV"
resolution="${1:?$usage}"
venv="$(realpath "${2:?$usage}")"
cd "$(dirname "$0")/.."

uv venv --python 3.11 "$venv"
uv pip install --python "$venv" --resolution "$resolution" --editable ".[privacy,spss]"
# A second step, because the test tools have no lower bounds.
uv pip install --python "$venv" hypothesis openpyxl pytest pytest-xdist

export FEDBENCH_OFFLINE=1
(cd "$venv" && bin/fedbench demo)
"$venv/bin/python" -m pytest --numprocesses 2 --dist loadfile tests/{adapters,core,harmonize,own,spc_data}
