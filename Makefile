PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
export MLFLOW_DISABLE_TELEMETRY ?= true

# The newest CUDA that the NVIDIA driver runs, as 12 or 13. Empty where there is no driver.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -1)
CUPY := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cu12,cu13))
# The tests compile kernels with NVRTC, which needs no GPU.
TEST_CUPY := $(or $(CUPY),cu13)

.PHONY: run test lint test-gpu test-slurm perf

run: .venv/.run-$(CUPY)
	$(BIN)/kernrig

test: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m "not gpu and not slurm" --numprocesses 2 --dist loadfile

lint: .venv/.dev-$(TEST_CUPY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m gpu

test-slurm: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m slurm

perf: .venv/.dev-$(TEST_CUPY)
	$(BIN)/python perf/speed.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kernrig needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run-$(CUPY): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv$(if $(CUPY), with CuPy for CUDA $(CUDA)); the first time takes a few minutes"
	$(PIP) --editable ".$(if $(CUPY),[$(CUPY)])"
	@touch $@

.venv/.dev-$(TEST_CUPY): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv with the test tools; the first time takes a few minutes"
	$(PIP) --editable ".[dev,$(TEST_CUPY)]"
	@touch $@
