"""The changes of one axis that are tried on a case, to shrink it or to find a workaround."""

from collections.abc import Iterator
from typing import Any

from ..core.case import Case, Change, flag_name
from ..core.catalog import all_axes

Setting = tuple[str, Any]


def reductions(case: Case) -> Iterator[Change]:
    """Yield changes that each make the case strictly simpler, so that shrinking terminates."""
    for name, axis in case.axes().items():
        yield from ({name: value} for value in axis.simpler_values(case))


def alternatives(case: Case) -> Iterator[Setting]:
    """Yield the settings to try as workarounds. Fewer steps would only hide a defect."""
    return ((name, value) for name, axis in case.axes().items() for value in axis.workarounds())


def as_flag(setting: Setting) -> str:
    """Return a setting as a user would type it."""
    name, value = setting
    return f"{flag_name(name)} {all_axes()[name].kind.write(value)}"
