"""Comparing two runs, tensor by tensor. NaN never equals NaN, and None never equals zeros."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from ..results import TensorKind, TensorRow
from .trace import Key, StepRecord, Trace


def identical(eager: Trace, other: Trace) -> bool:
    """Return whether all is finite and equal, and each step has a gradient other than zero.

    This is the path of a passing case, so it waits for the device once. False only means that
    `differences` and `why_worthless` must have a look.
    """
    verdicts: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for ours, theirs in zip(eager.steps, other.steps, strict=True):
        if ours.values.keys() != theirs.values.keys() or not (evidence := _evidence(ours)):
            return False
        groups: defaultdict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for key, actual in (*theirs.values.items(), *theirs.held.items()):
            expected = ours.values[key]
            if expected is None and actual is None:
                continue
            if expected is None or actual is None or not _same_type(expected, actual):
                return False
            groups[expected.dtype, expected.device].append((expected, actual))
        for pairs in groups.values():
            left, right = (_flatten_dense_tensors(side) for side in zip(*pairs, strict=True))
            # A difference is zero only between equal finite numbers: inf - inf is NaN.
            unequal = left.sub(right) if left.is_floating_point() else left != right
            verdicts[left.device].append(~unequal.any())
        verdicts[evidence[0].device].append(_any_nonzero(evidence))
    return all(bool(torch.stack(found).all()) for found in verdicts.values())


def _same_type(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and left.dtype == right.dtype


def _evidence(record: StepRecord) -> list[Tensor]:
    """Return the gradients that show that a step did something."""
    has_parameters = any(key.kind == "param_grad" for key in record.values)
    kind = "param_grad" if has_parameters else "input_grad"
    return [t for key, t in record.values.items() if key.kind == kind and t is not None]


def _any_nonzero(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 1)).any()


def why_worthless(eager: Trace) -> str | None:
    """Return why agreement with this run would prove nothing, or None."""
    for step, record in enumerate(eager.steps, 1):
        for key, tensor in record.values.items():
            if tensor is not None and _has_bad_values(tensor, key.kind):
                return f"the eager run itself is not finite, from {key.name} at step {step}"
        if not (evidence := _evidence(record)) or not _any_nonzero(evidence):
            return f"every eager gradient is zero or None at step {step}"
    return None


def _has_bad_values(tensor: Tensor, kind: TensorKind) -> bool:
    # A buffer may hold infinities on purpose, as an additive mask does.
    return bool(tensor.isnan().any() if kind == "state" else not tensor.isfinite().all())


def on_host(trace: Trace) -> Trace:
    """Return the trace on the CPU, moved in a few large copies."""
    steps = [StepRecord(dict(record.values), dict(record.held)) for record in trace.steps]
    for record in steps:
        for table in (record.values, record.held):
            groups: defaultdict[torch.dtype, dict[Key, Tensor]] = defaultdict(dict)
            for key, tensor in table.items():
                if tensor is not None and tensor.is_cuda:
                    groups[tensor.dtype][key] = tensor
            for group in groups.values():
                tensors = list(group.values())
                moved = _unflatten_dense_tensors(_flatten_dense_tensors(tensors).cpu(), tensors)
                table.update(zip(group, moved, strict=True))
    return Trace(steps, trace.signatures, trace.has_kwargs, trace.attention)


def tensor_list(eager: Trace, other: Trace) -> list[tuple[str, TensorKind, int]]:
    last_step = {
        key: step
        for trace in (eager, other)
        for step, record in enumerate(trace.steps, 1)
        for key in record.values
    }
    return [(key.name, key.kind, steps) for key, steps in last_step.items()]


def differences(eager: Trace, other: Trace, tolerance: float) -> Iterator[TensorRow]:
    """Yield a row for each tensor that is not exactly equal, in the order of their making."""
    for step, (ours, theirs) in enumerate(zip(eager.steps, other.steps, strict=True), 1):
        for key in ours.values | theirs.values:
            expected = ours.values.get(key)
            row = compare(step, key, expected, theirs.values.get(key), tolerance)
            if key in theirs.held and (row is None or row.status == "ok"):
                row = compare(step, key, expected, theirs.held[key], tolerance) or row
            if row:
                yield row


def compare(
    step: int, key: Key, expected: Tensor | None, actual: Tensor | None, tolerance: float
) -> TensorRow | None:
    """Return the row of one tensor, or None if the two are equal."""
    if expected is None and actual is None:
        return None
    comparable = expected is not None and actual is not None and _same_type(expected, actual)
    bad = any(t is not None and _has_bad_values(t, key.kind) for t in (expected, actual))
    if expected is not None and actual is not None and comparable and not bad:
        if torch.equal(expected, actual):
            return None
        finite = expected.isfinite()
        bad = (
            not torch.equal(expected[~finite], actual[~finite])
            or not actual[finite].isfinite().all()
        )
        if not bad:
            gap = (wide(actual[finite]) - wide(expected[finite])).abs()
            scale = wide(expected[finite]).norm()
            relative = float(gap.norm() / scale) if scale else None
            # A tolerance is for rounding, which counts and indices do not have.
            close = (
                expected.is_floating_point() and relative is not None and 0 < relative <= tolerance
            )
            return TensorRow(step, *key, "ok" if close else "mismatch", float(gap.max()), relative)
    return TensorRow(
        step,
        *key,
        "missing" if actual is None else "nan" if bad else "mismatch",
        None,
        None,
        "",
        *_non_finite_counts(expected),
        *_non_finite_counts(actual),
    )


def wide(tensor: Tensor) -> Tensor:
    """Return the values as one row of float64."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _non_finite_counts(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (int(tensor.isnan().sum()), int(tensor.isinf().sum()))
