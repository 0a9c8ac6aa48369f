"""Interprets a bash script far enough to find its Megatron command, without running any of it.

The interpreter has three layers: `words.Expander` expands words, `flow.Flow` adds control flow, and
`commands.Shell` adds simple commands. `launch.read_bash` is the entry point. A value that cannot be
known is carried along as a mark, which `jobs/unknown.py` defines.
"""
