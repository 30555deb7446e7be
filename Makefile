PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/installed
	$(BIN)/rpb train --workdir=runs/quickstart

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist=loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check rpb_jax experiments tests
	$(BIN)/ruff format --check rpb_jax experiments tests
	$(BIN)/mypy

.venv/installed: pyproject.toml setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
