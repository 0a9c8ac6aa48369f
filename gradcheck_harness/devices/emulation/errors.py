"""What the emulation raises on purpose."""

import torch


class Refused(RuntimeError):
    """What a GPU would not let pass either."""


class HostRead(Refused):
    """A wait for the device, in the words that CUDA has for it."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} is not permitted when stream is capturing")


class FreedMemory(Refused):
    """What on a GPU is an illegal memory access, a wrong number or, with luck, nothing."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(
            f"a graph uses a tensor of shape {list(shape)} that was made before its capture and "
            "has since been freed. Keep that tensor, and update it in place."
        )


class EmulationGap(AttributeError):
    """Something that the emulation lacks. `hasattr` takes it for absent."""
