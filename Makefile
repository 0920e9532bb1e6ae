PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
JOBS ?= 2
CONDA ?= micromamba
# CUDA 12.8 is the oldest that knows sm_120, and what it builds runs on CUDA 12 and 13 drivers.
WHEEL_CUDA ?= build/cuda-12.8
WHEEL_ARCHITECTURES := 7.5 8.0 9.0 10.0 12.0+PTX
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
# Test processes run side by side, so an idle thread must not spin.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q
DEMO := $(BIN)/fusezoo-train experiment=llama data.tokenizer=bpe data.vocab_size=8192 data.batch_size=32 \
	data.val_tokens=8192 trainer.max_steps=60 trainer.validate_every=20 schedule.warmup_steps=10 \
	optim.max_grad_norm=null sample.length=0 overwrite=true
NATIVE = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test lint bench test-cuda test-gpu-check test-nvcc test-install wheel gpu-check clean

build: $(VENV)/.runtime
	$(BIN)/python -m csrc

$(VENV)/.runtime: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) '$(TORCH)' 'setuptools>=77'
	$(INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	$(INSTALL) --no-build-isolation --editable '.[test,lint]'
	touch $@

demo: build
	$(DEMO) layers=stock optim=adamw run_dir=runs/demo/stock
	$(DEMO) layers=fused optim=merged_adamw run_dir=runs/demo/fused
	$(BIN)/fusezoo-compare runs/demo/stock runs/demo/fused --out runs/demo

test: build $(VENV)/.development
	$(PYTEST) -n $(JOBS) $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fusezoo -p csrc -p benchmarks -m setup
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	PYTHONPATH=src $(BIN)/lint-imports

bench: build $(VENV)/.development
	$(BIN)/python -m benchmarks $(ARGS)

test-cuda: build $(VENV)/.development
	$(PYTEST) -n $(JOBS) --emulator -m kernel $(ARGS)

test-gpu-check: build $(VENV)/.development
	FUSEZOO_CHECK_REHEARSAL=1 $(PYTEST) tests/cuda/test_gpu_check.py -k bare_machine

test-nvcc: build $(VENV)/.development
	FUSEZOO_CHECK_NVCC=1 $(PYTEST) tests/cuda/test_compiled.py

test-install: $(VENV)/.development
	FUSEZOO_CHECK_INSTALL=1 $(PYTEST) tests/test_installed.py

wheel: $(VENV)/.development $(WHEEL_CUDA)/bin/nvcc
	$(WHEEL_CUDA)/bin/nvcc --version | grep 'release 12\.8,' || { echo 'WHEEL_CUDA must be CUDA 12.8'; exit 1; }
	rm -rf build/lib.* build/bdist.*
	CUDA_HOME=$(abspath $(WHEEL_CUDA)) FUSEZOO_CUDA=1 TORCH_CUDA_ARCH_LIST='$(WHEEL_ARCHITECTURES)' \
		$(BIN)/python -m build --wheel --no-isolation

build/cuda-12.8/bin/nvcc:
	$(CONDA) create --yes --prefix $(CURDIR)/build/cuda-12.8 --override-channels --channel conda-forge \
		cuda-nvcc-impl=12.8 cuda-cudart-static=12.8

# With the torch that $(PYTHON) already has: it installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

clean:
	rm -rf build dist ops/*.so
