PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint format boards verify site

demo: .venv/.core
	$(BIN)/fedbench demo
	@echo "To have the fedbench command in this shell: source .venv/bin/activate"

# One thread each, as idle threads spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

# Where Python writes no bytecode, each process that a test starts would compile the package again.
COMPILE := $(BIN)/python -m compileall -q fedbench

test: lint
	$(COMPILE)
	$(PYTEST) --numprocesses 2 -m "not slow"

# A third worker fills the time in which deployments wait.
test-slow: .venv/.dev
	$(COMPILE)
	$(PYTEST) --numprocesses 3 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

boards: .venv/.core
	$(BIN)/fedbench leaderboard --update
	$(BIN)/python leaderboards/update_readme.py

verify: .venv/.dev
	$(BIN)/fedbench verify leaderboards --repeats 1 --jobs 2

site: .venv/.docs
	rm -rf site
	$(BIN)/python -m docs.build_site
	cp site/manual/README.html site/manual/index.html

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[docs]"
	touch $@ .venv/.core

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ .venv/.core .venv/.docs
