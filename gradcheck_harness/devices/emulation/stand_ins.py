"""What a graph.py sees on the CPU in place of `torch.cuda` and the rest of Transformer Engine."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .graph import Graph, capture
from .pool import Pool, address


class _Overlay:
    """A module with a few names replaced."""

    def __init__(self, module: object, **replacements: object) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream(nullcontext[None]):
    """The CPU runs everything in order, so a stream has nothing to wait for."""

    def wait_stream(self, other: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def synchronize(self) -> None: ...


_CURRENT_STREAM = _Stream()

TORCH = _Overlay(
    torch,
    _C=_Overlay(torch._C, _graph_pool_handle=Pool),
    cuda=SimpleNamespace(
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=Pool,
        Stream=_Stream,
        stream=nullcontext,
        current_stream=lambda: _CURRENT_STREAM,
        synchronize=lambda: None,
        empty_cache=lambda: None,
        current_device=lambda: 0,
        default_generators=(torch.default_generator,),
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    ),
)


def _make_weak_ref(value: Any) -> Any:
    # TE rebuilds a tensor from its pointer, type and shape. Its strides are lost, here as there.
    return tree_map_only(
        torch.Tensor, lambda t: address(t, torch.empty(t.shape, device="meta").stride()), value
    )


def _autocast(*_: object, **__: object) -> nullcontext[None]:
    return nullcontext()


class BaseModule(torch.nn.Module):
    """Stands in for `TransformerEngineBaseModule`, the class that graph.py looks for."""

    primary_weights_in_fp8 = False

    def get_fp8_meta_tensors(self) -> None:
        """Old releases save FP8 state even with FP8 off. There is none."""

    def reset_fp8_meta_tensors(self, saved: None = None) -> None:
        """See `get_fp8_meta_tensors`."""


class _TransformerEngine:
    """Every TE module at once, with FP8 off."""

    TransformerEngineBaseModule = BaseModule
    FP8GlobalStateManager = SimpleNamespace(
        is_fp8_enabled=lambda: False,
        is_first_fp8_module=lambda: False,
    )
    autocast = fp8_autocast = staticmethod(_autocast)
    make_weak_ref = staticmethod(_make_weak_ref)
    get_default_fp8_recipe = staticmethod(lambda: SimpleNamespace(amax_history_len=0))
    get_all_rng_states = staticmethod(dict[str, torch.Generator])
    graph_safe_rng_available = staticmethod(lambda: True)

    def __getattr__(self, name: str) -> type:
        """Return a class with no instances, which is all that `isinstance` and annotations need."""

        def refuse(*_: object, **__: object) -> None:
            raise NotImplementedError(
                f"this graph.py calls TE's {name}, which the CPU engine lacks. Run it on a GPU."
            )

        return type(name, (), {"__new__": refuse})


TRANSFORMER_ENGINE = _TransformerEngine()
