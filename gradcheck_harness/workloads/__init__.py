"""The kinds of training that can be checked. Each records tensors, which `judge` then compares."""
