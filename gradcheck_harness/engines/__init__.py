"""How graphs are made: on a GPU or emulated, and from which graph.py."""
