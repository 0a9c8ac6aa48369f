"""Reads a Megatron job from a launch file or a log, and shrinks ("fits") it to one GPU.

Nothing in this package imports Megatron, so a job can be planned on any machine.
"""
