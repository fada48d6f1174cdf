# make run ARGS="--run.steps 5" RANKS=2
PYTHON ?= python3
RANKS ?= 1
BIN := .venv/bin
# One rank needs no torchrun, which by default kills a rank that takes over 30 seconds to save.
TORCHRUN := $(BIN)/torchrun --standalone --shutdown-timeout 600 --nproc-per-node $(RANKS)

.PHONY: run test lint

run: .venv/.run
	$(if $(filter 1,$(RANKS)),$(BIN)/python,$(TORCHRUN)) train.py quickstart $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.run: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[plot]"
	touch $@

.venv/.dev: .venv/.run
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
