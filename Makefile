PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Installing skips bytecode, so the first import must keep it, or every process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install

demo: install
	$(BIN)/probgraph demo --overwrite

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
