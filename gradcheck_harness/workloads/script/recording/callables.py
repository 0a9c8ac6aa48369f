"""Watching torch's and TE's `make_graphed_callables`, and replacing them in the eager run."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from math import inf
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ....core.patches import patch
from ....record.live.graphs import Graphs, Samples
from ....record.live.imports import patch_on_import
from ....record.live.link import Link
from ....record.live.tensors import autocast_types
from .layouts import with_layouts_of_graph

Arguments = dict[str, Any]
Scope = Callable[[], AbstractContextManager[Any] | None]


def watch_callables(link: Link, graphs: Graphs) -> None:
    """Tell the onlookers of each call. An eager run gets callables without graphs instead."""

    def watching(stand_in: Callable[[Arguments], Any], real: Callable[..., Any]) -> Any:
        @wraps(real)
        def make(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(real).bind(*args, **kwargs).arguments
            samples = tree_leaves([given.get("sample_args"), given.get("sample_kwargs")])
            graphs.sample_inputs.update((s, None) for s in samples if isinstance(s, torch.Tensor))
            link.remarks.calls_te |= stand_in is _as_te_would
            if not link.order.run.graphs:
                return stand_in(given)
            for onlooker in graphs.onlookers:
                onlooker.making_callables(_samples(given))
            try:
                # With an order, TE captures forward and backward graphs in turns.
                with graphs.making_callables(inf if given.get("_order") else len(_listed(given))):
                    return real(*args, **kwargs)
            finally:
                for onlooker in graphs.onlookers:
                    onlooker.made_callables()

        return make

    patch("torch's graphed callables", partial(watching, _as_torch_would))
    patch_on_import("TE's graphed callables", partial(watching, _as_te_would))


def _listed(given: Arguments) -> tuple[Any, ...]:
    """Return the callables of a call as a tuple, even if only one was given."""
    first = next(iter(given.values()))
    return first if isinstance(first, tuple) else (first,)


def _sample_args(given: Arguments) -> list[Any]:
    """Return each callable's sample arguments, or none if TE is given several for each."""
    callables, samples = list(given.values())[:2]
    samples = samples if isinstance(callables, tuple) else [samples]
    return list(samples) if len(samples) == len(_listed(given)) else [()] * len(_listed(given))


def _samples(given: Arguments) -> Samples:
    pairs = zip(_listed(given), _sample_args(given), strict=True)
    return [(module, args) for module, args in pairs if isinstance(module, torch.nn.Module)]


def _like_the_given(given: Arguments, made: list[Any]) -> Any:
    return tuple(made) if isinstance(next(iter(given.values())), tuple) else made[0]


def _as_torch_would(given: Arguments) -> Any:
    """Return what torch's function would return, but without graphs."""
    made = [_within(own, _autocast_of_capture()) for own in _listed(given)]
    return _like_the_given(given, list(map(with_layouts_of_graph, made, _sample_args(given))))


def _as_te_would(given: Arguments) -> Any:
    """Return what TE's function would return, but without graphs."""
    modules = _listed(given)
    for index, (module, samples) in enumerate(zip(modules, _sample_args(given), strict=True)):
        _within(module, [*_autocast_of_capture(), *_fp8_of_capture(given, index)])
        with_layouts_of_graph(module, samples)
    if not (order := given.get("_order")):
        for module in modules:
            _add_te_methods(module, module)
        return _like_the_given(given, list(modules))
    # With an order there is a function for each chunk, microbatch and layer, in that nesting.
    chunks = int(max(order))
    counts = given.get("_num_layers_per_chunk") or [len(modules) // chunks] * chunks
    return tuple(
        _add_te_methods(partial(module), module)
        for chunk, count in enumerate(counts)
        for _ in range(order.count(1))
        for module in modules[sum(counts[:chunk]) :][:count]
    )


def _add_te_methods(target: Any, module: torch.nn.Module) -> Any:
    """Give the target the `backward_dw` and `reset` methods of TE's graphed callables."""
    delaying = [m for m in module.modules() if hasattr(m, "need_backward_dw")]
    methods = [(part.need_backward_dw, part.backward_dw) for part in delaying]

    def backward_dw() -> None:
        for is_needed, run in methods:
            if is_needed():  # type: ignore[operator]
                run()  # type: ignore[operator]

    vars(target).update(backward_dw=backward_dw, reset=lambda: None)
    return target


def _autocast_of_capture() -> list[Scope]:
    """Return scopes that restore the present autocast, as a graph captured now would keep it."""

    def scope(device: str, dtype: torch.dtype) -> AbstractContextManager[Any] | None:
        if torch.is_autocast_enabled(device):
            return None
        return torch.autocast(device, dtype, cache_enabled=False)

    return [partial(scope, device, dtype) for device, dtype in autocast_types().items()]


def _fp8_of_capture(given: Arguments, index: int) -> list[Scope]:
    """Return a scope that turns FP8 on, if this callable's graph would be captured with FP8."""
    te = sys.modules["transformer_engine.pytorch.graph"]
    enabled = given.get("enabled") or given.get("fp8_enabled")
    if not (enabled[index] if isinstance(enabled, tuple) else enabled):
        return []
    recipe = given.get("recipe") or given.get("fp8_recipe")

    def scope() -> Any:
        if te.FP8GlobalStateManager.is_fp8_enabled():
            return None
        return (getattr(te, "autocast", None) or te.fp8_autocast)(True, False, recipe)

    return [scope]


def _within(target: Any, scopes: list[Scope]) -> Any:
    """Return the function or module, changed to run in these scopes whenever its graph would."""
    if not scopes:
        return target
    is_module = isinstance(target, torch.nn.Module)
    function, mode = (target.forward, target.training) if is_module else (target, None)

    def scoped(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for scope in scopes if not is_module or target.training == mode else ():
                if entered := scope():
                    stack.enter_context(entered)
            return function(*args, **kwargs)

    if is_module:
        target.forward = scoped
    return target if is_module else scoped
