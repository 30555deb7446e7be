PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow test-studies lint docs

run: $(VENV)/installed
	$(BIN)/rpb train --workdir=runs/quickstart

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist=loadfile -m 'not slow and not studies'

test-slow: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 -m 'slow and not studies'

test-studies: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 -m studies

lint: $(VENV)/installed-dev
	$(BIN)/ruff check rpb_jax experiments tests
	$(BIN)/ruff format --check rpb_jax experiments tests
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/python -m mkdocs build

$(VENV)/installed: pyproject.toml setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev,docs]"
	touch $@
