"""CUDA graphs emulated on the CPU, closely enough to run a real graph.py."""
