"""Saying what went wrong with each tensor, and with the case, from the numbers alone."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..check.compare import wide
from ..check.trace import Key, Trace
from ..results import AT_START, HOOK_CALLS, TensorRow, severity
from .evidence import EagerEvidence
from .fit import constant_factor, whole_mix

_LONG_SUM_ERROR = 1e-6  # in fp32, the order of a sum matters more than the last bit
_MOST_PARTS = 256
_PREVIOUS = "previous step"


class Finding(NamedTuple):
    label: str
    """Shared by the tensors that are wrong in the same way."""
    text: str


class Diagnosis(NamedTuple):
    sentence: str
    cause: str
    rows: list[TensorRow]


_OVERWRITTEN = Finding("overwritten", "overwritten after it was returned")
_UNEXPLAINED = Finding("wrong values", "unexplained")


def diagnose(
    rows: Sequence[TensorRow],
    eager: Trace,
    graphed: Trace,
    evidence: EagerEvidence,
    dtype: torch.dtype,
    watch_graphed: Callable[[int], set[tuple[int, str]]],
) -> Diagnosis:
    """Explain the rows, which are in the order of their making."""
    reader = _Reader(eager, graphed, evidence, torch.finfo(dtype).eps, cache(watch_graphed))
    wrong = [row for row in rows if row.status != "ok"]
    diverged = next((row.step for row in wrong if row.kind == "param_grad"), len(eager.steps))
    findings: dict[TensorRow, Finding] = {}
    upstream: TensorRow | None = None  # the first wrong tensor of this step that others came from
    for row in wrong:
        if row.step > diverged:
            findings[row] = Finding(
                "knock-on", f"knock-on: the gradients of step {diverged} were wrong"
            )
            continue
        upstream = upstream if upstream and upstream.step == row.step else None
        findings[row] = reader.explain(row, upstream)
        feeds_others = row.kind in ("output", "input_grad") or row.tensor.endswith(AT_START)
        if upstream is None and feeds_others and findings[row] != _OVERWRITTEN:
            upstream = row

    first = wrong[0]
    if first.kind == "output" and (variation := evidence.varying_python()):
        text = f"Python state or control flow was frozen at capture: {variation}"
        findings[first] = Finding("frozen Python", text)
    # Adding to a gradient that aliases a graph's buffer damages whatever lives there by then.
    aliased = (r for r in wrong if r.kind == "param_grad" and findings[r].label == "overwritten")
    culprit = next(aliased, first) if findings[first].label == _UNEXPLAINED.label else first
    explained = [
        row._replace(diagnosis=findings[row].text) if row in findings else row for row in rows
    ]
    sentence = _sentence(wrong, findings, culprit)
    return Diagnosis(sentence, f"{culprit.kind} {findings[culprit].label}", explained)


def _sentence(
    wrong: Sequence[TensorRow], findings: dict[TensorRow, Finding], culprit: TensorRow
) -> str:
    first = wrong[0]
    error = f"; relative error {first.rel_error:.2g}" if first.rel_error is not None else ""
    text = f"First wrong at step {first.step}: {_name(first)} ({findings[first].text}{error})"
    if culprit is not first:
        text += f", while {_name(culprit)} was {_OVERWRITTEN.text}"
    knock_ons = sum(finding.label == "knock-on" for finding in findings.values())
    if others := len(wrong) - 1:
        text += f"; {others} more differ" + (
            f", {knock_ons} as knock-on effects" if knock_ons else ""
        )
    if non_finite := next((row for row in wrong if row.status == "nan"), None):
        which = "it" if non_finite is first else f"{_name(non_finite)} at step {non_finite.step}"
        text += f"; {which} is the first to turn non-finite"
    return text + "."


def _name(row: TensorRow) -> str:
    return f"the gradient of {row.tensor}" if row.kind.endswith("_grad") else row.tensor


def describe_instability(drift: Sequence[TensorRow]) -> str:
    first, largest = drift[0], max(map(severity, drift))
    if largest < 0.01:
        advice = (
            f"Make the layer deterministic, or accept that with --tolerance {10 * largest:.0e}."
        )
    else:
        advice = (
            "That is more than rounding, so look for an unseeded generator or for state outside "
            "the module before you try --tolerance."
        )
    size = f"by up to {largest:.2g}" if largest < float("inf") else "beyond measure"
    return (
        f"The layer is not repeatable, so the graphs are not to blame: two eager runs differ "
        f"{size}, first in {_name(first)} at step {first.step}. {advice}"
    )


class _Reader:
    def __init__(
        self,
        eager: Trace,
        graphed: Trace,
        evidence: EagerEvidence,
        eps: float,
        watch_graphed: Callable[[int], set[tuple[int, str]]],
    ) -> None:
        self._eager, self._graphed, self._evidence = eager, graphed, evidence
        self._eps, self._watch_graphed = eps, watch_graphed

    def explain(self, row: TensorRow, upstream: TensorRow | None) -> Finding:
        key = Key(row.tensor, row.kind)
        expected = self._eager.steps[row.step - 1].values.get(key)
        actual = self._graphed.steps[row.step - 1].values.get(key)
        if actual is None:
            return Finding("lost", "never produced")
        if expected is None:
            return Finding("surplus", "produced only by the graph")
        if expected.shape != actual.shape or expected.dtype != actual.dtype:
            return Finding("wrong type", f"{actual.dtype} {list(actual.shape)} in the graph")
        if row.tensor.endswith(AT_START):
            return Finding("advanced", "a buffer that warm-up advanced; restore it after capture")
        if row.tensor.endswith(HOOK_CALLS):
            ours, theirs = next((a, b) for a, b in zip(expected, actual, strict=True) if a != b)
            return Finding("hooks", f"an accumulation hook fired {theirs} times, not {ours}")
        if torch.equal(expected, actual):
            return _OVERWRITTEN  # right at first, so it is the later look that differed

        found = self._fit(row, wide(actual), wide(expected)) if row.status != "nan" else None
        # A gradient that aliases a graph's buffer can look like anything that came after it.
        doubtful = found is None or found.label != "lost"
        suspect = row.kind == "param_grad" and doubtful
        if suspect and (row.step, row.tensor) in self._watch_graphed(row.step):
            return _OVERWRITTEN._replace(
                text=_OVERWRITTEN.text + (f": {found.text}" if found else "")
            )
        if found:
            return found
        if upstream:
            return Finding("knock-on", f"knock-on: {_name(upstream)} was already wrong")
        if row.rel_error is not None and row.rel_error <= max(self._eps, _LONG_SUM_ERROR):
            return _UNEXPLAINED._replace(text="a rounding-sized difference")
        return _UNEXPLAINED

    def _fit(self, row: TensorRow, actual: Tensor, expected: Tensor) -> Finding | None:
        shares = self._evidence.shares(row.step, row.tensor) if row.kind == "param_grad" else None
        own = [expected] if shares is None else list(shares)
        counts = whole_mix(actual, expected, own, self._eps)
        if counts and shares is not None and (len(set(counts)) > 1 or counts[0] == 0):
            return _miscount(counts)
        if not actual.any():
            return Finding("lost", "all zeros")
        if (factor := constant_factor(actual, expected, self._eps)) is not None:
            return Finding("scaled", f"scaled by a constant factor of {factor:.4g}")
        for others in (self._previous(row, len(actual)), self._peers(row, len(actual))):
            counts = (
                whole_mix(actual, expected, [*own, *others.values()], self._eps) if others else None
            )
            if counts and any(counts[len(own) :]):
                used = [name for name, n in zip(others, counts[len(own) :], strict=True) if n]
                return _mixed_in(row, used, any(counts[: len(own)]))
        return None

    def _previous(self, row: TensorRow, length: int) -> dict[str, Tensor]:
        key = Key(row.tensor, row.kind)
        value = self._eager.steps[row.step - 2].values.get(key) if row.step > 1 else None
        return {} if value is None or value.numel() != length else {_PREVIOUS: wide(value)}

    def _peers(self, row: TensorRow, length: int) -> dict[str, Tensor]:
        """Return this step's other tensors of the same kind and size; gradients by microbatch."""
        peers: dict[str, Tensor] = {}
        for (name, kind), value in self._eager.steps[row.step - 1].values.items():
            if kind != row.kind or name == row.tensor or value is None or value.numel() != length:
                continue
            shares = self._evidence.shares(row.step, name) if kind == "param_grad" else None
            parts = [value.flatten()] if shares is None else shares
            peers |= {f"{name}#{index}": part for index, part in enumerate(parts)}
        return peers if row.kind != "state" and len(peers) <= _MOST_PARTS else {}


def _mixed_in(row: TensorRow, used: Sequence[str], with_own: bool) -> Finding:
    if used == [_PREVIOUS]:
        how = "added to" if with_own else "in place of"
        return Finding("stale", f"stale: the value of step {row.step - 1} {how} this step's")
    names = " and ".join(dict.fromkeys(name.rpartition("#")[0] for name in used))
    noun = "another layer's gradient" if row.kind == "param_grad" else "another tensor's value"
    return Finding("foreign", f"{'mixed with ' if with_own else ''}{noun}, that of {names}")


def _miscount(counts: Sequence[int]) -> Finding:
    clauses = []
    for count in sorted(set(counts) - {1}):
        numbers = [str(number) for number, found in enumerate(counts, 1) if found == count]
        which = f"microbatch{'es' if len(numbers) > 1 else ''} {', '.join(numbers)}"
        times = "twice" if count == 2 else f"{count} times"
        clauses.append(f"lost {which}" if count == 0 else f"counted {which} {times}")
    return Finding("lost" if set(counts) <= {0, 1} else "miscounted", " and ".join(clauses))
