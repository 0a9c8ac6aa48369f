"""The code inside a Megatron job's processes: the launcher, the ranks and their recorder."""
