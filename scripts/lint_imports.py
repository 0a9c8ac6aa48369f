"""Hold the packages to their order. import-linter has no `python -m` form of its own."""

from importlinter.cli import lint_imports

if __name__ == "__main__":
    raise SystemExit(lint_imports(no_cache=True, no_logo=True))
