"""The compiler and download caches, which are the only folders that a run really writes to.

All runs must use the same compiled kernels, and none should download a model again. Only the
caches' own folders count, and not all of `~/.cache`, where some programs keep their checkpoints.
"""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from getpass import getuser
from pathlib import Path

from . import is_within


def shared_caches(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the folder of each cache by its variable, and create the folders that are missing."""

    def folder(variable: str, default: Path) -> Path:
        return Path(environment.get(variable) or default).expanduser()

    home, temporary = folder("HOME", Path("~")), Path(tempfile.gettempdir())
    user_cache = folder("XDG_CACHE_HOME", home / ".cache")
    hugging_face = folder("HF_HOME", user_cache / "huggingface")
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": temporary / f"torchinductor_{_user_name()}",
        "TRITON_CACHE_DIR": folder("TRITON_HOME", home) / ".triton/cache",
        "TORCH_EXTENSIONS_DIR": user_cache / "torch_extensions",
        "PYTORCH_KERNEL_CACHE_PATH": user_cache / "torch/kernels",
        "CUDA_CACHE_PATH": home / ".nv/ComputeCache",
        "HF_HUB_CACHE": hugging_face / "hub",
        "HF_XET_CACHE": hugging_face / "xet",
        "HF_DATASETS_CACHE": hugging_face / "datasets",
        "UV_CACHE_DIR": user_cache / "uv",
    }
    folders = {variable: folder(variable, default) for variable, default in defaults.items()}
    folders["TORCH_HOME"] = folder("TORCH_HOME", user_cache / "torch") / "hub"
    of_the_user = [str(path.resolve()) for path in (Path.cwd(), home, temporary)]
    shared = {}
    for variable, path in folders.items():
        # A variable such as TRITON_CACHE_DIR=$HOME names far more than a cache.
        if not any(is_within(own, str(path.resolve())) for own in of_the_user):
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)
                shared[variable] = str(path.resolve())
    return shared


def _user_name() -> str:
    """Return the user's name as Inductor spells it in the name of its cache."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getuser())
    except (KeyError, OSError):
        return f"uid_{Path('/proc/self').stat().st_uid}"
