PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup sweep test lint schema install-check

setup: .venv/installed

# torch goes first and alone, so that a build for this machine is kept if pip is set up to find one.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,graphs,huggingface,imaging,onnx]'
	touch $@

sweep: setup
	$(BIN)/orchestrate sweep digits

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After any change to the keys of the experiment file.
schema: setup
	$(BIN)/python -m orchestration.config.schema

# Installs the last commit from a wheel and from a git URL, and uses each as a newcomer would.
install-check:
	PYTHON=$(PYTHON) tests/install_check.sh
