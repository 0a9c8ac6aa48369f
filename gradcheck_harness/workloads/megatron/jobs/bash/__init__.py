"""Following a bash script to its Megatron command, without running any part of it."""
