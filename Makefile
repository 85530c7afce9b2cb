VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: python setup sweep test test-all test-models lint schema install-check gpu-check

setup: .venv/installed

python:
	@$(PYTHON) -V 2>/dev/null | grep -qF ' $(VERSION).' || { echo "This needs Python $(VERSION), the latest that Ray \
	supports. Get it with 'uv python install $(VERSION)' or from python.org, or name yours: make PYTHON=PATH" >&2; exit 1; }

# torch goes first and alone, so that a build for this machine is kept if pip is set up to find one.
.venv/installed: pyproject.toml constraints.txt .python-version | python
	$(BIN)/python -V 2>/dev/null | grep -qF ' $(VERSION).' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,graphs,huggingface,imaging,lightning,onnx]'
	touch $@

sweep: setup
	$(BIN)/orchestrate sweep digits

# A few minutes: every package, and one real Ray.
test: setup
	$(PYTEST) -m 'not slow'

test-all: setup
	$(PYTEST)

# The pretrained models that some tests need, about 500 MB. Without them, those tests are skipped.
test-models: setup
	$(BIN)/python tests/pretrained.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS names parts, or is --cpu for a small run without a GPU. See docs/gpu.md.
gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# After any change to the keys of the experiment file.
schema: setup
	$(BIN)/python -m orchestration.config.schema

# Installs the last commit from a wheel and from a git URL, and uses each as a newcomer would.
install-check: python
	PYTHON=$(PYTHON) tests/install_check.sh
