"""Finds and analyses the code under test, such as a version of Transformer Engine (TE).

graph.py is the file of TE that defines `make_graphed_callables`. This package only reads and copies
files, and imports neither torch nor TE.
"""
