# Each target sets up what it needs in .venv. ARGS goes to the program that it runs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
# The commits whose public API must keep working.
RELEASES := 09dc24e 2825772
CPP := $(shell find cpp tests benchmarks -name '*.cc' -o -name '*.h')

.PHONY: demo test test-slow bench bench-models bench-layers bench-bounded bench-scaling bench-arm lint clean
.SECONDARY:

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

test: $(VENV)/extra-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/extra-test
	$(PYTEST) -m slow $(ARGS)

bench: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.movement $(ARGS)

# ARGS goes to the networks alone, and then the layers are left out.
bench-models: $(if $(ARGS),,bench-layers) $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.models $(ARGS)

bench-layers: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.layers $(ARGS)

bench-bounded: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.bounded $(ARGS)

bench-scaling: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-arm: $(BIN)/python
	$(BIN)/python benchmarks/arm_loops.py $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	$(foreach release,$(RELEASES),$(BIN)/griffe check jax_blocked --against $(release) &&) true
	$(BIN)/clang-format --dry-run --Werror $(CPP)

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'

$(VENV)/built: pyproject.toml CMakeLists.txt cpp/CMakeLists.txt $(filter cpp/%,$(CPP)) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/extra-%: $(VENV)/built
	$(BIN)/pip install --quiet --group $*
	$(if $(filter bench,$*),$(BIN)/pip uninstall --quiet --yes openvino-telemetry)
	touch $@
