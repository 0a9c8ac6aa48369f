"""Whether a checkout's Python works on the compiled extension of the installed TE.

The two share types and signatures, which change between releases. TE's version check does not see
that, since it compares only the versions of the installed distributions.
"""

import re
import traceback
from contextlib import suppress
from pathlib import Path

from ..core.errors import Unsupported

_LOADER = "/transformer_engine/common/__init__.py"
_OF_THE_EXTENSION = re.compile(
    r"\btex\.|transformer_engine_torch|incompatible \w+ arguments|undefined symbol"
)


def why_unfit() -> str | None:
    """Train one small layer without graphs, and return any error at the border to the extension.

    Other errors are left to the cases, which report them as the fault of the code under test.
    """
    try:
        _train_one_layer()
    except Exception as error:
        return described(error) if concerns_extension(error) else None
    return None


def concerns_extension(error: BaseException) -> bool:
    """Return whether an error names the extension, or comes from a line that uses or loads it."""
    frames = traceback.extract_tb(error.__traceback__)
    is_loading = any(frame.filename.endswith(_LOADER) for frame in frames)
    return is_loading or _OF_THE_EXTENSION.search(f"{error} {frames[-1].line}") is not None


def described(error: BaseException) -> str:
    """Return an error's type, its place and the first line of its message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"


def _train_one_layer() -> None:
    """Run a forward and a backward pass in bf16 and, if the GPU supports it, in FP8."""
    import torch
    import transformer_engine.pytorch as te

    from .recipes import require_recipe

    def train() -> torch.Tensor:
        layer = te.TransformerLayer(64, 128, 2, params_dtype=torch.bfloat16)
        output: torch.Tensor = layer(torch.randn(32, 2, 64, device="cuda", dtype=torch.bfloat16))
        return output.sum()

    torch.autograd.backward(train())
    with suppress(Unsupported):
        require_recipe("delayed")
        with (getattr(te, "autocast", None) or te.fp8_autocast)(enabled=True):
            loss = train()
        torch.autograd.backward(loss)
