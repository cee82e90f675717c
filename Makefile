# Every target but gpu sets up .venv first. Choose another Python or torch like this: make test PYTHON=python3.12 TORCH=torch==2.14.1
PYTHON ?= python3
VENV ?= .venv
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
PYTEST_ARGS ?=

BIN := $(VENV)/bin

.PHONY: example test quick lint gpu clean

example: $(VENV)/.examples
	$(BIN)/python examples/finetune_gpt2.py

test: $(VENV)/.test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

quick: $(VENV)/.test
	$(BIN)/python -m pytest -m "not slow" $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs nothing, so that it works offline: it uses .venv if there is one, and else $(PYTHON) as it is.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

clean:
	rm -rf $(VENV) .venv-* build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.examples $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
