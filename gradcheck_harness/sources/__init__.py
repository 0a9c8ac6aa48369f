"""Finds and analyses the graph.py under test: the installed one, a release's or a checkout's.

graph.py is the file of Transformer Engine (TE) that defines `make_graphed_callables`. This package
only reads files, and imports neither torch nor TE.
"""
