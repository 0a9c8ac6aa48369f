"""The `script` workload: a user's command or function, run with a recorder injected into it.

In the worker, `trainer` starts the command through `process.command`, which also gathers what is
recorded. In each Python process of the command, `inject/sitecustomize.py` calls `startup`, which
loads `recording.agent` when torch is imported. That code may run in a different Python environment
from the harness, so it depends only on torch.
"""
