"""A Megatron job: read from what people keep, and fitted to one GPU. Imports no Megatron."""
