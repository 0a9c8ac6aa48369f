"""What a check left out. Any gap makes a pass `PARTLY VERIFIED`, and makes `--strict` exit 3."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

GapKind = Literal[
    "skipped cases",
    "no verdict",
    "flaky case",
    "changed files",
    "changed lines",
    "fp8",
    "moved numbers",
    "flag",
    "argument",
    "emulation",
    "python state",
    "idle graph",
    "unrelated graph",
    "few replays",
    "frozen schedule",
    "step limit",
    "unrecorded process",
    "unpaired values",
    "unrepeatable values",
    "unreadable values",
    "nan values",
    "replaced tensors",
    "unclear capture",
]
"""docs/reports.md says when each kind applies."""


@dataclass(frozen=True)
class Gap:
    """Something that the user would expect to be checked, and that was not."""

    kind: GapKind
    text: str


def gaps_from_json(entries: Iterable[Mapping[str, Any]]) -> list[Gap]:
    """Return the gaps that a journal or a run.json holds."""
    return [Gap(entry["kind"], entry["text"]) for entry in entries]


def distinct(*groups: Iterable[Gap]) -> list[Gap]:
    """Return the gaps of all the groups in their order, each gap once."""
    return list(dict.fromkeys(gap for group in groups for gap in group))
