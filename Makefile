# `scripts/python.py` picks the Python: this one if it has what is needed, else a new .venv.
PYTHON ?= python3
CONFIG ?= configs/default.toml
RUN = $(PYTHON) scripts/python.py

.PHONY: verify matrix test lint docs operations bench

verify: ## Check a config; ARGS passes flags on, and CONFIG= gives the bare 27-case grid
	@$(RUN) run -m gradcheck_harness verify $(CONFIG) $(ARGS)

matrix: ## The same cases as pytest tests
	@$(RUN) run -m pytest tests/test_matrix.py $(if $(CONFIG),--gradcheck-config $(CONFIG)) $(ARGS)

test: ## The harness's own tests
	@$(RUN) test -m pytest -n 2 --dist worksteal $(ARGS)

lint:
	@$(RUN) lint -m ruff check .
	@$(RUN) lint -m ruff format --check .
	@$(RUN) lint scripts/lint_imports.py
	@$(RUN) lint -m mypy

docs: ## Write docs/axes.md from the declarations of the axes
	@$(RUN) run -m scripts.axes_page

operations: ## Hold this engine to a GPU's verdicts on torch's operations; ARGS=--renew on a GPU
	@$(RUN) test -m scripts.operations $(ARGS)

bench: ## The harness against a plain loop
	@$(RUN) run -m benchmarks.throughput $(ARGS)
