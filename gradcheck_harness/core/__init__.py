"""What to check: the case, its axes, grids, config files and schedules. Imports no torch."""
