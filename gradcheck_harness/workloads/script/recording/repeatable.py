"""Giving two runs of a script the same random numbers and kernels, and finding unseeded calls."""

import ast
import ctypes
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ....core.patches import always, patch
from ....record.live.graphs import Capture, Graphs, Onlooker, Samples
from ....record.live.link import Link
from ....record.live.places import Place, is_users, syntax_nodes, user_frames
from ..seeds import process_seed

_ENTROPY = re.compile(
    r"(\w+\.)*("
    r"(default_rng|RandomState|Random|SeedSequence|PCG64|seed)\((None)?\)"
    r"|(urandom|SystemRandom|token_bytes|randbits)\(.*"
    r"|(\w*seed\w*|default_rng|RandomState|Random)\(.*\b(time|time_ns|now|getpid|uuid4)\(.*"
    r")"
)
_MOST_LINES = 3


def make_repeatable(seed: int, strict_kernels: bool) -> None:
    """Seed torch, and make it choose deterministic kernels."""
    torch.manual_seed(seed)
    # Attention uses its deterministic backward only without `warn_only`. The public function is
    # avoided because it imports the compiler, which an environment variable makes deterministic.
    torch._C._set_deterministic_algorithms(True, warn_only=not strict_kernels)
    torch._C._set_deterministic_fill_uninitialized_memory(False)  # warm-up often reads `empty`
    patch("no cuDNN benchmark", always(property(lambda _: False, lambda *_: None)))


def fill_new_memory() -> None:
    """Make `torch.empty` and its variants return NaN, or the largest value of an integer type."""
    torch._C._set_deterministic_fill_uninitialized_memory(True)


def shift_memory_statistics() -> None:
    """Make the second eager run report different memory use from the first.

    Graphs do change memory use. A logged value that depends on it then differs between the eager
    runs too, and is not blamed on the graphs.
    """
    patch("memory statistics", lambda statistic: partial(_shifted, statistic))


def _shifted(statistic: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return statistic(*args, **kwargs) + 2**30


def _states() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def random_state_digest() -> int:
    """Return a checksum of torch's random states, on the host and on the GPU."""
    return checksum_of(_states())


def checksum_of(states: list[Tensor]) -> int:
    """Return a checksum of the states of some of torch's generators."""
    return zlib.crc32(b"".join(ctypes.string_at(s.data_ptr(), s.nbytes) for s in states))


class Reseeder(Onlooker):
    """Reseeds torch after each update, to undo the shift of the random stream that capture causes.

    Reseeding would also hide a script that rewinds the generator after each replay, and so repeats
    its random numbers. Therefore the steps in which that happens are noted.
    """

    def __init__(self, link: Link, graphs: Graphs) -> None:
        self._link, self._graphs = link, graphs
        self._updates = 0
        self._before_callables: list[Tensor] = []
        self._before_forward: list[Tensor] = []
        self._before_replay = 0
        self._before_draws: dict[int, str] = {}
        """The graph's site, for each random state from which a replay in this step drew."""
        torch.nn.modules.module.register_module_forward_pre_hook(self._forward)

    def _forward(self, *_: object) -> None:
        """Save the random states at a step's first forward pass, where a warm-up would begin."""
        if torch.compiler.is_compiling():
            return
        if not self._before_forward and not self._graphs.current:
            self._before_forward = _states()

    def making_callables(self, samples: Samples) -> None:
        self._before_callables = _states()

    def made_callables(self) -> None:
        _restore(self._before_callables)

    def captured(self, capture: Capture) -> None:
        if capture.maker == "hand":
            _restore(self._before_forward)

    def replaying(self, capture: Capture) -> None:
        self._before_replay = random_state_digest()

    def replayed(self, capture: Capture) -> None:
        if random_state_digest() != self._before_replay:
            self._before_draws[self._before_replay] = str(capture.place)

    def optimized(self, named: dict[str, Tensor]) -> None:
        if site := self._before_draws.get(random_state_digest()):
            self._link.remarks.rewound_draws[self._link.recorder.step] = site
        self._before_draws.clear()
        self._updates += 1
        self._before_forward = []
        torch.manual_seed(zlib.crc32(repr((process_seed(), self._updates)).encode()))


def _restore(states: list[Tensor]) -> None:
    for state, put in zip(states, (torch.set_rng_state, torch.cuda.set_rng_state), strict=False):
        put(state)


def unseeded_lines() -> list[str]:
    """Return the calls in the user's files that take a seed from the system or the clock."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = [vars(module).get("__file__") for module in modules]
    files += [frame.f_code.co_filename for frame in user_frames()]
    found = [
        Place(file, node.lineno)
        for file in dict.fromkeys(files)
        if isinstance(file, str) and file.endswith(".py") and is_users(file)
        for node in syntax_nodes(file)
        if isinstance(node, ast.Call) and _ENTROPY.fullmatch(ast.unparse(node))
    ]
    return [f"{place} (`{place.source}`)" for place in sorted(set(found))[:_MOST_LINES]]
