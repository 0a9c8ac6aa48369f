"""Comparing two runs, tensor by tensor. NaN never equals NaN, and None never equals zeros."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.failure import NoReference
from ..core.results import TensorRow
from ..record.digest import Digest, unpacked
from ..record.recorder import PAIRED_ROLES, Key
from ..record.recording import Recording

_MAY_BE_INFINITE = ("state", "weight")  # on purpose, as an additive mask is
_SAME_FORM_ONLY = ("optimizer", "copy", "loose", "replaced", "logged")
"""Roles that are compared only if shape and dtype match in both runs.

A mismatch means that the tensors are different things, as when a logging line runs more often.
"""
OF_THE_UPDATE = "the error is that of its update"


class Difference(NamedTuple):
    """One tensor that is not exactly equal in one step."""

    key: Key
    row: TensorRow


def suspects(reference: Recording, other: Recording, step: int) -> dict[Key, TensorRow]:
    """Return a row, with no error sizes, for each tensor that the digests do not prove equal."""
    ours, theirs, rows = reference.digests(step), other.digests(step), {}
    later = {key[:3]: digest for key, digest in theirs.items() if key.role == "later"}
    for key in (key for key in ours | theirs if key.role not in ("later", "start")):
        expected, actual = ours.get(key), theirs.get(key)
        if key.role in PAIRED_ROLES:
            is_judged = key.role != "replaced" and key.stem not in reference.ignored
            if is_judged and pair_differs(key, expected, actual):
                rows[key] = _unmeasured(step, key, missing=False, bad=False)
            continue
        if _agree(key, expected, actual):
            actual = later.get(key[:3], actual)
            if _agree(key, expected, actual):
                continue
        bad = any(digest and _is_bad(key, digest.peak) for digest in (expected, actual))
        rows[key] = _unmeasured(step, key, actual is None, bad)
    return rows


def is_pair(key: Key, expected: Digest | None, actual: Digest | None) -> bool:
    """Return whether both runs have this tensor of a paired role, so that it can be compared."""
    if expected is None or actual is None:
        return False
    return expected.form == actual.form or key.role not in _SAME_FORM_ONLY


def pair_differs(key: Key, expected: Digest | None, actual: Digest | None) -> bool:
    """Return whether a tensor of a paired role differs between the runs.

    Such state may use NaN as a marker, so NaN in both runs is no difference. `pairing.gaps` reports
    it as a gap instead.
    """
    is_same = expected and actual and expected[:2] == actual[:2]
    return is_pair(key, expected, actual) and not is_same


def _agree(key: Key, expected: Digest | None, actual: Digest | None) -> bool:
    if key.role == "scaled" and _overflowed(expected) and _overflowed(actual):
        return True
    return expected == actual and not (expected and _is_bad(key, expected.peak))


def _overflowed(digest: Digest | None) -> bool:
    return digest is not None and not math.isfinite(digest.peak)


def _is_bad(key: Key, peak: float) -> bool:
    if key.role in ("initial", "attribute", "scaled", "start") or key.role in PAIRED_ROLES:
        return False
    return math.isnan(peak) if key.kind in _MAY_BE_INFINITE else not math.isfinite(peak)


def _unmeasured(step: int, key: Key, missing: bool, bad: bool) -> TensorRow:
    return TensorRow(
        step,
        key.name,
        key.kind,
        "missing" if missing else "nan" if bad else "mismatch",
        None,
        None,
        rank=key.rank,
    )


def why_worthless(reference: Recording) -> NoReference | None:
    """Return why agreement with this run would prove nothing, or None."""
    idle = (step for step in reference.steps or [1] if not has_gradient(reference, step))
    return first_not_finite(reference) or next((NoReference(step=s) for s in idle), None)


def first_not_finite(reference: Recording) -> NoReference | None:
    """Return a failure for the reference's first tensor that is wrongly non-finite, or None."""
    for step in reference.steps:
        for key, digest in reference.digests(step).items():
            if digest and key.role != "later" and _is_bad(key, digest.peak):
                return NoReference(step=step, rank=key.rank, not_finite=key.name)
    return None


def has_gradient(run: Recording, step: int) -> bool:
    """Return whether some gradient is not zero, and the step was not skipped for an overflow."""
    gradients = [
        digest
        for key, digest in run.digests(step).items()
        if digest and key.kind in ("param_grad", "input_grad") and key.role != "later"
    ]
    return any(digest.peak for digest in gradients) and not any(map(_overflowed, gradients))


def differences(
    reference: Recording, other: Recording, step: int, tolerance: float
) -> list[Difference]:
    """Measure the error of each tensor whose digests differ in this step.

    A tensor stays wrong even if its full values are equal. Those values may come from a second run,
    which need not go wrong in the same way.
    """
    if not (rows := suspects(reference, other, step)):
        return []
    ours, theirs = reference.whole(step), other.whole(step)
    for key in rows:
        expected, later = ours.get(key), key._replace(role="later")
        if key.role in PAIRED_ROLES and (expected is None or theirs.get(key) is None):
            continue
        row = compare(step, key, expected, theirs.get(key), tolerance)
        if row and row.status == "ok" and (key.kind == "weight" or key.role == "copy"):
            row = _with_update(row, key, reference, other, tolerance)
        if later in theirs and (row is None or row.status == "ok"):
            row = compare(step, key, expected, theirs[later], tolerance) or row
        rows[key] = row or rows[key]
    rows = _without_idle_starts(rows, reference.digests(step)) if step == 1 else rows
    return [Difference(key, row) for key, row in rows.items()]


def _with_update(
    row: TensorRow, key: Key, reference: Recording, other: Recording, tolerance: float
) -> TensorRow:
    """Apply the tolerance to a weight's update too, since that is far smaller than the weight."""
    updates = [_update(run, row.step, key) for run in (reference, other)]
    weight = reference.whole(row.step)[key]
    if updates[0] is None or updates[1] is None or weight is None:
        return row
    # Each run rounds its sum of weight and update to the weight's type.
    rounding = torch.finfo(weight.dtype).eps * wide(weight).abs()
    excess = ((updates[1] - updates[0]).abs() - rounding).clamp(min=0).nan_to_num().norm()
    size = updates[0].nan_to_num().norm()
    if excess <= tolerance * size:
        return row
    error = float((updates[1] - updates[0]).nan_to_num().norm() / size) if size else None
    return row._replace(status="mismatch", rel_error=error, diagnosis=OF_THE_UPDATE)


def _update(run: Recording, step: int, key: Key) -> Tensor | None:
    """Return how the step changed a tensor, if its value before the step was kept."""
    before = run.whole(step).get(key._replace(role="start"))
    before = run.whole(step - 1).get(key) if before is None else before
    after = run.whole(step).get(key)
    if before is None or after is None or not same_form(before, after):
        return None
    return wide(after) - wide(before)


def _without_idle_starts(
    rows: dict[Key, TensorRow], reference: Container[Key]
) -> dict[Key, TensorRow]:
    """Drop initial state whose difference has no effect, or that the reference creates lazily."""
    felt = any(
        row.status != "ok"
        and key.kind in ("output", "state")
        and key.role in ("value", "attribute")
        for key, row in rows.items()
    )
    return {k: row for k, row in rows.items() if k.role != "initial" or (felt and k in reference)}


def wrong_tensors(reference: Recording, other: Recording, tolerance: float) -> Iterator[Difference]:
    """Yield what is wrong in the steps that both runs took, measured where tensors were kept."""
    for step in min(reference.steps, other.steps, key=len):
        yield from (
            d for d in differences(reference, other, step, tolerance) if d.row.status != "ok"
        )


def compare(
    step: int, key: Key, expected: Tensor | None, actual: Tensor | None, tolerance: float
) -> TensorRow | None:
    """Return the row of one tensor, or None if the two are equal."""
    if expected is None and actual is None:
        return None
    left, right = (torch.empty(0) if t is None else _computable(t) for t in (expected, actual))
    is_paired = key.role in PAIRED_ROLES
    if is_paired and same_form(left, right):
        marks = left.isnan() & right.isnan()
        left, right = left.masked_fill(marks, 0), right.masked_fill(marks, 0)
    may_be_infinite = is_paired or key.kind in _MAY_BE_INFINITE
    bad = any(
        side.isnan().any() if may_be_infinite else not side.isfinite().all()
        for side in (left, right)
    )
    if expected is not None and actual is not None and same_form(expected, actual) and not bad:
        if torch.equal(left, right):
            return None
        is_finite, values = left.isfinite(), (left, right)
        if not is_finite.all():  # Selecting is slow, and only an infinite value calls for it.
            bad = not torch.equal(left[~is_finite], right[~is_finite])
            values = left[is_finite], right[is_finite]
        bad = bad or not values[1].isfinite().all()
        if not bad:
            ours = wide(values[0])
            gap, scale = (wide(values[1]) - ours).abs_(), ours.norm()
            relative = float(gap.norm() / scale) if scale else None
            # A tolerance is for rounding, which counts and indices do not have.
            rounds = left.is_floating_point() or left.is_complex()
            close = rounds and relative is not None and 0 < relative <= tolerance
            return _unmeasured(step, key, False, False)._replace(
                status="ok" if close else "mismatch",
                max_abs_error=float(gap.max()),
                rel_error=relative,
            )
    return _unmeasured(step, key, actual is None, bad)._replace(
        eager_nan=int(left.isnan().sum()),
        eager_inf=int(left.isinf().sum()),
        graphed_nan=int(right.isnan().sum()),
        graphed_inf=int(right.isinf().sum()),
    )


def same_form(left: Tensor, right: Tensor) -> bool:
    """Return whether two tensors have the same shape and dtype."""
    return left.shape == right.shape and left.dtype == right.dtype


def wide(tensor: Tensor) -> Tensor:
    """Return the values as a flat float64 tensor."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else unpacked(tensor)
    return real.double().flatten()


def _computable(tensor: Tensor) -> Tensor:
    """Return the same values in a type that has arithmetic on the host."""
    tensor = unpacked(tensor)
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.float()
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor
