"""Recognises the command that starts Megatron."""

import re
from pathlib import Path

from ..files import SCRIPT_SUFFIXES
from ..job import spelling
from ..options import options
from ..unknown import bare, unknowns

_OF_LAUNCHERS = ("--host", "--local-rank", "--profile", "--seed")
"""Megatron flags that launchers also have, and that therefore do not identify its command."""


def start_of_flags(words: list[str]) -> int | None:
    """Return the index of Megatron's first argument, or None if the command is not Megatron's."""
    names = [re.split(r"[\s=]", bare(word).strip())[0] for word in words]
    flags = [spelling(name) if name.startswith("--") else "" for name in names]
    known = [n for n, flag in enumerate(flags) if flag in options() and flag not in _OF_LAUNCHERS]
    programs = [
        n
        for n, name in enumerate(names[: known[0] if known else None])
        if name.endswith(".py") or (names[n - 1] == "-m" and not name.startswith("torch."))
    ]
    if programs:
        is_megatron = known or re.match(r"pretrain_\w+\.py", Path(names[programs[-1]]).name)
        return programs[-1] + 1 if is_megatron else None
    # The program's name may be in an unknown or unset variable. Three Megatron flags then suffice.
    if len(known) < 3 or any(name.endswith(SCRIPT_SUFFIXES) for name in names[: known[0]]):
        return None
    launchers = (re.search(r"(torchrun|python[\d.]*|deepspeed)$", n) for n in names[: known[0]])
    return known[0] if unknowns(words[known[0] - 1]) or any(launchers) else None
