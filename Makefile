PYTHON ?= python3
NEWER_PYTHON ?= python3.12
EXP ?=
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
PINS := .ci/constraints.txt
INSTALLED := $(VENV)/.installed
ORACLES := $(VENV)/oracles
PEER := $(VENV)/pfl
TEST_PYTHON = $(firstword $(wildcard $(ORACLES)/bin/python) $(BIN)/python)
# The extra for this machine's GPU, if it has one. CUDA 13 needs driver 580, and Turing or later.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && /^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }')

.PHONY: run install oracles test test-oracles test-all test-newest stress lint docs bench compare pins

run: $(INSTALLED)
	@$(BIN)/fl-jax run $(EXP) $(ARGS)

install: $(INSTALLED)

# PyTorch, transformers, the trackers and the GPU's compiler, without which some tests skip. They get
# a layer of their own over .venv, so that PyTorch's CUDA libraries never replace JAX's.
SITE := -c 'import site; print(site.getsitepackages()[0])'
oracles: $(INSTALLED)
	$(PYTHON) -m venv --without-pip $(ORACLES)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(ORACLES)/bin/python $(SITE))/beneath.pth"
	$(ORACLES)/bin/python -m pip install --quiet --constraint $(PINS) --editable ".[oracles,$(or $(CUDA),aot)]"

PYTEST = $(TEST_PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile
test: $(INSTALLED)
	$(PYTEST) -m "not download" $(ARGS)

# The files with tests that `make test` skips until `make oracles` has run.
NEED_ORACLES := tests/pretrained tests/test_manual.py tests/training/test_h100.py \
	tests/speech/test_ctc.py tests/evaluation/test_normalizers.py tests/runs/test_trackers.py
test-oracles: oracles
	$(MAKE) test ARGS="$(NEED_ORACLES) $(ARGS)"

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

# All the tests on Python 3.12, for which the pins name JAX 0.11, in an environment of their own.
test-newest:
	$(MAKE) oracles PYTHON=$(NEWER_PYTHON) VENV=.venv/newest
	$(MAKE) test-all PYTHON=$(NEWER_PYTHON) VENV=.venv/newest

stress: $(INSTALLED)
	$(BIN)/python -m tests.stress.kill_at_random $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual, in site/. `.venv/bin/zensical serve` shows it.
docs: $(INSTALLED)
	$(BIN)/zensical build --clean --strict

bench: $(INSTALLED)
	@for workload in sentences tiny small medium ragged cnn fedsgd; do $(BIN)/fl-jax bench $$workload $(ARGS) || exit; done
	@$(BIN)/fl-jax bench tiny --sweep $(ARGS)

# pfl-research gets an environment of its own, since it pins other versions of shared packages.
compare: $(INSTALLED) $(PEER)/.installed
	@$(BIN)/python benchmarks/against_pfl.py --peer-python $(PEER)/bin/python $(ARGS)
	@$(BIN)/python benchmarks/against_transformers.py --peer-python $(PEER)/bin/python

$(PEER)/.installed: benchmarks/requirements.txt
	@$(PYTHON) -m venv $(PEER)
	@$(PEER)/bin/pip install --quiet --requirement $< >&2
	@touch $@

# Needs uv. Run it after a change to the requirements in setup.cfg.
pins:
	uv pip compile setup.cfg --extra dev --extra oracles --extra aot --extra cuda --extra cuda12 \
		--universal --python-version 3.11 --no-header --no-annotate --output-file $(PINS)

$(INSTALLED): setup.cfg $(PINS)
	@echo "Installing into $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --constraint $(PINS) --editable ".[dev$(CUDA:%=,%)]" >&2
	@touch $@
