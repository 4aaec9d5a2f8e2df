PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An editable install has no bytecode, and some systems forbid Python to write it as it runs.
COMPILE := @$(BIN)/python -m compileall -q backend sessions tui

.PHONY: run test quick lint check bench docs recording

run: $(VENV)/.installed
	$(COMPILE)
	@$(BIN)/kvchat $(ARGS)

test: $(VENV)/.installed-dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

quick: $(VENV)/.installed-dev
	$(COMPILE)
	$(BIN)/pytest --numprocesses=2 --dist=worksteal --quick -rfE $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/typecheck.py
	$(BIN)/lint-imports

check: test lint

bench: $(VENV)/.installed-dev
	$(COMPILE)
	@$(BIN)/python -m tests.bench $(ARGS)

docs: $(VENV)/.installed-dev
	$(BIN)/python scripts/reference.py

recording: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.recording

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvchat needs Python 3.11 or newer. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
