# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Packages are installed uncompiled, so Python must be free to keep the bytecode of those it uses.
unexport PYTHONDONTWRITEBYTECODE
# .venv has JAX for CPUs unless you add more, and `sdm train` would stop on a host with a GPU.
ifeq ($(wildcard $(addprefix .venv/lib/*/site-packages/,jax_plugins libtpu)),)
export JAX_PLATFORMS ?= cpu
endif

.PHONY: install demo model builtin small scr4tch scr4tch-builtin smoke test test-quick lint

install: .venv/installed

demo: .venv/installed
	$(BIN)/sdm train --config configs/quick.py
	$(BIN)/sdm probe --config configs/quick.py

model: demo
	$(BIN)/sdm export --model runs/quick --out models/quick

# Trains the package's own model again, and replaces it.
builtin: .venv/installed
	$(BIN)/sdm extract --config configs/builtin.py
	$(BIN)/sdm train --config configs/builtin.py
	$(BIN)/sdm probe --config configs/builtin.py
	$(BIN)/sdm export --model runs/builtin --out sdm_jax/builtin --without-backbone

# Trains the package's model of the paper's architecture again, and replaces it.
small: .venv/installed
	$(BIN)/sdm train --config configs/small.py
	$(BIN)/sdm export --model runs/small --out sdm_jax/small --without-backbone

scr4tch: .venv/installed
	$(BIN)/sdm train --config configs/scr4tch_simple.py
	$(BIN)/sdm probe --config configs/scr4tch_simple.py

# Trains the package's own Scr4tch again, and replaces it.
scr4tch-builtin: .venv/installed
	$(BIN)/sdm train --config configs/scr4tch_builtin.py
	$(BIN)/sdm probe --config configs/scr4tch_builtin.py
	$(BIN)/sdm export --model runs/scr4tch_builtin --out sdm_jax/scr4tch/builtin

smoke: .venv/installed
	$(BIN)/sdm train --config configs/smoke.py

# A worker takes whole files, in the order of tests/slow.txt. Compiled programs stay in .jax_cache.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: .venv/installed-dev
	$(PYTEST)

# Leaves out the files in tests/slow.txt.
test-quick: .venv/installed-dev
	$(PYTEST) --quick

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

include kubric.mk

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@
