PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint setup

train: setup
	$(BIN)/python -m engine.train --phase word $(ARGS)

test: .venv/dev-ready
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/ready

# torch goes first, so that no other package's range picks a different build of it.
.venv/ready: requirements.txt pyproject.toml setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(shell grep '^torch==' requirements.txt)
	$(BIN)/pip install -q -r requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

.venv/dev-ready: requirements-dev.txt .venv/ready
	$(BIN)/pip install -q -r requirements.txt -r requirements-dev.txt
	touch $@
