"""Which of TE's FP8 and FP4 recipes this machine offers."""

from ..core.errors import Unsupported

RECIPE_CLASSES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
"""The class of each recipe in `transformer_engine.common.recipe`."""
_AVAILABILITY_CHECKS = {
    "block": "is_fp8_block_scaling_available",
    "mxfp8": "is_mxfp8_available",
    "nvfp4": "is_nvfp4_available",
}


def require_recipe(recipe: str) -> None:
    """Raise `Unsupported` if the installed TE or the GPU lacks the recipe."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    if not hasattr(recipes, RECIPE_CLASSES[recipe]):
        raise Unsupported(f"the installed TE has no {RECIPE_CLASSES[recipe]}")
    check = _AVAILABILITY_CHECKS.get(recipe, "is_fp8_available")
    available, reason = getattr(te.graph.FP8GlobalStateManager, check)()
    if not available:
        raise Unsupported(f"this GPU lacks the {recipe} recipe: {reason}")
