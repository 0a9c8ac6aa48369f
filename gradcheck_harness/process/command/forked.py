"""Making a fork of the worker look like a new Python."""

import atexit
import gc
import os
import sys
from typing import Any

import torch


def as_new_python(environment: dict[str, str]) -> None:
    """Undo what the worker has set, which spares a fork the seconds that its imports take."""
    os.environ.clear()
    os.environ.update(environment)
    atexit._clear()
    gc.enable()
    torch.autograd.set_multithreading_enabled(True)
    inductor: Any = sys.modules.get("torch._inductor.config")
    if hasattr(inductor, "deterministic"):  # it has read its variable already
        inductor.deterministic = True
