"""Evaluates a subset of bash exactly, to find a script's Megatron command without running anything.

docs/launch-files.md states the subset. Whatever lies outside it is unknown, and is carried along as
a mark, which `jobs/unknown.py` defines. `launch.read_bash` is the entry point. The layers are:

- `word_parser` and `parser`, which turn text into the nodes of `syntax`.
- `state`, `notes` and `store`, which hold the variables and what has been learned.
- `context`, which follows jumps, subshells and both sides of an undecided test.
- `variables`, `parameters`, `words`, `patterns`, `arithmetic` and `conditions`, for expressions.
- `assignments`, `builtins`, `utilities`, `scripts` and `programs`, for simple commands.
- `shell`, which interprets statements.
- `recognition`, `ranks` and `launch`, which make a job of the commands.
"""
