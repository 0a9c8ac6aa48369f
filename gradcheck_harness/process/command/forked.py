"""Making a fork of the worker look like a new Python."""

import atexit
import gc
import os

import torch

from ...core.patches import always, patch


def as_new_python(environment: dict[str, str]) -> None:
    """Undo what the worker has set, which spares a fork the seconds that its imports take."""
    os.environ.clear()
    os.environ.update(environment)
    atexit._clear()
    gc.enable()
    torch.autograd.set_multithreading_enabled(True)
    patch("deterministic Inductor", always(True))
