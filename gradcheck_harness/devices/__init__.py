"""Real and emulated graphs, freed memory, and what the machine has."""
