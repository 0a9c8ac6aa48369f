"""Making a case from the values of a grid, a command line or an id."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .axis import axis_in
from .case import Case, Misfit
from .catalog import DEFAULT_WORKLOAD, WORKLOADS, all_axes
from .workload import workload_named


def make_case(values: Mapping[str, Any]) -> Case:
    """Return the canonical case for parsed values. Missing axes are defaulted or inferred."""
    given = _with_parts_joined(values)
    owned = [
        (workload, name, declared.ownership)
        for workload in WORKLOADS
        for name, declared in workload_named(workload).case_type.axes().items()
        if declared.ownership
    ]
    implied = (workload for workload, name, _ in owned if given.get(name))
    chosen = given.setdefault("workload", next(implied, DEFAULT_WORKLOAD))
    for workload, name, ownership in owned:
        if ownership == "required" and (workload == chosen) != bool(given.get(name)):
            raise Misfit(f"the {workload} workload needs a `{name}`, and no other takes one.")
    case_type = workload_named(chosen).case_type
    return case_type.from_values({k: v for k, v in given.items() if k in case_type.axes()})


def _with_parts_joined(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values with keys such as `NAME.a` and `NAME.b` joined into one for `NAME`."""
    given = {name: value for name, value in values.items() if "." not in name}
    for name in {axis_in(key) for key in values.keys() - given}:
        parts = (value for key, value in values.items() if axis_in(key) == name)
        given[name] = all_axes()[name].kind.read(" ".join(parts), Path())
    return given
