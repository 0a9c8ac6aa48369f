"""Capture records operations against fixed memory. Replay runs the record and no other Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .allocations import Allocation, allocation_of
from .pool import Block, Pool, address, in_pool

_aten = torch.ops.aten
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, Tensor.__repr__)


class HostRead(RuntimeError):
    """What CUDA reports as an operation that is not permitted during capture."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} is not permitted when stream is capturing")


class FreedMemory(RuntimeError):
    """What on a GPU is an illegal memory access, a wrong number or, with luck, nothing."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(
            f"a graph uses a tensor of shape {list(shape)} that was made before its capture and "
            "has since been freed. Keep that tensor, and update it in place."
        )


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.operations: list[tuple[Any, Any, Any, list[Tensor | None]]] | None = None
        self.pool: Pool | None = None
        self.scratch: list[Block] = []
        self.borrowed: dict[Allocation, torch.Size] = {}

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Replay draws from the live generators, so there is nothing to register."""

    @torch.no_grad()
    def replay(self) -> None:
        if self.operations is None:
            raise RuntimeError("replay was called on a graph that was never captured")
        for allocation, shape in self.borrowed.items():
            if allocation.freed:
                raise FreedMemory(shape)
        for operation, args, kwargs, destinations in self.operations:
            results = _leaves(operation(*args, **kwargs))
            for destination, result in zip(destinations, results, strict=True):
                if destination is not None:
                    destination.copy_(result)
        # A GPU may leave these intact by luck. Here a read after free fails every time.
        for block in self.scratch:
            block.poison()


@contextmanager
def capture(graph: Graph, pool: Pool | None = None, **_: object) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    graph.pool = pool or Pool()
    recorder = _Recorder(graph.pool)
    with _HostReadGuard(), recorder:
        yield
    graph.operations, graph.scratch = recorder.operations, graph.pool.free_blocks()
    graph.borrowed = recorder.borrowed


class _HostReadGuard(TorchFunctionMode):
    """Catches the reads that, on a CPU tensor, never reach the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            raise HostRead(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: Pool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pool = pool
        self.operations: list[tuple[Any, Any, Any, list[Tensor | None]]] = []
        self.borrowed: dict[Allocation, torch.Size] = {}
        self._literals: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Older torch leaves the guard on here during backward, and the pool reads its own blocks.
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is _aten.lift_fresh.default:  # as in torch.tensor([1, 2])
            self._literals[_memory(args[0])] = args[0]
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if _reads_on_host(func, args, kwargs):
            raise HostRead(func.overloadpacket.__name__)
        result, originals = _rehearse(func, args, kwargs)
        operands = {_memory(leaf) for leaf in _leaves((args, tuple(kwargs.values())))}
        destinations: list[Tensor | None] = []

        def settle(leaf: Any) -> Any:
            leaf = originals.get(id(leaf), leaf)
            if not _memory(leaf) or _memory(leaf) in operands:
                destinations.append(None)
                return leaf
            placed = self.pool.place(leaf)
            destinations.append(address(placed))
            return placed

        result = _map(settle, result)
        if _written(func) or any(destination is not None for destination in destinations):
            fixed_kwargs = {name: _map(self._fix, value) for name, value in kwargs.items()}
            self.operations.append((func, _map(self._fix, args), fixed_kwargs, destinations))
        return result

    def _fix(self, leaf: Any) -> Any:
        """Return an operand as the record holds it."""
        if not isinstance(leaf, Tensor):
            return leaf
        if _memory(leaf) and not in_pool(leaf):
            if not leaf.dim() or _memory(leaf) in self._literals:
                return leaf.detach()  # perhaps on the host, where a kernel takes it by value
            self.borrowed[allocation_of(leaf.untyped_storage())] = leaf.shape
        return address(leaf)


def _rehearse(func: Any, args: Any, kwargs: Any) -> tuple[Any, dict[int, Tensor]]:
    """Run an operation for its result, changing nothing outside the pool and drawing no numbers.

    Also returns the original behind each scratch copy that took a write.
    """
    originals: dict[int, Tensor] = {}
    copies = []

    def shield(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or in_pool(leaf):
            return leaf
        copies.append(leaf.clone())
        originals[id(copies[-1])] = leaf
        return copies[-1]

    args, kwargs = list(args), dict(kwargs)
    for position, name in _written(func):
        if position < len(args):
            args[position] = _map(shield, args[position])
        elif name in kwargs:
            kwargs[name] = _map(shield, kwargs[name])
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return func(*args, **kwargs), originals
    generator = kwargs.get("generator") or torch.default_generator
    state = generator.get_state()
    result = func(*args, **kwargs)
    generator.set_state(state)
    return result, originals


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    # Batch norm updates its statistics, though its schema does not say so.
    undeclared = ("running_mean", "running_var") if "batch_norm" in func.__name__ else ()
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]


def _reads_on_host(func: Any, args: Any, kwargs: Any) -> bool:
    if func is _aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    tags = func.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _memory(leaf: Any) -> int:
    return leaf.untyped_storage().data_ptr() if isinstance(leaf, Tensor) else 0


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    # Operators nest only lists and tuples, and torch's pytree is several times slower.
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map(function, item) for item in value)
    return function(value)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
