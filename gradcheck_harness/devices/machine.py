"""What this machine has, and what to do when a part of it does not load. Imports no torch."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..core.case import Case

TE = "transformer_engine.pytorch"
TE_PARTS = (
    "transformer-engine",
    "transformer-engine-cu12",
    "transformer-engine-cu13",
    "transformer-engine-torch",
)
DETERMINISM = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "NVTE_TORCH_COMPILE": "0"}
DEFAULT_DTYPES = {"cuda": "bf16", "cpu": "fp32"}
_INSTALL = "pip install --no-build-isolation 'transformer-engine[pytorch]{}'"


@dataclass(frozen=True)
class Gpu:
    """One GPU, as `nvidia-smi` reports it."""

    id: str
    """What `CUDA_VISIBLE_DEVICES` must hold to show this GPU alone."""
    name: str
    free_bytes: int | None


def visible_gpus() -> list[Gpu]:
    """Return the visible GPUs. This asks the driver, since a CPU build of torch would see none."""
    query = [
        "nvidia-smi",
        "--query-gpu=index,uuid,name,memory.free",
        "--format=csv,noheader,nounits",
    ]
    try:
        listing = subprocess.run(
            query, capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [
        [cell.strip() for cell in line.split(",")]
        for line in listing.splitlines()
        if line.count(",") == 3
    ]
    # nvidia-smi counts along the bus. CUDA puts the fastest first, unless it is told otherwise.
    reordered = (
        len({row[2] for row in rows}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    )
    every = ",".join(uuid if reordered else index for index, uuid, *_ in rows)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", every)
    if reordered and any(token.strip().isdigit() for token in chosen.split(",")):
        chosen = _uuids_by_cuda() or chosen
    gpus = []
    for token in filter(None, map(str.strip, chosen.split(","))):
        if token.startswith("MIG-") and rows:
            gpus.append(Gpu(token, rows[0][2], None))
            continue
        row = next((row for row in rows if token == row[0] or row[1].startswith(token)), None)
        if row is None:
            break  # CUDA too ignores everything from the first entry that names no device
        gpus.append(Gpu(token, row[2], int(row[3]) << 20 if row[3].isdigit() else None))
    return gpus


def _uuids_by_cuda() -> str:
    """Return the UUIDs of the visible GPUs in CUDA's order.

    A subprocess asks, because a process that has initialised CUDA cannot fork workers.
    """
    code = (
        "from torch.cuda import device_count, get_device_properties as about\n"
        "print(','.join(f'GPU-{about(index).uuid}' for index in range(device_count())))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    return done.stdout.strip()


def usable_cores() -> int:
    """Return how many cores this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, round(int(quota) / int(period))))
    except (OSError, ValueError):  # no container limit, or the word "max"
        return cores or 1


def installed_version(distribution: str) -> str | None:
    """Return the version of an installed distribution, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def te_parts() -> dict[str, str]:
    """Return the version of each installed distribution of Transformer Engine."""
    return {part: version for part in TE_PARTS if (version := installed_version(part))}


def versions() -> dict[str, str]:
    """Return the versions of the harness, Python and the libraries, for reports."""
    megatron = installed_version("megatron-core")
    return {
        "gradcheck_harness": __version__,
        "python": platform.python_version(),
        "torch": installed_version("torch") or "none",
        "transformer_engine": installed_version("transformer-engine") or "none",
        **({"megatron_core": megatron} if megatron else {}),
    }


def numeric_environment() -> dict[str, str]:
    """Return the variables that change what TE and cuBLAS compute."""
    prefixes = "NVTE_", "CUBLAS_", "CUDNN_FRONTEND_", "PYTORCH_CUDA_ALLOC", "PYTORCH_ALLOC"
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}


def installation_fault(parts: dict[str, str], error: str) -> str | None:
    """Return the cause and the fix for a TE that does not load, if they can be told."""
    version = parts.get("transformer-engine")
    install = _INSTALL.format(f"=={version}" if version else "")
    if "undefined symbol: cublasLt" in error:
        return (
            "Transformer Engine needs a newer cuBLAS than the one that torch installed. Run "
            "`pip install --upgrade nvidia-cublas` (nvidia-cublas-cu12 for CUDA 12), or use an NGC "
            "PyTorch container."
        )
    if version is None:
        return f"Transformer Engine is not installed. Run `{install}`."
    if len(set(parts.values())) > 1:
        listed = ", ".join(f"{part} {number}" for part, number in parts.items())
        return f"Transformer Engine's parts differ in version: {listed}. Run `{install}`."
    if "meta package" in error or (error and len(parts) == 1 and _is_bare_wheel()):
        return (
            "Only the bare `transformer-engine` wheel is installed: TE's Python without its "
            f"kernels. Run `{install}`."
        )
    if error and len(parts) > 1 and "transformer-engine-torch" not in parts:
        return f"Transformer Engine's PyTorch extension is missing. Run `{install}`."
    if "undefined symbol" in error:
        return (
            "Transformer Engine was built against another torch. Run `pip install "
            "--force-reinstall --no-deps --no-cache-dir --no-build-isolation "
            f"transformer-engine-torch=={version}`."
        )
    return None


def _is_bare_wheel() -> bool:
    # A build from source, as in NGC's containers, is also one distribution, but holds libraries.
    try:
        return not any(file.suffix == ".so" for file in metadata.files(TE_PARTS[0]) or ())
    except metadata.PackageNotFoundError:
        return True


def settings_as_run(case: Case, device: str) -> dict[str, Any]:
    """Return a case's settings, with the type that `auto` means on this kind of device."""
    settings = case.settings()
    return settings | ({"dtype": DEFAULT_DTYPES[device]} if settings["dtype"] == "auto" else {})
