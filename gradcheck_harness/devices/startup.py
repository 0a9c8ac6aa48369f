"""Choosing the engine and importing it, without touching the GPU: the process forks afterwards."""

import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from ..core.errors import UnfitPackage, UnloadablePackage, UsageError
from ..core.patches import always, patch, require
from ..sources.runtimes import PACKAGE_UNDER_TEST
from . import machine
from .extension import concerns_extension, described
from .machine import TE

if TYPE_CHECKING:
    from .engine import Engine

_CPU_INSTEAD = "To check only the logic, on emulated graphs, pass --device cpu."


def load_engine(
    device: str, preload: Sequence[str] = (TE,)
) -> tuple[Callable[[], "Engine"], list[machine.Gpu]]:
    """Return the engine's class and its GPUs, which are none for the CPU engine.

    A GPU that is present but unusable is an error, and no reason to use the CPU. `preload` names
    further modules to import. TE is imported only for a GPU.
    """
    for variable, value in machine.DETERMINISM.items():
        os.environ.setdefault(variable, value)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = "1"  # Workers run in parallel, and sums must keep one order.
    gpus = [] if device == "cpu" else machine.visible_gpus()
    try:
        import torch
        import torch.fx.experimental.symbolic_shapes  # or each worker's first backward imports it
    except Exception as error:
        raise UsageError(f"torch does not load: {error}. Run `pip install torch`.") from None

    require("recorder")
    torch.set_num_threads(1)
    with nullcontext() if device == "cpu" else _counting_without_the_driver():
        for module in set(preload) - {TE}:
            importlib.import_module(module)
        return _choose(device, gpus, TE in preload)


def _counting_without_the_driver() -> AbstractContextManager[object]:
    """Return a scope in which torch can count GPUs without initializing the CUDA driver.

    Where NVML cannot count devices, as under MIG, torch would ask the driver, and every later fork
    would fail. So a child process asks, and torch is given the child's answer.
    """
    import torch

    require("device count")
    if not torch.cuda._is_compiled() or torch.cuda._device_count_nvml() >= 0:
        return nullcontext()
    if not (child := os.fork()):
        count = 0
        try:
            count = torch._C._cuda_getDeviceCount()
        finally:
            os._exit(count)
    count = max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return patch("device count", always(lambda: count))


def _choose(
    device: str, gpus: list[machine.Gpu], needs_te: bool
) -> tuple[Callable[[], "Engine"], list[machine.Gpu]]:
    import torch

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
        with_te = ", and Transformer Engine with it" if needs_te else ""
        raise UsageError(
            f"{present}, but torch {torch.__version__} cannot use it. Install a CUDA build of "
            f"torch that suits the driver{with_te}. {_CPU_INSTEAD}"
        )
    try:
        if needs_te:
            importlib.import_module(TE)
    except Exception as error:
        if os.environ.get(PACKAGE_UNDER_TEST):
            kind = UnfitPackage if concerns_extension(error) else UnloadablePackage
            raise kind(described(error)) from None
        detail = f"{type(error).__name__}: {error}"
        fix = machine.installation_fault(machine.te_parts(), detail)
        raise UsageError(
            f"{present}, but Transformer Engine does not load ({detail}). "
            f"{fix or 'Reinstall it, or use an NGC PyTorch container.'} {_CPU_INSTEAD}"
        ) from None
    require("replay count")
    from .cuda import CudaEngine

    return CudaEngine, gpus
