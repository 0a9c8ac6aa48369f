"""Checks that CUDA graphs give the same gradients as eager training.

The names in `__all__` are the public API; docs/library.md describes them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Results, verify, verify_case
    from .core.errors import UsageError
    from .workloads.script.library import verify_training
    from .workloads.stack.layer_spec import LayerSpec

__version__ = "0.3.0"
__all__ = ["LayerSpec", "Results", "UsageError", "verify", "verify_case", "verify_training"]

_HOMES = {
    "LayerSpec": ".workloads.stack.layer_spec",
    "Results": ".api",
    "UsageError": ".core.errors",
    "verify_case": ".api",
    "verify_training": ".workloads.script.library",
    "verify": ".api",
}


def __getattr__(name: str) -> object:
    # On demand, because pytest imports this package in every suite where it is installed.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
