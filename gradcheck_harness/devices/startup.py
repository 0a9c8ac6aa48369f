"""Choosing the engine and importing it, without touching the GPU: the process forks afterwards."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import UsageError
from . import machine

if TYPE_CHECKING:
    from .engine import Engine

_CPU_INSTEAD = "To check only graph.py's logic, on emulated graphs, pass --device cpu."


def load_engine(device: str) -> tuple[Callable[[], "Engine"], list[machine.Gpu]]:
    """Return the engine's class and its GPUs, none for the CPU engine. Never falls back."""
    for variable, value in machine.DETERMINISM.items():
        os.environ.setdefault(variable, value)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = "1"  # workers are the parallelism, and sums then keep one order
    gpus = [] if device == "cpu" else machine.visible_gpus()
    try:
        import torch
        import torch.fx.experimental.symbolic_shapes  # or each worker's first backward imports it
    except Exception as error:
        raise UsageError(f"torch does not load: {error}. Run `pip install torch`.") from None

    torch.set_num_threads(1)
    if device != "cpu" and not gpus and torch.cuda.is_available():
        gpus = [machine.Gpu(os.environ.get("CUDA_VISIBLE_DEVICES", "0"), "a CUDA device", None)]
    if not gpus:
        if device == "cuda":
            raise UsageError(
                f"--device cuda needs an NVIDIA GPU, and none is visible. {_CPU_INSTEAD}"
            )
        from .cpu import CpuEngine

        return CpuEngine, []

    present = f"a GPU is present ({gpus[0].name})"
    if not torch.cuda.is_available():
        raise UsageError(
            f"{present}, but torch {torch.__version__} cannot use it. Install a CUDA build of "
            f"torch that suits the driver, and Transformer Engine with it. {_CPU_INSTEAD}"
        )
    try:
        import transformer_engine.pytorch  # noqa: F401
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        fix = machine.installation_fault(machine.te_parts(), detail)
        raise UsageError(
            f"{present}, but Transformer Engine does not load ({detail}). "
            f"{fix or 'Reinstall it, or use an NGC PyTorch container.'} {_CPU_INSTEAD}"
        ) from None
    from .cuda import CudaEngine

    return CudaEngine, gpus
