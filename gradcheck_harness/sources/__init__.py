"""Which graph.py: the installed one, a release's or a checkout's. Imports no torch."""
