"""Case ids such as `c2-m4-l3-graph_source:1.13.0`: the counts, then each axis off its default.

An id uses only characters that `pytest -k` accepts and that a shell leaves alone.
"""

import os
import re
from pathlib import Path
from typing import Any

from .case import COUNTS, Case
from .catalog import WORKLOADS, all_axes
from .errors import UsageError, error_prefix, suggest
from .redaction import redact, remember_command
from .values import LAYERS
from .workload import make_case

_NEXT_PART = r"-(?=\w+:)"
_NEEDS_ESCAPE = re.compile(rf"[^A-Za-z0-9_.:/-]|{_NEXT_PART}|:(?=:)")


def case_id(case: Case) -> str:
    """Return a case's id. A case without counts starts with the name of its workload instead."""
    values, head = case.id_values(), case.workload
    in_head: tuple[str, ...] = ("workload",)
    if case.is_affected_by(COUNTS[0]):
        chunks, microbatches, layers = map(case.value, in_head := COUNTS)
        head = f"c{chunks}-m{microbatches}-l{LAYERS.write(layers)}"
    parts = [head]
    for name in (name for name in values if name not in in_head):
        kind = case.axes()[name].kind
        text = kind.write(values[name])
        if kind.holds_secrets:  # Once a secret is escaped, it can no longer be recognised.
            remember_command(text)
            text = redact(text)
        parts.append(f"{name}:{_NEEDS_ESCAPE.sub(_escape, text)}")
    return "-".join(parts)


def parse_id(text: str) -> Case:
    """Return the case with this id."""
    return make_case(id_values(text))


def id_values(text: str) -> dict[str, Any]:
    """Return the values that the id spells out."""
    head, *parts = re.split(_NEXT_PART, text.strip())
    counts = re.fullmatch(r"c(\d+)-m(\d+)-l([\d+]+)", head)
    if not counts and head not in WORKLOADS:
        raise UsageError(
            f"{text!r} is not a case id. An id starts like c2-m4-l3; `gradcheck list` prints them."
        )
    texts = dict(zip(COUNTS, counts.groups(), strict=True)) if counts else {"workload": head}
    for name, _, value in (part.partition(":") for part in parts):
        if name not in all_axes():
            raise UsageError(f"case {text}: unknown axis {name!r}. {suggest(name, all_axes())}")
        texts[name] = re.sub(r"(\+[0-9A-F]{2})+", _unescape, value)
    with error_prefix(f"case {text}: "):
        values = {
            name: all_axes()[name].kind.read(value, Path.cwd()) for name, value in texts.items()
        }
        make_case(values)
    return values


def _escape(match: re.Match[str]) -> str:
    return "".join(f"+{byte:02X}" for byte in os.fsencode(match[0]))


def _unescape(match: re.Match[str]) -> str:
    return os.fsdecode(bytes.fromhex(match[0].replace("+", "")))
