"""TE's FP8 and FP4 recipes, their autocasts and their state.

TE is imported inside each function, so that this file also loads where TE does not.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....core.errors import Unsupported
from .setup import Setup

_CLASSES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
_AVAILABILITY_CHECKS = {
    "block": "is_fp8_block_scaling_available",
    "mxfp8": "is_mxfp8_available",
    "nvfp4": "is_nvfp4_available",
}


def require_recipe(recipe: str) -> None:
    """Raise `Unsupported` if the installed TE or the GPU lacks the recipe."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    if not hasattr(recipes, _CLASSES[recipe]):
        raise Unsupported(f"the installed TE has no {_CLASSES[recipe]}")
    check = _AVAILABILITY_CHECKS.get(recipe, "is_fp8_available")
    available, reason = getattr(te.graph.FP8GlobalStateManager, check)()
    if not available:
        raise Unsupported(f"this GPU lacks the {recipe} recipe: {reason}")


def make_recipe(case: Setup) -> Any:
    """Return TE's recipe object, or None for TE's default."""
    from transformer_engine.common import recipe as recipes

    if case.default_recipe:
        return None
    if case.recipe == "delayed":
        return recipes.DelayedScaling(amax_history_len=64, amax_compute_algo="max")
    return getattr(recipes, _CLASSES[case.recipe])()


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
