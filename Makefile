PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-newest lint bench

demo: $(VENV)/.base
	$(BIN)/patchsweep demo

# Idle threads must sleep, or the two processes fight for the cores.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses 2 --dist loadfile

# The same in an environment of its own, with the newest release of every dependency.
test-newest:
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=.venv-newest PIP_ARGS="--upgrade --upgrade-strategy eager" --what-if pyproject.toml

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/sweep.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PIP_ARGS can pin a build of PyTorch, such as a small one for the CPU.
$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . $(PIP_ARGS)
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[all,$*]" $(PIP_ARGS)
	touch $@ $(VENV)/.base
