# Every target sets up what it needs in .venv, at the versions in constraints.txt.
# Override PYTHON or TORCH to use others. Another torch has its own requirements, so it turns the lock off.
PYTHON ?= python3
VENV := .venv
ifndef TORCH
TORCH := torch==2.13.0
TRITON := triton==3.9.0; sys_platform == 'linux' and python_version >= '3.11'
LOCK := constraints.txt
endif
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# Only the modules that get imported are compiled, and each once: the suite starts many processes.
unexport PYTHONDONTWRITEBYTECODE

RUN := $(VENV)/bin/python
PIP := $(RUN) -m pip install --quiet --no-compile $(addprefix --constraint ,$(LOCK))
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest --quiet --tb=short --disable-warnings \
	--numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
NATIVE := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-slow test-newest lock lint format bench reproduce docs wheel gpu-check

# A virtual machine's scheduler may leave two spinning threads on one core, which costs milliseconds in every call.
demo bench: export OMP_PROC_BIND ?= true

demo: $(VENV)/.demo
	@$(RUN) -m benchmarks.demo

test: $(VENV)/.dev
	@$(PYTEST) -m "not slow" -rfE $(ARGS)

test-slow: $(VENV)/.dev
	@$(PYTEST) -m slow $(ARGS)

# Both suites, on the newest release of everything, torch too.
test-newest:
	rm -rf .venv-newest
	$(MAKE) test test-slow VENV=.venv-newest TORCH=torch

# The lock moves only to versions that pass.
lock:
	rm -rf .venv-newest
	$(MAKE) .venv-newest/.wheel test test-slow VENV=.venv-newest LOCK=
	.venv-newest/bin/python scripts/lock.py > .venv-newest/constraints.txt
	mv .venv-newest/constraints.txt constraints.txt

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES) && echo "clang-format: no changes"

format: $(VENV)/.dev
	$(RUN) -m ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

bench: $(VENV)/.dev
	for part in grid targets end_to_end adapters caches; do $(RUN) -m benchmarks.$$part || exit 1; done
	$(RUN) -m benchmarks.constraints --only targets
	$(RUN) -m benchmarks.report

reproduce: $(VENV)/.dev
	$(RUN) -m benchmarks.reproduce

docs: $(VENV)/.dev
	$(RUN) -m mkdocs build --strict

# The wheel is built from the source archive, so nothing that lies around in the checkout gets into it.
wheel: export MDM_KERNELS_CUDA ?= ON
wheel: $(VENV)/.wheel
	rm -rf build/wheel
	MDM_KERNELS_STRICT=1 $(RUN) -m build --outdir build/wheel
	$(RUN) -m auditwheel repair --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# For a GPU machine with no network: it uses that machine's own Python, torch and Triton.
gpu-check:
	PATH="$(subst $(CURDIR)/$(VENV)/bin:,,$(PATH))" $(PYTHON) -B -m scripts.gpu_check $(ARGS)

$(VENV)/.wheel: $(LOCK)
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(PIP) build "auditwheel>=6.4" patchelf
	touch $@

$(VENV)/.base: $(LOCK)
	test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)" "setuptools>=70.1" "pybind11>=2.12" "cmake>=3.22" ninja
	touch $@

# The demo runs on the CPU, so it does not wait for nvcc.
$(VENV)/.demo: $(NATIVE) $(VENV)/.base
	@echo "Compiling the CPU kernels ..."
	MDM_KERNELS_CUDA=OFF $(PIP) --no-build-isolation --editable .
	touch $@

# A CUDA build of torch has brought the one Triton that it allows.
$(VENV)/.dev: $(NATIVE) $(VENV)/.base
	@echo "Installing the test tools and compiling the kernels ..."
	$(if $(TRITON),$(RUN) -m pip show --quiet triton 2>/dev/null || $(PIP) "$(TRITON)")
	$(PIP) --no-build-isolation --editable ".[dev]"
	touch $@ $(VENV)/.demo
