"""A tracker that keeps a generator if it is graph-safe, and else that generator's state."""

import sys

import torch

GRAPH_SAFE = "--te-rng-tracker" in sys.argv
_generator = torch.Generator().manual_seed(7)
_states = {"model": _generator if GRAPH_SAFE else _generator.get_state()}


class Tracker:
    def get_states(self):
        return dict(_states)


get_cuda_rng_tracker = Tracker


def draw():
    generator = _generator if GRAPH_SAFE else torch.Generator().set_state(_states["model"])
    number = torch.rand((), generator=generator)
    _states["model"] = generator if GRAPH_SAFE else generator.get_state()
    return number
