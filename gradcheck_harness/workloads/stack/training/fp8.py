"""TE's FP8 and FP4 recipes, their autocasts and their state.

TE is imported inside each function, so that this file also loads where TE does not.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....devices.recipes import RECIPE_CLASSES
from .setup import Setup


def make_recipe(case: Setup) -> Any:
    """Return TE's recipe object, or None for TE's default."""
    from transformer_engine.common import recipe as recipes

    if case.default_recipe:
        return None
    if case.recipe == "delayed":
        return recipes.DelayedScaling(amax_history_len=64, amax_compute_algo="max")
    return getattr(recipes, RECIPE_CLASSES[case.recipe])()


def autocast(recipe: Any) -> Any:
    """Return TE's autocast, which older releases call fp8_autocast."""
    import transformer_engine.pytorch as te

    return (
        te.autocast(recipe=recipe)
        if hasattr(te, "autocast")
        else te.fp8_autocast(fp8_recipe=recipe)
    )


def reset_fp8() -> None:
    """Reset TE's global FP8 state to that of a new process."""
    import transformer_engine.pytorch as te

    te.graph.FP8GlobalStateManager.reset()


def torch_autocast(case: Setup) -> Any:
    """Return torch's bf16 autocast without its weight cache, which capture forbids."""
    return torch.autocast(case.device, torch.bfloat16, cache_enabled=False)


def scaling_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the FP8 scales and amax histories of a module, without its children's."""
    of_ops = getattr(module, "_fp8_metas", None) or {}
    for meta in filter(None, (getattr(module, "fp8_meta", None), *of_ops.values())):
        for direction in ("scaling_fwd", "scaling_bwd"):
            for name in ("scale", "amax_history"):
                if isinstance(tensor := getattr(meta.get(direction), name, None), Tensor):
                    yield f"{direction}.{name}", tensor
