PYTHON ?= python3
DEVICE ?= cpu
TORCH ?= torch==2.13.0
BIN := .venv/bin
STAMP := .venv/.installed

.PHONY: setup demo test test-all lint docs benchmarks

setup: $(STAMP)

# torch goes first, or the open range in pyproject.toml would take the newest release.
$(STAMP): pyproject.toml setup.py $(wildcard src/magneto/_guards/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow"

test-all: setup
	$(BIN)/python -m pytest --numprocesses 2

docs: setup
	$(BIN)/python docs/stop_reasons.py

benchmarks: setup
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/page.py --device $(DEVICE)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
