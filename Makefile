PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make PINS=` installs the latest versions. The second variable is for pip's build environments.
PINS ?= constraints.txt
INSTALL := PIP_CONSTRAINT=$(PINS) PIP_BUILD_CONSTRAINT=$(PINS) $(BIN)/python -m pip install --quiet

.PHONY: run test test-slow test-studies cuda-compiler lint docs

run: $(VENV)/installed
	$(BIN)/rpb train --workdir=runs/quickstart

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist=loadfile -m 'not slow and not studies'

test-slow: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 -m 'slow and not studies'

test-studies: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 -m studies

cuda-compiler: build/cuda/installed

lint: $(VENV)/installed-dev
	$(BIN)/ruff check rpb_jax experiments tests .ci
	$(BIN)/ruff format --check rpb_jax experiments tests .ci
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/python -m mkdocs build

$(VENV)/installed: pyproject.toml setup.cfg $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable ".[dev,docs]"
	touch $@

# In a folder of its own: JAX would look for a GPU whenever it found this plugin. Linux only.
build/cuda/installed: $(VENV)/installed-dev
	rm -rf $(@D)
	jax=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && \
	$(INSTALL) --no-deps --target $(@D) \
		jax-cuda12-pjrt==$$jax jax-cuda12-plugin==$$jax nvidia-cuda-nvcc-cu12==12.9.86
	touch $@
