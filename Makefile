PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test lint types wheel-check

demo: .venv/installed
	$(BIN)/omegabuffer demo

test: .venv/installed-dev lint types
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the package-dir mapping, so it reads a copy laid out as it is installed.
types: .venv/installed-dev
	copy=$$(mktemp -d) && trap 'rm -r $$copy' EXIT && \
	cp -r omegabuffer $$copy && cp -r agents supervised $$copy/omegabuffer && cd $$copy && \
	"$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p omegabuffer

wheel-check: .venv/installed
	bash .ci/wheel-check $(BIN)/python

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) was not found. Install it from python.org or with 'uv python install $(PYTHON_VERSION)', or run make PYTHON=/path/to/python." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/installed
