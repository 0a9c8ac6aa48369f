"""Diagnosing each wrong tensor, and the case as a whole, from the numbers alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.failure import Symptom, WrongNumbers
from ..core.results import OVERWRITTEN, TensorRow
from ..core.wording import UNEXPLAINED, tensor_name, told_apart
from ..devices.engine import DTYPES
from ..record.recorder import PAIRED_ROLES, Key
from ..record.recording import Recording
from .compare import compare, same_form, wide

_LONG_SUM_ERROR = 1e-6  # in fp32, the order of a sum matters more than the last bit
_MOST_PARTS = 256
_TRAINED = ("param_grad", "weight")
_SAMPLED = 1024  # coordinates used to guess the mix; all are used to confirm it
_MOST_REPEATS = 1000


class Diagnosis(NamedTuple):
    """What is wrong with one tensor: a symptom's label, and a description for the report."""

    symptom: Symptom
    text: str


_OVERWRITTEN = Diagnosis("overwritten", OVERWRITTEN)
_ERRATIC = Diagnosis("erratic", "wrong in one graphed run and right in the next, as in a race")


def diagnose(
    rows: Sequence[tuple[Key, TensorRow]], explainer: "Explainer"
) -> tuple[WrongNumbers, list[TensorRow]]:
    """Return the failure, and the rows with their diagnoses.

    `rows` must be in the order in which the run produced the tensors.
    """
    wrong = [(key, row) for key, row in rows if row.status != "ok"]
    first = wrong[0][1]
    diverged = next((row.step for _, row in wrong if row.kind in _TRAINED), wrong[-1][1].step)
    trained = (
        "gradients"
        if any(r.kind == "param_grad" for _, r in wrong if r.step == diverged)
        else "weights"
    )
    diagnoses: dict[TensorRow, Diagnosis] = {}
    upstream: dict[tuple[int, int], TensorRow] = {}  # by step and rank: the first that fed others
    wrong_gradients = {(row.step, row.rank) for _, row in wrong if row.kind == "param_grad"}
    wrong_training = {row.step for _, row in wrong if row.kind in _TRAINED}
    first_steps: dict[tuple[str, int], int] = {}
    for key, row in wrong:
        since = first_steps.setdefault((key.stem, key.rank), row.step)
        is_paired = key.role in PAIRED_ROLES
        if row.step > diverged:
            diagnoses[row] = Diagnosis(
                "knock-on", f"knock-on: the {trained} of step {diverged} were wrong"
            )
        elif row.kind == "weight" and (row.step, row.rank) in wrong_gradients:
            diagnoses[row] = Diagnosis("knock-on", "knock-on: this step's gradients were wrong")
        elif is_paired and row.kind != "weight" and row.step in wrong_training and row is not first:
            diagnoses[row] = Diagnosis("knock-on", f"knock-on: this step's {trained} were wrong")
        elif is_paired and since < row.step and key.role != "logged":
            diagnoses[row] = Diagnosis("knock-on", f"knock-on: it was wrong at step {since}")
        elif is_paired:
            diagnoses[row] = explainer.explain(key, row, None)
        else:
            diagnoses[row] = explainer.explain(key, row, upstream.get((row.step, row.rank)))
            feeds_others = row.kind in ("output", "input_grad") or key.role == "initial"
            if feeds_others and diagnoses[row] != _OVERWRITTEN:
                upstream.setdefault((row.step, row.rank), row)

    # Adding to a gradient that aliases a graph's buffer damages whatever lives there by then.
    aliased = (
        row
        for row, diagnosis in diagnoses.items()
        if row.kind == "param_grad" and diagnosis.symptom == "overwritten"
    )
    culprit = next(aliased, first) if diagnoses[first].symptom == "wrong values" else first
    failure = WrongNumbers(
        tensor_kind=culprit.kind,
        symptom=diagnoses[culprit].symptom,
        step=culprit.step,
        rank=culprit.rank,
        tensor=culprit.tensor,
    )
    return failure, [
        row._replace(diagnosis=diagnoses[row].text) if row in diagnoses else row for _, row in rows
    ]


@dataclass
class Explainer:
    """Explains one wrong tensor at a time, by testing known kinds of error against its values."""

    reference: Recording
    graphed: Recording
    asked: Recording
    """The second run of the reference, which recorded each microbatch's share of the gradients."""
    overwritten: Callable[[int], Recording]
    """Reruns the graphs up to a given step, and records which gradients get overwritten."""
    given_eps: float | None
    """The relative size of one rounding, or None to use that of each tensor's dtype."""
    _alike: dict[int, defaultdict[object, list[Key]]] = field(default_factory=dict)
    """For each step, its tensors grouped by kind, rank, role and length."""

    def explain(self, key: Key, row: TensorRow, upstream: TensorRow | None) -> Diagnosis:
        """Diagnose one tensor. `upstream` is a wrong tensor of the same step that fed it."""
        expected = self.reference.whole(row.step).get(key)
        graphed = self.graphed.whole(row.step)
        actual = graphed.get(key)
        if row.status == "missing":
            return Diagnosis("lost", "never produced")
        is_paired = key.role in PAIRED_ROLES
        if (expected is None and actual is None) or (
            is_paired and (expected is None or actual is None)
        ):
            return Diagnosis("wrong values", "its digest differs; too large to measure")
        if compare(row.step, key, expected, actual, 0) is None:
            later = graphed.get(key._replace(role="later"), actual)
            return _OVERWRITTEN if compare(row.step, key, expected, later, 0) else _ERRATIC
        if expected is None or actual is None:
            return Diagnosis("surplus", "produced only by the graph")
        if not same_form(expected, actual):
            return Diagnosis("wrong type", f"{actual.dtype} {list(actual.shape)} in the graph")
        if key.role == "initial":
            return Diagnosis(
                "advanced", "a buffer that warm-up advanced; restore it in `after_capture`"
            )
        if key.role == "hook_calls":
            ours, theirs = next((a, b) for a, b in zip(expected, actual, strict=True) if a != b)
            return Diagnosis("hooks", f"an accumulation hook fired {theirs} times, not {ours}")
        if key.role == "logged":
            index = int((actual - expected).abs().nan_to_num(math.inf).argmax())
            ours, theirs = told_apart(float(expected[index]), float(actual[index]))
            return Diagnosis("wrong values", f"{theirs} with graphs against {ours} without")

        own_eps = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
        self._eps = self.given_eps or own_eps
        if (key.kind == "weight" or is_paired) and row.status != "nan":
            return self._update(key, row, wide(actual), wide(expected))
        found = (
            self._fit(key, row.step, wide(actual), wide(expected)) if row.status != "nan" else None
        )
        # A gradient that aliases a graph's buffer can look like anything that came after it.
        if row.kind == "param_grad" and (found is None or found.symptom != "lost"):
            remarks = self.overwritten(row.step).remarks[row.rank]
            if (row.step, row.tensor) in remarks.overwritten:
                return Diagnosis("overwritten", OVERWRITTEN + (f": {found.text}" if found else ""))
        if found:
            return found
        if upstream:
            return Diagnosis(
                "knock-on",
                f"knock-on: {tensor_name(upstream.tensor, upstream.kind)} was already wrong",
            )
        return self._unexplained(row)

    def _unexplained(self, row: TensorRow) -> Diagnosis:
        is_tiny = row.rel_error is not None and row.rel_error <= max(self._eps, _LONG_SUM_ERROR)
        text = "a rounding-sized difference" if is_tiny else UNEXPLAINED
        return Diagnosis("wrong values", row.diagnosis or text)

    def _update(self, key: Key, row: TensorRow, actual: Tensor, expected: Tensor) -> Diagnosis:
        """Explain a weight whose gradient was right."""
        for _, before in self._previous(key, row.step, len(actual)):
            if not (update := actual - before).any():
                return Diagnosis("lost", "not updated")
            eps = self._eps * float(actual.norm() / update.norm())  # the weight is what is rounded
            if (factor := _constant_factor(update, expected - before, eps)) is not None:
                return Diagnosis("scaled", f"its update is scaled by {factor:.{_digits(factor)}g}")
        return self._unexplained(row)

    def _fit(self, key: Key, step: int, actual: Tensor, expected: Tensor) -> Diagnosis | None:
        shares = self._shares(key, step)
        own = shares or [expected]
        counts = _whole_mix(actual, expected, own, self._eps)
        if counts and shares[1:] and (len(set(counts)) > 1 or counts[0] == 0):
            return _miscount(counts)
        if not actual.any():
            return Diagnosis("lost", "all zeros")
        if (factor := _constant_factor(actual, expected, self._eps)) is not None:
            return Diagnosis(
                "scaled", f"scaled by a constant factor of {factor:.{_digits(factor)}g}"
            )
        for find in (self._previous, self._peers):
            if not (others := find(key, step, len(actual))):
                continue
            counts = _whole_mix(actual, expected, [*own, *(t for _, t in others)], self._eps)
            if counts and any(counts[len(own) :]):
                used = [name for (name, _), n in zip(others, counts[len(own) :], strict=True) if n]
                return _mixed_in(key, step, used, any(counts[: len(own)]))
        return None

    def _shares(self, key: Key, step: int) -> list[Tensor]:
        shares = self.asked.whole(step).get(key._replace(role="shares"))
        return [] if shares is None else list(map(_flat, shares))

    def _previous(self, key: Key, step: int, length: int) -> list[tuple[str, Tensor]]:
        value = self.reference.whole(step - 1).get(key)
        return [] if value is None or len(wide(value)) != length else [(key.name, wide(value))]

    def _peers(self, key: Key, step: int, length: int) -> list[tuple[str, Tensor]]:
        """Return this step's other tensors of the same kind and size; gradients by microbatch."""
        tensors = self.reference.whole(step)
        if step not in self._alike:
            alike = self._alike[step] = defaultdict(list)
            for other, value in tensors.items():
                if value is not None and other.kind != "state":
                    alike[other[1:], value.numel() * (2 if value.is_complex() else 1)].append(other)
        group = self._alike[step][key[1:], length]
        if len(group) > _MOST_PARTS + 1 or len(group) + 3 > length:  # No mix could be told apart.
            return []
        peers = [
            (other.name, part)
            for other in group
            if other != key and (value := tensors[other]) is not None
            for part in self._shares(other, step) or [_flat(value)]
        ]
        return peers if len(peers) <= _MOST_PARTS else []


def _flat(tensor: Tensor) -> Tensor:
    """Return a tensor's values in a row. Only a few of them are needed to rule out most mixes."""
    return tensor.flatten() if tensor.dtype in DTYPES.values() else wide(tensor)


def _digits(factor: float) -> int:
    """Return enough significant digits to tell the factor from 1 or -1."""
    return max(4, 2 - math.floor(math.log10(abs(abs(factor) - 1) or 1)))


def _mixed_in(key: Key, step: int, used: Sequence[str], with_own: bool) -> Diagnosis:
    if used == [key.name]:
        how = "added to" if with_own else "in place of"
        return Diagnosis("stale", f"stale: the value of step {step - 1} {how} this step's")
    names = " and ".join(dict.fromkeys(used))
    noun = "another layer's gradient" if key.kind == "param_grad" else "another tensor's value"
    return Diagnosis("foreign", f"{'mixed with ' if with_own else ''}{noun}, that of {names}")


def _miscount(counts: Sequence[int]) -> Diagnosis:
    clauses = []
    for count in sorted(set(counts) - {1}):
        numbers = [str(number) for number, found in enumerate(counts, 1) if found == count]
        which = f"microbatch{'es' if len(numbers) > 1 else ''} {', '.join(numbers)}"
        times = "twice" if count == 2 else f"{count} times"
        clauses.append(f"lost {which}" if count == 0 else f"counted {which} {times}")
    return Diagnosis("lost" if set(counts) <= {0, 1} else "miscounted", " and ".join(clauses))


def _whole_mix(
    actual: Tensor, expected: Tensor, parts: Sequence[Tensor], eps: float
) -> list[int] | None:
    """Return integer weights with which the parts sum to `actual`, up to rounding, or None."""
    if len(actual) < len(parts) + 3:
        return None  # so few numbers would fit anything
    picked = _coordinates(len(actual))
    basis = torch.stack([part[picked].double() for part in parts], dim=1)
    solution = torch.linalg.lstsq(basis, actual[picked, None], driver="gelsd").solution[:, 0]
    if not solution.isfinite().all() or (solution - solution.round()).abs().max() > 0.25:
        return None
    counts = [int(count) for count in solution.round()]
    if max(map(abs, counts)) > _MOST_REPEATS:
        return None
    terms = [count * part.double() for count, part in zip(counts, parts, strict=True) if count]
    size = sum(float(term.norm()) for term in terms) + float(expected.norm())
    return counts if _explains(sum(terms, 0 * actual), actual, expected, eps * size) else None


def _constant_factor(actual: Tensor, expected: Tensor, eps: float) -> float | None:
    """Return the factor that turns `expected` into `actual`, up to rounding, or None."""
    if len(actual) < 4 or not expected.any():
        return None
    factor = float(actual @ expected / (expected @ expected))
    fits = _explains(factor * expected, actual, expected, eps * float(actual.norm()))
    return factor if fits else None


def _explains(model: Tensor, actual: Tensor, expected: Tensor, rounding: float) -> bool:
    left_over = float((actual - model).norm())
    return left_over <= 4 * rounding and left_over < float((actual - expected).norm()) / 4


def _coordinates(length: int) -> Tensor:
    if length <= _SAMPLED:
        return torch.arange(length)
    return torch.randint(length, (_SAMPLED,), generator=torch.Generator().manual_seed(0))
