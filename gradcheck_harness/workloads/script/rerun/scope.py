"""Running a captured block again: in the variables of its frame, and in torch's modes of then."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from ....record.live.tensors import autocast_types
from ..recording.slots import MISSING, Slot
from .blocks import Block

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


class _Variables(dict[str, Any]):
    """A namespace that reads and assigns a frame's own variables.

    The functions that a block calls share those variables, so a copy would not do.
    """

    def __init__(self, frame: FrameType) -> None:
        super().__init__(__name__=frame.f_globals.get("__name__"))
        self._frame = frame
        self._assigned: set[str] = set()
        self.read_first: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if (value := Slot.variable(self._frame, name).get()) is MISSING:
            raise KeyError(name)  # Python then looks among the built-in names.
        if name not in self._assigned:
            self.read_first.add(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._assigned.add(name)
        Slot.variable(self._frame, name).set(value)

    def __delitem__(self, name: str) -> None:
        self[name] = MISSING


def execute(block: Block) -> set[str]:
    """Run the block, and return the variables that it read before it had assigned them."""
    variables = _Variables(block.frame)
    is_module = block.frame.f_locals is block.frame.f_globals
    exec(block.code, block.frame.f_globals if is_module else variables, variables)
    return variables.read_first


class Modes:
    """The stream and the modes of torch in which a capture starts."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._cache = torch.is_autocast_cache_enabled()
        self._autocast = autocast_types()
        self._attention = _attention_kernels()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Enter these modes.

        An autocast that only the replay is in stays on. The script expects it to apply, and the
        graph ignores it, so the runs must differ.
        """
        with ExitStack() as stack:
            # Autograd remembers each operation's stream, and a later capture may run its backward.
            stack.enter_context(torch.cuda.stream(self._stream))
            if self._inference != torch.is_inference_mode_enabled():  # It resets other modes too.
                stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=self._cache))
            stack.callback(_allow_attention_kernels, _attention_kernels())
            _allow_attention_kernels(self._attention)
            # A cached cast from the capture has no values, and one from this run will be stale.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            yield


def _attention_kernels() -> list[bool]:
    return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]


def _allow_attention_kernels(allowed: list[bool]) -> None:
    for name, is_allowed in zip(_ATTENTION_KERNELS, allowed, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_allowed)


class HostGenerators:
    """The states of the host's random generators, as only one graph's code sees them.

    A replay draws nothing on the host. If the block drew from the script's generators when it is
    run again, the two runs would go on to shuffle their data differently.
    """

    def __init__(self, emulated: bool) -> None:
        self._generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            self._generators.append((numpy.get_state, numpy.set_state))
        if not emulated:  # Under emulation, torch's generator stands for the GPU's.
            self._generators.append((torch.get_rng_state, torch.set_rng_state))
        self._states = [get() for get, _ in self._generators]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Exchange these states with the script's, for the length of the block."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for index, (get, put) in enumerate(self._generators):
            state, self._states[index] = self._states[index], get()
            put(state)
