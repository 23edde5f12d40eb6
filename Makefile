# Each target sets up what it needs in .venv, with nothing but Python 3.11 or later.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# NVIDIA's assembler, for the tests alone. Without its dependencies it is one 37 MB wheel.
PTXAS := nvidia-cuda-nvcc==13.0.88

QUICK_TESTS := tests/lit tests/dialects/test_examples.py tests/interpreter/test_tile.py tests/project/test_layering.py

# Prints the extra that suits the installed driver, such as [cuda13]; or nothing if there is no GPU.
define CUDA_EXTRA
import ctypes
try:
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) == driver.cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value >= 12000:
        print("[cuda13]" if version.value >= 13000 else "[cuda12]")
except OSError:
    pass
endef
export CUDA_EXTRA

.PHONY: run quick test lint format docs dev clean

run: .venv/installed
	$(BIN)/warploom-run examples/matmul.mlir --check

# The tests that take under a minute in all.
quick: dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q $(QUICK_TESTS) $(PYTEST_FLAGS)

test: dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(PYTEST_FLAGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

format: dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Rewrites docs/reference from the docstrings.
docs: .venv/installed
	$(BIN)/python -m warploom.tools.reference docs/reference

dev: .venv/installed-dev

clean:
	rm -rf .venv build dist *.egg-info .pytest_cache .ruff_cache .hypothesis

.venv/installed: pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("warploom needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".$$($(BIN)/python -c "$$CUDA_EXTRA")"
	@touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps $(PTXAS) || echo "There is no ptxas for this platform: the tests that assemble PTX will skip."
	@touch $@
