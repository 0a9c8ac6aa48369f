"""Finding a short condition on the axes that holds for exactly the failing cases of a grid.

An atom is one comparison, such as `layers ≥ 2`. A term joins atoms with "and", and the condition
joins terms with "or". A set of cases is an integer with one bit for each case.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any

from ..core.catalog import all_axes

_MOST_TERMS = 3  # A longer condition is harder to read than the table of verdicts.
_MOST_ATOMS = 4
_NEVER_A_CAUSE = ("seed", "order")
_Atom = tuple[str, int]  # The comparison's text, and the set of cases that satisfy it.


def failure_condition(
    names: Sequence[str], rows: Sequence[Sequence[Any]], failed: Sequence[bool]
) -> str | None:
    """Return a short condition that holds for each failed row and for no other, or None."""
    failures = _bits(failed)
    others = ((1 << len(rows)) - 1) & ~failures
    if not failures or not others:
        return None
    columns = sorted(enumerate(names), key=lambda column: column[1] != "layers")
    atoms = [
        atom
        for index, name in columns
        if name not in _NEVER_A_CAUSE
        for atom in _atoms(name, [row[index] for row in rows])
    ]
    terms: list[list[_Atom]] = []
    left = failures
    while left:
        # Try one term for all remaining failures. Otherwise take the widest term that covers the
        # first of them.
        term = _term(atoms, left, others, left) or _term(atoms, left & -left, others, left)
        if term is None or len(terms) == _MOST_TERMS:
            return None
        terms.append(term)
        left &= ~_all(term)
    texts = [" and ".join(text for text, _ in term) for term in terms]
    if len(texts) > 1:
        texts = [f"({text})" if " and " in text else text for text in texts]
    return "fails exactly when " + " or ".join(texts)


def _term(atoms: Sequence[_Atom], inside: int, outside: int, wanted: int) -> list[_Atom] | None:
    """Return few atoms that hold for all of `inside` and together for none of `outside`."""
    term = [atom for atom in atoms if atom[1] & inside == inside]
    if not term or _all(term) & outside:
        return None
    # Drop redundant atoms, starting with those that cover the fewest wanted cases. In a tie, the
    # atom of the later axis is dropped first.
    for atom in sorted(term, key=lambda atom: -(atom[1] & wanted).bit_count())[::-1]:
        rest = [other for other in term if other is not atom]
        if rest and not _all(rest) & outside:
            term = rest
    return term if len(term) <= _MOST_ATOMS else None


def _atoms(name: str, column: Sequence[Any]) -> Iterator[_Atom]:
    values = [value for value in dict.fromkeys(column) if value is not None]
    if name in all_axes() and (split := all_axes()[name].kind.parts):
        parts = {value: split(value or "") for value in dict.fromkeys(column)}
        for part in dict.fromkeys(part for found in parts.values() for part in found):
            has = _bits([part in parts[value] for value in column])
            yield from ((f"it has {part}", has), (f"it lacks {part}", ~has))
        return
    if not 1 < len(values) <= 64:
        return
    if name == "layers":  # With uneven chunks, the deepest chunk is what counts.
        label = name if all(isinstance(v, int) for v in values) else "layers of some chunk"
        depth = {value: max(map(int, str(value).split("+"))) for value in values}
        for low in sorted(set(depth.values()))[1:]:
            yield f"{label} ≥ {low}", _bits([depth[value] >= low for value in column])
    if all(isinstance(v, int | float) and not isinstance(v, bool) for v in values):
        ordered = sorted(values)
        for low in ordered[1:] if name != "layers" else ():
            yield f"{name} ≥ {low}", _bits([value is not None and value >= low for value in column])
        for high in ordered[:-1]:
            sign = "=" if high == ordered[0] else "≤"
            yield (
                f"{name} {sign} {high}",
                _bits([value is not None and value <= high for value in column]),
            )
        return
    for chosen in values:
        text = str(chosen).lower() if isinstance(chosen, bool) else chosen
        equal = _bits([value == chosen for value in column])
        yield f"{name} = {text}", equal
        if len(values) > 2:
            yield f"{name} ≠ {text}", ~equal


def _bits(flags: Sequence[bool]) -> int:
    return int("".join("01"[flag] for flag in reversed(flags)) or "0", 2)


def _all(term: Sequence[_Atom]) -> int:
    return reduce(and_, (mask for _, mask in term), -1)
