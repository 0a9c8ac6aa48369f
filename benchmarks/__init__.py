"""Benchmarks of the harness. Run each from the repository root, as a module."""
