# make run ARGS="--run.steps 5" RANKS=2
PYTHON ?= python3
RANKS ?= 1
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.run
	$(BIN)/torchrun --standalone --nproc-per-node $(RANKS) train.py quickstart $(ARGS)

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
