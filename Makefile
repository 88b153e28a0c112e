PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# A test file to each core. More threads than that would only wait for each other.
PYTEST_ON_ALL_CORES := OMP_NUM_THREADS=1 RAY_worker_niceness=0 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: setup demo test test-slow test-cluster bench-setup bench lint constraints

setup: $(READY)  ## Install into .venv and fetch the models that the demo and tests use

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "raypath needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'from raypath.encoders.catalogue import *; image_encoder("resnet18"); image_encoder("test_resnet.r160_in1k"); text_encoder("minilm")'
	touch $@

demo: $(READY)  ## Run a synthetic study into raypath-demo/
	$(BIN)/python jobs/train.py

test: $(READY)
	$(PYTEST_ON_ALL_CORES) -m 'not slow and not cluster'

test-slow: $(READY)  ## Whole studies: demos, and real data if RAYPATH_TEST_DATA is set
	$(PYTEST_ON_ALL_CORES) -m slow

test-cluster: $(READY)  ## Jobs on a Ray cluster with S3 and MLflow servers, their failures, and installed copies
	$(BIN)/pytest -m cluster

bench-setup: $(READY)  ## Install the tools that raypath is compared with, each into its own environment
	$(BIN)/python -m benchmarks.workspace

bench: bench-setup  ## Every speed and scale comparison. It needs RAYPATH_TEST_DATA and idle cores
	$(BIN)/python -m benchmarks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

constraints:  ## Pin what .venv holds now. torch pins its own GPU libraries, which differ by platform
	echo '# The versions that the tests run on. Written by `make constraints`.' > constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable | grep -Eiv '^(nvidia-|cuda-|triton)' >> constraints.txt
