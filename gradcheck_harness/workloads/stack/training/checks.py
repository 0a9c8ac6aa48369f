"""Validation of the user's layers and data. Reproducers leave these checks out."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ....core.errors import Unsupported, UsageError
from .gradients import delayed_modules
from .setup import Setup

_STACK_OF = WeakIdKeyDictionary()  # the stack that each of the user's parameters was built for
_CONSTANTS = WeakIdKeyDictionary()  # for each run, the keyword arguments that are not tensors


def check_layers(case: Setup, layers: Sequence[Any]) -> None:
    """Require new modules on the right device, which delay weight gradients if the case does."""
    stack = object()
    for layer in layers if case.own_model else ():
        if not isinstance(layer, nn.Module):
            raise UsageError(
                f"{case.model} returned {type(layer).__name__}. It must return a torch.nn.Module."
            )
        for name, parameter in layer.named_parameters():
            if parameter.numel() and parameter.device.type != case.device:
                raise UsageError(
                    f"{case.model} put {name} on {parameter.device}. Build it on spec.device."
                )
            if _STACK_OF.setdefault(parameter, stack) is not stack:
                raise UsageError(
                    f"{case.model} returned the parameter {name} of an earlier stack, so the two "
                    "runs would share weights. Build new modules, starting afresh at spec.index 0."
                )
    if case.delayed and not all(map(delayed_modules, layers)):
        raise Unsupported(
            "a layer delays no weight gradient; pass spec.delay_wgrad_compute to its TE modules"
        )


def check_freezable(parameters: Sequence[Tensor]) -> None:
    """Skip the case if the last layer, whose parameters these are, has none to freeze."""
    if not parameters:
        raise Unsupported("the last layer has no parameter to freeze")


def check_inputs(inputs: Sequence[object]) -> None:
    """Require that `make_inputs` returned at least one tensor, and nothing else."""
    if not inputs or not all(isinstance(item, Tensor) for item in inputs):
        raise UsageError("make_inputs must return a tensor or a tuple of tensors.")


def check_keywords(case: Setup, index: int, keywords: object) -> None:
    """Require that `make_kwargs` returned a dict of tensors and of values that never change."""
    if not isinstance(keywords, dict):
        raise UsageError(f"make_kwargs returned {type(keywords).__name__}. It must return a dict.")
    constants = _CONSTANTS.setdefault(case, {})
    for name, value in keywords.items():
        leaves = tree_leaves(value)
        if any(isinstance(leaf, Tensor) for leaf in leaves) and not _holds_tensors(value):
            raise UsageError(
                f"make_kwargs gave {name} as a mix or nesting of tensors that no graph takes. "
                "Give a tensor, a tuple of tensors, or a constant."
            )
        plain = repr([leaf for leaf in leaves if isinstance(leaf, int | float | str | None)])
        if constants.setdefault((index, name), plain) != plain:
            raise UsageError(
                f"make_kwargs gave {name} another value than before. A graph keeps the first one: "
                "keep the value constant, or make it a tensor."
            )


def check_outputs(layer: str, outputs: Sequence[object], carried: int) -> None:
    """Require `carried` tensors for the next layer, followed only by tensors or None."""
    tensors = [isinstance(output, Tensor) for output in outputs]
    graphable = all(output is None or isinstance(output, Tensor) for output in outputs)
    if tensors[:carried] != [True] * carried or not graphable:
        raise UsageError(
            f"{layer} returned {', '.join(type(o).__name__ for o in outputs) or 'nothing'}. "
            f"It must return the next layer's {carried} input(s), then only tensors or None. "
            "Or it may return just a loss with one element."
        )


def _holds_tensors(value: object) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return all(isinstance(item, Tensor) for item in items)
