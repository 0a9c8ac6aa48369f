"""Making two runs of a script draw and round alike, and finding what keeps them from it."""

import ast
import ctypes
import linecache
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
from ....record.live.places import Place, is_users, user_frames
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
    torch.manual_seed(seed)
    # Attention picks its deterministic backward only if a warning will not do. The public function
    # would import the compiler, which has a variable of its own for this.
    torch._C._set_deterministic_algorithms(True, warn_only=not strict_kernels)
    torch._C._set_deterministic_fill_uninitialized_memory(False)  # warm-up often reads `empty`
    patch("no cuDNN benchmark", always(property(lambda _: False, lambda *_: None)))


def shift_memory_statistics() -> None:
    """Make the second eager run report other memory use than the first.

    Graphs do change that use. A logged value that depends on it is then seen not to repeat, and
    is not taken for a fault.
    """
    patch("memory statistics", lambda statistic: partial(_shifted, statistic))


def _shifted(statistic: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return statistic(*args, **kwargs) + 2**30


def _states() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def random_state_digest() -> int:
    return zlib.crc32(b"".join(ctypes.string_at(s.data_ptr(), s.nbytes) for s in _states()))


class Reseeder(Onlooker):
    """Takes out the shift of the random stream that warm-up and capture cause.

    A new seed at each step would also hide a script that rewinds the generator after each replay,
    and so repeats its draws. It notes the steps in which that happens.
    """

    def __init__(self, link: Link, graphs: Graphs) -> None:
        self._link, self._graphs = link, graphs
        self._updates = 0
        self._before_callables: list[Tensor] = []
        self._before_forward: list[Tensor] = []
        self._before_replay = 0
        self._before_draws: dict[int, str] = {}
        """The state from which each of this step's replays drew, and its graph's site."""
        torch.nn.modules.module.register_module_forward_pre_hook(self._forward)

    def _forward(self, *_: object) -> None:
        """Where a capture by hand follows, the step's first forward began its warm-up."""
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
            self._before_draws[self._before_replay] = capture.use.site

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
        for node in _nodes(file)
        if isinstance(node, ast.Call) and _ENTROPY.fullmatch(ast.unparse(node))
    ]
    return [f"{place} (`{place.source}`)" for place in sorted(set(found))[:_MOST_LINES]]


def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return []
