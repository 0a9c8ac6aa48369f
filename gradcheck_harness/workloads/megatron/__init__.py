"""The `megatron` workload: Megatron's own training, in a process per rank.

`workload` runs `launcher` as the `script` workload runs a command, and shares its listener. In each
rank, `rank` makes `adaptations`, puts `steps` around Megatron's `train_step`, and runs the entry.
"""
