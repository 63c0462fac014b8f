PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
# Large downloads live outside the checkout, so that every clone shares them.
export TRAINGATE_DEV_CACHE ?= $(HOME)/.cache/traingate
export PATH := $(BIN):$(PATH)

.PHONY: setup demo test lint format test-clusters test-frameworks test-corpus bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	mkdir -p build/demo
	cd build/demo && rm -f traingate.yaml train.py && $(BIN)/traingate init --example && $(BIN)/traingate run
	@echo
	@echo "Now plant a silent bug (the loss still falls, and the exit code is 0) and see it caught:"
	@echo "  $(VENV)/bin/traingate run -f build/demo/traingate.yaml --set env.BUG=unshifted-labels"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

# Most end-to-end tests wait for a job, so more workers than cores is quicker.
test: lint
	$(BIN)/pytest -q -n 4 --dist worksteal

test-clusters: setup
	$(BIN)/pytest -q -n 3 --dist loadgroup tests/clusters

test-frameworks: setup
	$(BIN)/pytest -q -n 2 tests/frameworks

test-corpus: setup
	$(BIN)/pytest -q -n 2 tests/corpus

bench: setup
	status=0; for script in bench/speed_*.py; do $(BIN)/python $$script || status=1; done; exit $$status
