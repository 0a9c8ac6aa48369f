"""What a capture does with each operation: refuse it, or run it without effect and record it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from . import waits
from .errors import HostReadRefused, Refused
from .hosts import Sides, is_dense
from .pool import Allocation, MemoryPool, address, allocation_of, in_pool
from .trees import leaves, mapped

_aten = torch.ops.aten
_FUNCTIONAL_COLLECTIVES = "_c10d_functional"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class CapturedCall(NamedTuple):
    """One captured call, with the fixed memory to which each replay copies its results."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    destinations: list[Tensor | None]
    with_grad: bool
    in_inference_mode: bool = False


class Witness:
    """Observes which tensors from before a capture the graph uses. This base class does nothing."""

    def is_watching(self) -> bool:
        """Return whether the current operation belongs to the code under test."""
        return True

    def is_on_device(self, tensor: Tensor) -> bool:
        """Return whether a tensor without dimensions is known to be the device's."""
        return False

    def borrowed(self, allocation: Allocation, tensor: Tensor) -> None:
        """Note that the graph uses this tensor, which was allocated outside any capture."""


class CaptureMode(TorchDispatchMode):
    """The dispatch mode that records the operations of one capture."""

    witness: ClassVar[Witness] = Witness()

    def __init__(self, pool: MemoryPool, sides: Sides) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[CapturedCall] = []
        self.borrowed: dict[Allocation, torch.Size] = {}
        self._pool, self._sides = pool, sides
        self._literals: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A wrapper, such as a DTensor, turns into plain operations.
        if _is_written_in_python(func):  # its Python runs now, and its operations go on record
            with self, self._sides:
                return func.redispatch(_CPU_KERNEL, *args, **(kwargs or {}))
        if func.is_view and func.has_kernel_for_dispatch_key(_COMPOSITE):
            # Where autograd is off, as in inference mode, `to` and `reshape` arrive whole, although
            # they may copy.
            with self:
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():  # the pool reads its own blocks
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace == "c10d":
            return self._record_collective(func, args, kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:  # a list or a number of Python's, as in x[[1, 2]]
            self._literals[_memory(args[0])] = args[0]
        if func is _aten.resize_.default and in_pool(args[0]):
            return self._resize(*args[:2])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = [t for t in leaves((args, tuple(kwargs.values()))) if isinstance(t, Tensor)]
        if self._sides.tracking and tensors and all(map(self._is_host, tensors)):
            return self._sides.mark(func(*args, **kwargs))
        self._refuse_what_a_gpu_would(func, args, kwargs, tensors)
        result, originals = _rehearse(func, args, kwargs)
        operands = set(map(_memory, tensors))
        destinations: list[Tensor | None] = []

        def settle(made: Any) -> Any:
            leaf = originals.get(id(made), made)
            if leaf is not made and leaf.shape != made.shape:  # an `out` that was resized
                _move_to(leaf, self._pool.place(made))
            if leaf is not made or not _memory(leaf) or _memory(leaf) in operands:
                new_and_sparse = leaf is made and isinstance(leaf, Tensor) and _is_sparse(leaf)
                destinations.append(leaf.detach() if new_and_sparse else None)
                return leaf
            placed = self._pool.place(leaf)
            destinations.append(address(placed))
            return placed

        result = mapped(settle, result)
        if _written(func) or any(destination is not None for destination in destinations):
            fixed = {name: mapped(self._fix, value) for name, value in kwargs.items()}
            self.operations.append(
                CapturedCall(
                    _to_its_end(func),
                    mapped(self._fix, args),
                    fixed,
                    destinations,
                    torch.is_grad_enabled(),
                    torch.is_inference_mode_enabled(),
                )
            )
        return result

    def _record_collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record communication between ranks. A replay waits for it, as a stream would.

        The call is made now too, since the caller needs its handle, and its writes are undone.
        """
        if "barrier" in func.__name__:
            raise HostReadRefused("barrier")
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor) and not in_pool(leaf)]
        saved = [tensor.clone() for tensor in tensors]
        result = _communicate(func, *args, **kwargs)
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)
        unused: list[Tensor | None] = [None] * len(leaves(result))
        self.operations.append(
            CapturedCall(_to_its_end(func), mapped(self._fix, args), kwargs, unused, False)
        )
        return result

    def _is_host(self, leaf: Any) -> bool:
        return _memory(leaf) in self._literals or self._sides.is_host(leaf)

    def _refuse_what_a_gpu_would(self, func: Any, args: Any, kwargs: Any, tensors: Any) -> None:
        if waits.waits(func, args, kwargs, self._is_host):
            raise HostReadRefused(func.overloadpacket.__name__)
        if not self._sides.tracking:
            return
        for tensor in filter(self._is_host, tensors):
            if tensor.dim() and func is not _aten.copy_.default:
                raise Refused(
                    f"{func.overloadpacket.__name__} is given a tensor that would be on the host "
                    "together with one on the GPU. Make it with device=spec.device."
                )
            if tensor.dim() or not waits.takes_host_scalars(func):
                raise HostReadRefused("a copy between host and device")
        if waits.depends_on_the_gpu(func):
            self._sides.doubt(f"whether it can capture {func.overloadpacket} with these operands")

    def _resize(self, tensor: Tensor, shape: list[int]) -> Tensor:
        """Resize a pool tensor.

        A block cannot grow, so a larger tensor moves, as it does on a GPU.
        """
        if torch.Size(shape).numel() <= tensor.numel():
            return tensor.resize_(shape)
        grown = self._pool.place(tensor.new_zeros(shape))
        self._record(_aten.copy_.default, (grown.view(-1)[: tensor.numel()], tensor.flatten()), {})
        return _move_to(tensor, grown)

    def _fix(self, leaf: Any) -> Any:
        """Return an operand in the form that is stored for replay: by address, or by value."""
        if not isinstance(leaf, Tensor):
            return leaf
        if self._is_host(leaf):
            return leaf.detach().clone()  # a kernel takes it by value
        if _is_sparse(leaf):
            return leaf.detach()
        if _memory(leaf) and not in_pool(leaf) and self.witness.is_watching():
            if not (leaf.dim() or self._sides.tracking or self.witness.is_on_device(leaf)):
                return leaf.detach()  # perhaps on the host
            self.borrowed[allocation := allocation_of(leaf.untyped_storage())] = leaf.shape
            self.witness.borrowed(allocation, leaf)
        return address(leaf)


def observe(function: Callable[..., Tensor], length: int, *tensors: Tensor) -> Tensor:
    """Record a function that reads tensors, and returns `length` integers.

    Return the tensor that gets them at each replay. It takes no memory from the graph's pool.
    """
    [mode] = (own for own in _get_current_dispatch_mode_stack() if isinstance(own, CaptureMode))
    with torch._C._DisableTorchDispatch():
        result = torch.empty(length, dtype=torch.int64, device="cpu")
        operands = mapped(mode._fix, tensors)
    mode.operations.append(
        CapturedCall(function, operands, {}, [result], False, result.is_inference())
    )
    return result


def _to_its_end(func: Any) -> Any:
    """Return the operation, changed to wait for its result if it communicates between ranks."""
    communicates = func.namespace in ("c10d", _FUNCTIONAL_COLLECTIVES)
    return partial(_communicate, func) if communicates else func


def _communicate(func: Any, *args: Any, **kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    for leaf in leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()
        elif isinstance(leaf, Tensor) and func.namespace == _FUNCTIONAL_COLLECTIVES:
            torch.ops._c10d_functional.wait_tensor(leaf)
    return result


def _move_to(tensor: Tensor, place: Tensor) -> Tensor:
    return tensor.set_(place.untyped_storage(), place.storage_offset(), place.shape, place.stride())


def _rehearse(func: Any, args: Any, kwargs: Any) -> tuple[Any, dict[int, Tensor]]:
    """Run an operation for its result, changing nothing outside the pool and drawing no numbers.

    Also returns the original behind each scratch copy that took a write.
    """
    originals: dict[int, Tensor] = {}
    copies = []

    def shield(leaf: Any, resizable: bool) -> Any:
        if not isinstance(leaf, Tensor) or (in_pool(leaf) and not resizable):
            return leaf
        copies.append(leaf.clone())
        originals[id(copies[-1])] = leaf
        return copies[-1]

    args, kwargs = list(args), dict(kwargs)
    for position, name in _written(func):
        if position < len(args):
            args[position] = mapped(lambda leaf: shield(leaf, False), args[position])
        elif name in kwargs:
            kwargs[name] = mapped(lambda leaf: shield(leaf, True), kwargs[name])
    generator = kwargs.get("generator") or torch.default_generator
    state = generator.get_state() if torch.Tag.nondeterministic_seeded in func.tags else None
    result = _to_its_end(func)(*args, **kwargs)
    if state is not None:
        generator.set_state(state)
    for copy in copies:
        if in_pool(original := originals[id(copy)]) and original.shape == copy.shape:
            original.copy_(copy)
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


@cache
def _is_written_in_python(func: Any) -> bool:
    keys = ("CPU", "CompositeExplicitAutograd", "")
    name = func.name().replace("::", "/")
    return func.namespace != "aten" and any(f"{name}/{key}" in torch.library._impls for key in keys)


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def _memory(leaf: Any) -> int:
    return leaf.untyped_storage().data_ptr() if is_dense(leaf) else 0
