"""Numbers that a script draws during a capture, and that a GPU machine would draw on its host.

A script's tensors are all on the CPU, so reading one during a capture normally counts as a wait for
the device. A random number that is drawn without naming a device is an exception.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from .pool import in_pool
from .trees import leaves

_DRAWS = (torch.rand, torch.randn, torch.randint, torch.randperm)
_READS = ("item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__index__")
_PLAIN = (Tensor, torch.nn.Parameter)
OnDraw = Callable[[], Callable[[], None]]
"""Called at a draw. Returns the function to call if the script reads what it has drawn."""


class HostDraws:
    """Follows the tensors that depend on nothing but such draws, and lets the script read them."""

    def __init__(self, on_draw: OnDraw) -> None:
        self._on_draw = on_draw
        self._drawn = weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], None]]()

    def allows_read(self, func: Any, args: Any) -> bool:
        """Return whether the call reads a tensor that depends only on the host's draws."""
        is_read = getattr(func, "__name__", "") in _READS
        return is_read and any(t.untyped_storage() in self._drawn for t in _dense_tensors(args[:1]))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of torch's functions during a capture."""
        given = _dense_tensors((args, tuple(kwargs.values())))
        known = [self._drawn.get(tensor.untyped_storage()) for tensor in given]
        on_read = known[0] if known and all(known) else None
        if on_read and self.allows_read(func, args):
            on_read()
            with _disable_current_modes():
                return func(*args, **kwargs)
        computed = any(in_pool(t) for t, own in zip(given, known, strict=True) if not own)
        has_device = kwargs.get("device") is not None or _device.CURRENT_DEVICE is not None
        if not on_read and not computed and not has_device and (func in _DRAWS or _is_sampling()):
            on_read = self._on_draw()
        result = func(*args, **kwargs)
        if on_read:
            for tensor in filter(in_pool, _dense_tensors(result)):
                self._drawn[tensor.untyped_storage()] = on_read
        return result


def _dense_tensors(tree: Any) -> list[Tensor]:
    return [t for t in leaves(tree) if type(t) in _PLAIN and t.layout == torch.strided]


def _is_sampling() -> bool:
    """Return whether the call comes from a class in `torch.distributions`."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return bool(frame) and "/torch/distributions/" in frame.f_code.co_filename
