# Each target sets up what it needs in $(VENV). For a GPU: make demo EXTRAS=cuda
VENV ?= .venv
EXTRAS ?=
# Python 3.12 runs a newer and faster JAX than 3.11 does.
PYTHON ?= $(shell for python in python3.12 "$$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python python3; \
	do "$$python" -c '' 2>/dev/null && echo "$$python" && break; done)
PYTHON_3_11 ?= $(or $(lastword $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.11*/bin/python)),3.11)

BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/pip install
INSTALLED := $(VENV)/installed-$(EXTRAS)
DEMO := runs/demo
comma := ,
# Without cached bytecode, each process that a test starts takes 4 s longer to import JAX.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest gpu gpu-wheels lint install

demo: install
	$(BIN)/adageo demo --out $(DEMO) $(DEMO_FLAGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Paper-size compiling for H100s and TPU, and the longest runs. Needs EXTRAS=cuda, but no GPU.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# Convert, replay, train and evaluate on Python 3.11, at the lowest declared versions. Needs uv.
LOWEST_VENV ?= .venv-lowest
UV ?= uv
test-lowest:
	$(UV) venv --quiet --clear --python $(PYTHON_3_11) $(LOWEST_VENV)
	$(UV) pip install --quiet --python $(LOWEST_VENV) --resolution lowest-direct --editable .
	$(UV) pip install --quiet --python $(LOWEST_VENV) hypothesis pytest pytest-xdist
	$(LOWEST_VENV)/bin/pytest --numprocesses 2 tests/workflows/test_main_job.py

# Every check that needs a GPU, within 10 minutes, with the Python on the PATH and no network.
gpu:
	python3 tests/gpu.py $(or $(OUT),runs/gpu) $(GPU_FLAGS)

# On a machine with a network: the packages that `make gpu` installs first.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --python-version 3.12 --dest .whl \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--requirement tests/gpu_wheels.txt

# mypy and import-linter read the built package, which has configs, converters and eval inside it.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy client/adageo_client.py
	rm -rf build/package build/lib
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target build/package .
	cd build/package && $(abspath $(BIN))/mypy -p adageo_jax \
		--config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache
	cd build/package && $(abspath $(BIN))/lint-imports --config $(CURDIR)/pyproject.toml

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALLER) --quiet --editable ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
