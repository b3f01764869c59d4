PYTHON ?= python3
BIN := .venv/bin
export MLFLOW_DISABLE_TELEMETRY ?= true

# The newest CUDA that the NVIDIA driver runs, as 12 or 13. Empty where there is no driver.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -1)
CUPY := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cu12,cu13))
# The tests compile kernels, which needs no GPU.
TEST_CUPY := $(or $(CUPY),cu13)
MOCK := .venv-mock-gpu
GPU_RECORD ?= outputs/gpu-tests.json
WORKERS ?= 2
# tests/conftest.py puts the files in order, the longest first.
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder --durations 15

ifeq ($(CUPY),cu12)
# The pinned versions are those of CUDA 13, and nvcc is a Python package only from CUDA 13 on.
PIP := $(BIN)/pip install --quiet
TORCH := .venv/.torch-cu12
else
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NVCC := ,nvcc
endif

.PHONY: run test test-slow lint test-gpu test-mock-gpu test-slurm perf

run: .venv/.run-$(CUPY)
	$(BIN)/kernrig

test: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m "not gpu and not mock_gpu and not slurm and not slow" $(IN_PARALLEL)

test-slow: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m slow $(IN_PARALLEL)

test-mock-gpu: $(MOCK)/.built
	$(MOCK)/bin/pytest tests/gpu tests/mock_gpu -m mock_gpu --mock-gpu $(IN_PARALLEL)

lint: .venv/.dev-$(TEST_CUPY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest tests/gpu -m gpu --gpu-record $(GPU_RECORD)

test-slurm: .venv/.dev-$(TEST_CUPY)
	$(BIN)/pytest -m slurm

perf: .venv/.dev-$(TEST_CUPY)
	$(BIN)/python perf/speed.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kernrig needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The torch that pip finds by itself is built for CUDA 13, which this driver cannot run.
.venv/.torch-cu12: | $(BIN)/pip
	@if [ -n "$(TORCH_INDEX)" ]; then $(PIP) --force-reinstall --index-url "$(TORCH_INDEX)" "torch>=2.11"; fi
	@$(BIN)/python -c 'import torch; assert torch.version.cuda.startswith("12.")' 2>/dev/null || { \
	  echo "This NVIDIA driver runs CUDA $(CUDA) at most, and the usual build of torch needs CUDA 13."; \
	  echo "Take the --index-url for CUDA 12 from PyTorch's installation page, and run:"; \
	  echo "    make $(or $(MAKECMDGOALS),run) TORCH_INDEX=THAT_URL"; exit 1; } >&2
	@touch $@

.venv/.run-$(CUPY): pyproject.toml constraints.txt $(TORCH) | $(BIN)/pip
	@echo "Installing into .venv$(if $(CUPY), with CuPy for CUDA $(CUDA)); the first time takes a few minutes"
	$(PIP) --editable ".$(if $(CUPY),[$(CUPY)$(NVCC)])"
	@touch $@

.venv/.dev-$(TEST_CUPY): pyproject.toml constraints.txt $(TORCH) | $(BIN)/pip
	@echo "Installing into .venv with the test tools; the first time takes a few minutes"
	$(PIP) --editable ".[dev,$(TEST_CUPY)$(NVCC)]"
	@touch $@

# With ===, pip does not take a build of that version for the CPU alone.
$(MOCK)/.installed: pyproject.toml constraints.txt
	@echo "Installing the CUDA build of torch into $(MOCK), which takes about 6 GB"
	$(PYTHON) -m venv $(MOCK)
	$(MOCK)/bin/pip install --quiet --constraint constraints.txt "$$(sed -n 's/^torch==/torch===/p' constraints.txt)" --editable ".[mock-gpu]"
	@touch $@

$(MOCK)/.built: $(MOCK)/.installed tests/mock_gpu/build.py $(wildcard tests/mock_gpu/native/*) tests/mock_gpu/site/tensor_map.h
	$(MOCK)/bin/python -m tests.mock_gpu.build
	@touch $@
