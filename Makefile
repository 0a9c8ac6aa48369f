# scripts/python.py runs PYTHON if it has the packages that a target needs. Otherwise the script
# installs the missing packages into .venv, and runs the Python of .venv.
PYTHON ?= python3
CONFIG ?= configs/default.toml
RUN = $(PYTHON) scripts/python.py
# The dependency group that `make test` requires. The GPU tests start with a smaller group, so that
# they run on an offline machine. TEST_GROUP=test installs all that any test uses.
TEST_GROUP ?= $(if $(findstring -m gpu,$(ARGS)),gpu-test,test)

.PHONY: verify matrix test lint docs operations bench

verify: ## Check the cases of CONFIG, with the flags in ARGS. An empty CONFIG is the 27-case grid
	@$(RUN) run -m gradcheck_harness verify $(CONFIG) $(ARGS)

matrix: ## Run the cases of CONFIG as pytest tests
	@$(RUN) run -m pytest tests/test_matrix.py $(if $(CONFIG),--gradcheck-config $(CONFIG)) $(ARGS)

test: ## Run the harness's own tests. They start many Pythons, which the bytecode makes quicker
	@$(RUN) $(TEST_GROUP) -m compileall -q gradcheck_harness
	@$(RUN) $(TEST_GROUP) -m pytest -n 2 --dist worksteal $(ARGS)

lint: ## Check style, formatting, the package's structure and types
	@$(RUN) lint -m ruff check .
	@$(RUN) lint -m ruff format --check .
	@$(RUN) lint scripts/lint_imports.py
	@$(RUN) lint -m scripts.lint_workloads
	@$(RUN) lint -m mypy

docs: ## Write docs/axes.md from the declarations of the axes
	@$(RUN) run -m scripts.axes_page

operations: ## Compare verdicts on torch's operations with a GPU's, which ARGS=--renew stores anew
	@$(RUN) test -m scripts.operations $(ARGS)

bench: ## Time the harness against a plain training loop
	@$(RUN) run -m benchmarks.throughput $(ARGS)
