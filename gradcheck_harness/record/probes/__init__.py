"""Probes, which log a checksum of what each module and each operation is given and returns.

A checksum that is computed during a capture becomes part of the graph, so probes see inside
replays. They are used only in the runs that repeat a failure, and `judge.origin` reads their logs.
"""
