"""A failure in the parts of a compiler's diagnostic. Every report renders this one structure."""

from dataclasses import dataclass
from typing import Any

from .origin import SourceLine


@dataclass(frozen=True)
class Explanation:
    """What is wrong, where, why, and how to fix it. Each part but the first may be empty."""

    what: str
    where: str = ""
    lines: tuple[SourceLine, ...] = ()
    """The source lines, beginning with the one to look at first."""
    why: tuple[str, ...] = ()
    fix: str = ""

    @property
    def paragraph(self) -> str:
        """The explanation as running text, with which a result's reason begins."""
        look = [
            f"Look at {line.place}" + (f" (`{line.text}`)." if line.text else ".")
            for line in self.lines[:1]
        ]
        fix = self.fix and f"Fix: {self.fix}"
        return " ".join(filter(None, [self.what, self.where, *look, *self.why, fix]))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Explanation":
        """Read an explanation from a journal."""
        lines = tuple(SourceLine(**line) for line in data["lines"])
        return cls(data["what"], data["where"], lines, tuple(data["why"]), data["fix"])
