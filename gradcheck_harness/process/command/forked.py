"""Making a fork of the worker look like a newly started Python process."""

import atexit
import gc
import os

import torch

from ...core.patches import always, patch


def as_new_python(environment: dict[str, str]) -> None:
    """Undo the worker's settings. Unlike a new process, a fork need not import torch again."""
    os.environ.clear()
    os.environ.update(environment)
    atexit._clear()
    gc.enable()
    torch.autograd.set_multithreading_enabled(True)
    patch("deterministic Inductor", always(True))
