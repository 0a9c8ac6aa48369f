"""A rank's random states: torch's own, and those of Megatron's tracker."""

import sys
import zlib

import torch
from torch import Generator, Tensor

from ....record.live.link import Link


class RandomStates:
    """Notes a checksum of the random states for each step, and reseeds them if the run asks."""

    def __init__(self, link: Link) -> None:
        self._link, self._count = link, 0
        self._seeds: dict[str, int] = {}

    def begin_step(self) -> None:
        """Note the states at the start of a step, before a capture in it can shift the stream."""
        self._link.remarks.random_states.append(0)
        self.note()

    def note(self) -> None:
        """Add the states to this step's checksum, after reseeding them if the run asks for that.

        New seeds are derived from Megatron's own, so ranks that must draw the same numbers still
        do.
        """
        remarks, self._count = self._link.remarks, self._count + 1
        own, tracked = {"host": torch.default_generator}, _tracked()
        if torch.cuda.is_initialized():
            own["device"] = torch.cuda.default_generators[torch.cuda.current_device()]
        digest = remarks.random_states[-1]
        for name, state in (own | tracked).items():
            generator = state if isinstance(state, Generator) else _holding(state)
            first = self._seeds.setdefault(name, generator.initial_seed())
            if self._link.order.request.reseed:
                generator.manual_seed(zlib.crc32(repr((first, self._count)).encode()))
                if isinstance(state, Tensor):
                    state.copy_(generator.get_state())
            digest = zlib.crc32(bytes(generator.get_state().tolist()), digest)
        remarks.random_states[-1] = digest
        remarks.graph_safe_tracker = any(isinstance(s, Generator) for s in tracked.values())


def _tracked() -> dict[str, Generator | Tensor]:
    """Return the states in Megatron's tracker: generators if it is graph-safe, else tensors."""
    random = sys.modules.get("megatron.core.tensor_parallel.random")
    return dict(random.get_cuda_rng_tracker().get_states()) if random else {}


def _holding(state: Tensor) -> Generator:
    return Generator("cuda" if torch.cuda.is_initialized() else "cpu").set_state(state)
