"""The data model: cases, axes, grids, configs, failures and results. Imports no torch."""
