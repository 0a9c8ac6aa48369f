"""Explaining a wrong tensor as a multiple, or an integer combination, of known tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED = 1024  # coordinates used to guess the mix; all are used to confirm it
_MOST_REPEATS = 1000


def whole_mix(
    actual: Tensor, expected: Tensor, parts: Sequence[Tensor], eps: float
) -> list[int] | None:
    """Return integer weights with which the parts sum to `actual`, up to rounding, or None."""
    if len(actual) < len(parts) + 3:
        return None  # so few numbers would fit anything
    picked = _coordinates(len(actual))
    basis = torch.stack([part[picked] for part in parts], dim=1).double()
    solution = torch.linalg.lstsq(basis, actual[picked, None], driver="gelsd").solution[:, 0]
    if not solution.isfinite().all() or (solution - solution.round()).abs().max() > 0.25:
        return None
    counts = [int(count) for count in solution.round()]
    if max(map(abs, counts)) > _MOST_REPEATS:
        return None
    terms = [count * part.double() for count, part in zip(counts, parts, strict=True) if count]
    size = sum(float(term.norm()) for term in terms) + float(expected.norm())
    return counts if _explains(sum(terms, 0 * actual), actual, expected, eps * size) else None


def constant_factor(actual: Tensor, expected: Tensor, eps: float) -> float | None:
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
