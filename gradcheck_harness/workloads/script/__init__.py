"""The `script` workload: a user's command, or function, under a recorder injected from outside.

In the worker, `workload` starts it under a `guardian`, and `listener` gathers what it records. In
each of its processes, `inject/sitecustomize.py` calls `startup`, and the import of torch brings in
`agent`. That side may run in another environment than ours, and so needs nothing but torch.
"""
