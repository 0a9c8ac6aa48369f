"""The `megatron` workload: Megatron's own training loop, with one process for each rank.

`jobs` reads a job and fits it to one GPU. `trainer` starts the job through `running.launcher`. In
each rank, `running.rank` adapts Megatron, records around its `train_step`, and runs the entry
script.
"""
