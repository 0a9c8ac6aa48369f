"""Telling the tensors that would be on the host from those that would be on the GPU.

On the CPU engine both are in one memory. A tensor counts as the host's if the user's code made it
with no `device`, or with the word "cpu". Work on those alone is Python's, and no part of a graph.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from ...core.patches import Make, always, patch
from .draws import HostDraws
from .errors import HostReadRefused, Refused
from .trees import leaves

_HARNESS = str(Path(__file__).parents[2])
_READS = ("tolist", "numpy", "__array__", "__repr__", "__format__")
"""The methods that read a tensor to the host, by name since a script's recorder replaces them."""
_MOVES = (Tensor.to, Tensor.cpu, Tensor.type_as)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_IS_CUDA = (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__)  # type: ignore[attr-defined]


class Sides(TorchFunctionMode):
    """Tracks which tensors would be on the host, and refuses host reads during a capture.

    Without `tracking`, every tensor counts as the device's, which is true of our own layers.
    """

    current: ClassVar["Sides | None"] = None
    capturing: ClassVar[bool] = False
    host_draws: ClassVar[HostDraws | None] = None

    def __init__(self, tracking: bool = False, seed: int = 0) -> None:
        super().__init__()
        self.tracking = tracking
        self.random_state = torch.Generator().manual_seed(seed + 1).get_state()
        """The state of the host's random stream. torch's default generator serves as the device's.
        """
        self.doubts: list[str] = []
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_host(self, leaf: Any) -> bool:
        """Return whether a value is a tensor that would be on the host."""
        return is_dense(leaf) and leaf.untyped_storage() in self._storages

    def mark(self, result: Any) -> Any:
        """Mark the tensors in `result` as the host's, and return `result`."""
        self._storages.update(t.untyped_storage() for t in leaves(result) if is_dense(t))
        return result

    def doubt(self, what: str) -> None:
        """Note, once, a question that the emulation cannot answer."""
        if (note := f"Only a GPU can tell: {what}.") not in self.doubts:
            self.doubts.append(note)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.tracking:
            draws = self.host_draws if self.capturing else None
            is_read = self.capturing and getattr(func, "__name__", "") in (*_READS, "cpu")
            if is_read and not (draws and draws.allows_read(func, args)):
                raise HostReadRefused(func.__name__)
            return draws.call(func, args, kwargs) if draws else func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = [t for t in leaves((args, tuple(kwargs.values()))) if isinstance(t, Tensor)]
            hosts = [tensor for tensor in tensors if self.is_host(tensor)]
            from_host = len(hosts) == len(tensors)
            to_host = self._ends_on_host(func, args, kwargs, from_host, bool(tensors))
            if func in _MOVES or (func in _FROM_DATA and tensors and func is not Tensor.new_tensor):
                from_host = self.is_host(tensors[0])
                if from_host != to_host:
                    return self._move(func, args, kwargs, to_host)
        if to_host:
            return self._on_host(func, args, kwargs)
        if self.capturing:
            is_read = getattr(func, "__name__", "") in _READS
            if is_read or (func in _FROM_DATA and not isinstance(args[-1], Tensor)):
                raise HostReadRefused(func.__name__)
            if func is functional.one_hot:
                return _one_hot(*args, **kwargs)
        if func in _IS_CUDA and not _called_by(("torch", _HARNESS)):
            self.doubt("the layer asks whether a tensor is on a GPU, and may act differently there")
        result = func(*args, **kwargs)
        if getattr(result, "grad_fn", None) and any(t.requires_grad and t.dim() for t in hosts):
            self._give_up()
        return result

    def _ends_on_host(
        self, func: Any, args: Any, kwargs: Any, from_host: bool, given: bool
    ) -> bool:
        if func is Tensor.cpu:
            return True
        targets = [kwargs.get("device"), *(args[1:] if func in _MOVES else ()), kwargs.get("other")]
        for target in targets if func in _MOVES else targets[:1]:
            if isinstance(target, Tensor):
                return self.is_host(target)
            if isinstance(target, str | torch.device):
                # Match only the literal "cpu". `x.device.type` is an equal string, but means the
                # device.
                return target is sys.intern("cpu") and not _called_by((_HARNESS,))
        if given:
            return from_host
        makes_tensor = func in _device._device_constructors() or func in (
            torch.normal,
            torch.randint,
        )
        return makes_tensor and _device.CURRENT_DEVICE is None and not _called_by((_HARNESS,))

    def _move(self, func: Any, args: Any, kwargs: Any, to_host: bool) -> Any:
        if self.capturing:
            raise HostReadRefused("a copy between host and device")
        moved = func(*args, **kwargs).clone()
        return self.mark(moved) if to_host else moved

    def _on_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            devices = torch.get_rng_state()
            torch.set_rng_state(self.random_state)
            try:
                result = func(*args, **kwargs)
            finally:
                self.random_state = torch.get_rng_state()
                torch.set_rng_state(devices)
        with torch._C.DisableTorchFunction():
            return self.mark(result)

    def _give_up(self) -> None:
        self.tracking = False
        self._storages.clear()
        self.doubt(
            "the layer was not built on spec.device, so its host tensors could not be identified"
        )


@contextmanager
def own_code(seed: int) -> Iterator[list[str]]:
    """Run the user's code as on a machine with a GPU. Yield the list of the emulation's doubts."""
    sides = Sides(tracking=True, seed=seed)

    def backward_with_sides(run_backward: Any, *args: Any, **kwargs: Any) -> Any:
        with sides:  # torch leaves a function mode off inside the call that it has handled
            return run_backward(*args, **kwargs)

    replacements: dict[str, Make] = {
        "_engine_run_backward": lambda real: partial(backward_with_sides, real),
        "from_numpy": lambda real: lambda array: sides.mark(real(array)),
        "is_current_stream_capturing": always(lambda: Sides.capturing),
        "synchronize": always(synchronize),
        "manual_seed_all": always(_seed_device),  # which `torch.manual_seed` calls first
        "manual_seed": always(_seed_device),
    }
    with mock.patch.object(Sides, "current", sides), patch("host and device", replacements), sides:
        yield sides.doubts


def synchronize(*_: object, **__: object) -> None:
    """Stand in for `torch.cuda.synchronize`, which is an error during a capture."""
    if Sides.capturing:
        raise HostReadRefused("synchronize")


def _seed_device(seed: int) -> None:
    if not Sides.capturing:
        torch.default_generator.manual_seed(seed)
    elif seed != torch.initial_seed():
        raise Refused("the GPU's generator cannot be given a new seed during capture")


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Compute `one_hot` as a GPU does, which reads the values only if `num_classes` is unknown."""
    if num_classes == -1:
        raise HostReadRefused("one_hot without num_classes")
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def is_dense(leaf: Any) -> bool:
    """Return whether a value is a tensor with one storage, unlike a sparse tensor."""
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def _called_by(places: tuple[str, ...]) -> bool:
    """Return whether the torch call comes from a file in one of these folders or packages."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_filename == __file__ or frame.f_code.co_name.endswith("torch_function__")
    ):
        frame = frame.f_back
    path = frame.f_code.co_filename if frame else ""
    return any(path.startswith(place) or place in Path(path).parts for place in places)
