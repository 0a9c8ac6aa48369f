"""The probes of torch's operations, and of the code that `torch.compile` has compiled."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.origin import COMPILED
from ..live.compiler import is_tracing, skipped, uncompiled
from .context import Context
from .events import Kind, Operand, Setting
from .log import ProbeLog, is_plain
from .modules import random_position
from .sites import caller, numbers_on_line

_ALLOCATIONS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_INDEXING_VIEWS = frozenset(("select", "slice", "narrow"))
_OVERWRITING = (
    *("copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_"),
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_"),
)
"""The operations that do not read their first argument."""
_IGNORED = frozenset(("record_stream", "_local_scalar_dense", "is_pinned", "lift_fresh_copy"))
_FOR_MANY_TENSORS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
Arguments = dict[str, Any]


class _Operation(NamedTuple):
    """What the probes need to know of one overload of an operation."""

    name: str
    kind: Kind | None
    """None if it is not logged."""
    arguments: tuple[str, ...]
    written: frozenset[str]
    unread: frozenset[str]
    is_random: bool


@cache
def _described(func: Any) -> _Operation:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    unread = {a.name for a in arguments if a.is_out} | ({"self"} if name in _OVERWRITING else set())
    kind: Kind | None = "operation"
    if name in _ALLOCATIONS or func.namespace in _COLLECTIVES:
        kind = "write"
    elif func.is_view:
        kind = "view" if name in _INDEXING_VIEWS else None
    elif name in _IGNORED or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
        kind = None
    if func.namespace in _COLLECTIVES:  # Their schemas do not say what they write.
        name, written = (
            f"{name.strip('_')} (a collective)",
            {argument.name for argument in arguments},
        )
    is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
    names = tuple(argument.name for argument in arguments)
    return _Operation(name, kind, names, frozenset(written), frozenset(unread), is_random)


class OperationProbes(TorchDispatchMode):
    """A dispatch mode that logs each operation, with the line that calls it.

    An emulated capture is a dispatch mode too, which must see the probes' checksums. So one
    instance is entered inside each capture, and another one covers the rest of the run.
    """

    supports_higher_order_operators = True

    def __init__(self, log: ProbeLog, context: Context, in_captures: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log, self._context, self._in_captures = log, context, in_captures

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, so that compiled functions keep their compiled kernels."""
        return True

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and log it if it is the program's."""
        log, kwargs = self._log, kwargs or {}
        is_due = log.is_on and bool(log.capture) == self._in_captures
        if not is_due or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # A DTensor's operation turns into plain ones, which are logged.
        operation = _described(func)
        if not operation.kind or not all(map(is_plain, types)) or is_tracing():
            return func(*args, **kwargs)
        with log.own_work():
            finish = self._begin(
                operation, dict(zip(operation.arguments, args, strict=False)) | kwargs
            )
        with log.paused():
            result = func(*args, **kwargs)
        if finish:
            with log.own_work():
                finish(result)
        return result

    def _begin(self, operation: _Operation, given: Arguments) -> Callable[[Any], None] | None:
        """Probe the operation's inputs, and return the function that logs it with its result."""
        log, called = self._log, caller()
        is_on_host = not log.emulated and _is_on_host(given)
        if called.is_harness or (is_on_host and not operation.is_random) or not operation.kind:
            return None
        event = self._context.event(operation.kind, operation.name, called.site, called.is_update)
        event = event._replace(is_random=operation.is_random, is_on_host=is_on_host)
        if log.capture and not (is_on_host or log.emulated):
            event = event._replace(is_on_other_stream=not torch.cuda.is_current_stream_capturing())
        with_values = event.kind == "operation" and not event.is_on_other_stream
        parts = list(_parts(operation, given))
        settings = [tuple(self._settings(part)) for part in parts]
        if any(type(value) in (int, float) for own in settings for _, value in own):
            event = event._replace(variables=numbers_on_line(called.frame))
        inputs = [
            self._operands(
                {n: v for n, v in part.items() if n not in operation.unread}, with_values
            )
            for part in parts
        ]

        def finish(result: Any) -> None:
            # A copy to the host that does not block has not arrived yet.
            is_ready = not (
                given.get("non_blocking") and isinstance(result, Tensor) and log.is_on_host(result)
            )
            self._context.claim_nodes(event)
            for index, part in enumerate(parts):
                own = result[index] if part is not given and isinstance(result, list) else result
                outputs = self._operands(
                    _results(operation, part, own), with_values and is_ready, True
                )
                log.add(
                    event._replace(inputs=inputs[index], outputs=outputs, settings=settings[index])
                )

        return finish

    def _operands(
        self, named: Arguments, with_values: bool, with_scalars: bool = False
    ) -> tuple[Operand, ...]:
        return tuple(
            self._log.operand(label, tensor, with_values)
            for label, tensor in _tensors(named)
            if with_scalars or not self._is_host_scalar(tensor)
        )

    def _settings(self, given: Arguments) -> Iterator[tuple[str, Setting]]:
        """Yield the arguments that a graph stores by value."""
        for name, value in given.items():
            if isinstance(value, Tensor) and self._is_host_scalar(value):
                yield name, torch._C.TensorBase.item(value)
            elif isinstance(value, bool | int | float | str):
                yield name, value
            elif isinstance(value, list) and value and isinstance(value[0], int | float):
                yield name, str(value)

    def _is_host_scalar(self, tensor: Tensor) -> bool:
        return self._log.is_on_host(tensor) and not tensor.dim() and not tensor.is_complex()


def _is_on_host(given: Arguments) -> bool:
    devices = [tensor.device for _, tensor in _tensors(given)]
    devices += [value for value in given.values() if isinstance(value, torch.device)]
    return all(device.type == "cpu" for device in devices)


def _tensors(named: Arguments) -> Iterator[tuple[str, Tensor]]:
    for name, value in named.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from _tensors({f"{name}[{index}]": item for index, item in enumerate(value)})


def _parts(operation: _Operation, given: Arguments) -> Iterator[Arguments]:
    """Yield the arguments once or, if the operation takes lists of tensors, for each position."""
    if not operation.name.startswith(_FOR_MANY_TENSORS):
        yield given
        return
    count = len(next(value for value in given.values() if isinstance(value, list | tuple)))
    lists = {name for name, v in given.items() if isinstance(v, list | tuple) and len(v) == count}
    for index in range(count):
        yield {name: value[index] if name in lists else value for name, value in given.items()}


def _results(operation: _Operation, given: Arguments, result: Any) -> Arguments:
    """Return the tensors that an operation has written, and whose values the runs must share.

    The further results of a forward operation only serve its backward pass. They can hold padding
    or the position of a generator, which differ in a graph without harm.
    """
    written = {name: value for name, value in given.items() if name in operation.written}
    if isinstance(result, tuple) and "backward" not in operation.name:
        result = result[0] if result else None
    is_new = not any(result is tensor for tensor in written.values())
    return ({"the result": result} if is_new else {}) | written


def probing_compiled_code(
    log: ProbeLog, context: Context, run: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a replacement for the call of a compiled region, which logs it as one event.

    Probes inside the region would change its kernels, or the memory of the compiler's own graphs.
    """

    @uncompiled
    def logged(region: Any, inputs: Sequence[Any]) -> Any:
        with log.own_work():
            event = context.event("compiled", COMPILED, caller().site)
            given = _tensors({"input": inputs})
            event = event._replace(inputs=tuple(log.operand(*pair) for pair in given))
        random_before = random_position(log)
        with log.paused():
            results = run(region, inputs)
        with log.own_work():
            kept = results if event.phase == "backward" else results[:1]
            outputs = tuple(log.operand(*pair) for pair in _tensors({"result": kept}))
            context.claim_nodes(event)
            is_random = random_position(log) != random_before
            log.add(event._replace(outputs=outputs, is_random=is_random))
        return results

    def probed(region: Any, inputs: Sequence[Any]) -> Any:
        return (logged if log.is_on and not is_tracing() else run)(region, inputs)

    return wraps(run)(skipped(probed))
