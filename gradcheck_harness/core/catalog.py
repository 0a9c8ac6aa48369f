"""The table of workloads. No other code outside `workloads/` names one."""

import pkgutil
from functools import cache
from typing import Any

from .axis import Axis

WORKLOADS = {
    "stack": "gradcheck_harness.workloads.stack.workload:StackWorkload",
    "script": "gradcheck_harness.workloads.script.workload:ScriptWorkload",
    "megatron": "gradcheck_harness.workloads.megatron.workload:MegatronWorkload",
}
"""The `Workload` class of each workload, by name. The first is the default."""
DEFAULT_WORKLOAD = next(iter(WORKLOADS))


@cache
def load_workload(name: str) -> Any:
    """Import and return a workload. `workload.workload_named` is the typed form of this."""
    return pkgutil.resolve_name(WORKLOADS[name])()


@cache
def all_axes() -> dict[str, Axis]:
    """Return the axes of all workloads by name. For a shared axis, the first declaration wins."""
    axes: dict[str, Axis] = {}
    for name in WORKLOADS:
        axes |= {k: v for k, v in load_workload(name).case_type.axes().items() if k not in axes}
    return axes
