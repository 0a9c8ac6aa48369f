"""Evaluates a subset of bash exactly, to find a script's Megatron command without running anything.

docs/launch-files.md states the subset. Whatever lies outside it is unknown, and is carried along as
a mark, which `jobs/unknown.py` defines. `launch.read_bash` is the entry point. The layers are:

- `word_parser` and `parser`, which turn text into the nodes of `syntax`.
- `state` and `context`, which hold the variables and follow both sides of an undecided condition.
- `words`, `patterns`, `arithmetic` and `conditions`, which evaluate expressions.
- `assignments`, `builtins`, `utilities` and `programs`, which interpret simple commands.
- `shell`, which interprets statements.
"""
