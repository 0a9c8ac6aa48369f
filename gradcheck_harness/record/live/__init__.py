"""The recorder inside a process that runs someone else's training code.

Scripts and Megatron jobs both use it. It watches graphs, and sends each step to the worker.
"""
