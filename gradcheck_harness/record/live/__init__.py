"""The part of the recorder that runs inside the process of someone else's training code.

Scripts and Megatron jobs both use it. It watches graphs, and sends each step to the worker.
"""
