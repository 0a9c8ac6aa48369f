"""What the emulation raises on purpose."""

import torch


class Refused(RuntimeError):
    """The code did something that a GPU would not allow either."""


class HostReadRefused(Refused):
    """Captured code waits for the device. The message is worded as CUDA's is."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} is not permitted when stream is capturing")


class FreedMemory(Refused):
    """A graph uses freed memory. On a GPU that can crash, give wrong numbers or go unnoticed."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(
            f"a graph uses a tensor of shape {list(shape)} that was made before its capture and "
            "has since been freed. Keep that tensor, and update it in place."
        )


class BrokenImport(Refused, ImportError):
    """A graph.py imports something that the TE package around it does not have."""

    def __init__(self, target: str) -> None:
        super().__init__(f"cannot import {target}, because this TE lacks that module or name")


class EmulationGap(AttributeError):
    """A feature that the emulation lacks. It is an `AttributeError`, so `hasattr` gives False."""
