PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-slow lint docs benchmark gpu install

train: $(VENV)/installed-to-train
	$(BIN)/python train.py $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build $(ARGS)

benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)

gpu: install
	$(BIN)/python -m pytest tests/devices tests/cli/test_distributed.py
	$(BIN)/python -m benchmarks --device cuda --out benchmarks/records/gpu --only sine fc conv5 conv20 mini transformer lstm ragged whole_runs
	$(BIN)/python -m docs.generate

install: $(VENV)/installed

$(VENV)/installed-to-train: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ $(VENV)/installed-to-train

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "metalearn needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
