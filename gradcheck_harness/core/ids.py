"""Case ids such as `c2-m4-l3-graph_source:1.13.0`: the counts, then each axis off its default.

An id uses only characters that `pytest -k` accepts and that a shell leaves alone.
"""

import os
import re
from pathlib import Path
from typing import Any

from .case import AXES, COUNTS, Case
from .errors import UsageError, suggest
from .redaction import redact, remember_command
from .rules import make_case
from .values import LAYERS

_WITHOUT_COUNTS = ("script", "megatron")  # the workload then stands in their place
_COMMANDS = ("command", "eager_command", "megatron_job", "megatron_flags")
_NEXT_PART = r"-(?=\w+:)"
_NEEDS_ESCAPE = re.compile(rf"[^A-Za-z0-9_.:/-]|{_NEXT_PART}|:(?=:)")


def case_id(case: Case) -> str:
    counts = f"c{case.chunks}-m{case.microbatches}-l{LAYERS.write(case.layers)}"
    parts = [counts if case.has_counts else case.workload]
    for name, axis in AXES.items():
        value = getattr(case, name)
        implied = (
            name in COUNTS or (name == "workload" and not case.has_counts) or value == "literal"
        )
        if implied or value == axis.default_for(case.workload):
            continue
        text = axis.kind.write(value)
        if name in _COMMANDS:  # Once a secret is escaped, it can no longer be recognised.
            remember_command(text)
            text = redact(text)
        parts.append(f"{name}:{_NEEDS_ESCAPE.sub(_escape, text)}")
    if case.graph_source == "torch" and case.schedule == "interleaved":
        parts.append("schedule:interleaved")  # with torch, a schedule left out means `shared`
    return "-".join(parts)


def parse_id(text: str) -> Case:
    return make_case(id_values(text))


def id_values(text: str) -> dict[str, Any]:
    """Return the values that the id spells out."""
    head, *parts = re.split(_NEXT_PART, text.strip())
    counts = re.fullmatch(r"c(\d+)-m(\d+)-l([\d+]+)", head)
    if not counts and head not in _WITHOUT_COUNTS:
        raise UsageError(
            f"{text!r} is not a case id. An id starts like c2-m4-l3; `gradcheck list` prints them."
        )
    texts = dict(zip(COUNTS, counts.groups(), strict=True)) if counts else {"workload": head}
    for name, _, value in (part.partition(":") for part in parts):
        if name not in AXES:
            raise UsageError(f"case {text}: unknown axis {name!r}. {suggest(name, AXES)}")
        texts[name] = re.sub(r"(\+[0-9A-F]{2})+", _unescape, value)
    try:
        values = {name: AXES[name].kind.read(value, Path.cwd()) for name, value in texts.items()}
        if values.get("pp_rank") == "all":
            raise UsageError("a case has one pp_rank. Give its number.")
        make_case(values)
        return values
    except UsageError as error:
        raise UsageError(f"case {text}: {error}") from None


def _escape(match: re.Match[str]) -> str:
    return "".join(f"+{byte:02X}" for byte in os.fsencode(match[0]))


def _unescape(match: re.Match[str]) -> str:
    return os.fsdecode(bytes.fromhex(match[0].replace("+", "")))
