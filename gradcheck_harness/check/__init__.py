"""One case: train it eagerly and graphed, and compare."""
