# Each target sets up .venv first, with the versions in constraints.txt.
PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

.PHONY: demo test gpu lint docs

demo: .venv/.plain
	$(BIN)/a2c-variants ablate demo --out results

# The tests' networks are tiny, so a second thread in each of the two test processes would only get in the way.
# A GPU is hidden, as device="auto" would take it in tests that are written for the CPU.
test: .venv/.dev
	CUDA_VISIBLE_DEVICES= $(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist loadfile

gpu: .venv/.dev
	$(ONE_THREAD) $(BIN)/pytest -m cuda tests/test_cuda.py tests/engines/torch/test_gpu.py
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

.venv/.plain: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/.plain

$(BIN)/python:
	$(PYTHON) -m venv .venv
