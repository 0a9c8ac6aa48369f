"""What runs inside a Megatron job's processes: its launcher, its ranks and their recorder."""
