PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The Megatron tests run on this version too, beside the one in constraints.txt.
NEWEST_MEGATRON := 0.21.0
SECOND_MEGATRON := .venv/newest-megatron/megatron_core-$(NEWEST_MEGATRON).dist-info

.PHONY: train quick test test-all lint bench convergence gpu-check

# ARGS takes a config file and key=value overrides: make train ARGS="train.steps=200"
train: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" launch/local.sh $(ARGS)

# With cached bytecode, the many processes that tests start need not compile the source again.
test: lint $(SECOND_MEGATRON)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-all: lint $(SECOND_MEGATRON)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

QUICK := tests/linear tests/modules/test_blocks.py tests/ops/test_basic_ops.py tests/debug/test_precision.py \
	tests/debug/test_statistics.py
quick: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile -m "not interpreter and not gpu" -k "not inductor" $(QUICK) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The CPU figures of the docs, in runs/bench. ARGS="--only growth communication" runs parts.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/bench.py $(ARGS)

# The loss under each recipe, in runs/convergence. ARGS="--group optimizer" runs another group.
convergence: $(INSTALLED)
	$(BIN)/python benchmarks/convergence.py $(ARGS)

# Installs nothing. The machine's own torch and triton are used if it has them, else those in .venv.
HAS_TORCH = $(PYTHON) -c "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
gpu-check:
	@$$($(HAS_TORCH) || [ ! -e $(INSTALLED) ] && echo $(PYTHON) || echo $(BIN)/python) benchmarks/gpu_check.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# It asks for Python 3.12, but needs only two small things of that, which the tests supply.
$(SECOND_MEGATRON): | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --python-version 3.12 --only-binary=:all: \
		--target $(@D) megatron-core==$(NEWEST_MEGATRON)
