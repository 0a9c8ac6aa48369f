"""Finds the Megatron job that a bash script launches."""

import re
from collections.abc import Mapping
from pathlib import Path

from .....core.errors import UsageError
from .....core.redaction import marks_a_secret
from ..job import ASSIGNMENT, Job, parse_flags, spelling
from ..options import options
from ..unknown import bare
from .commands import Shell

_OF_LAUNCHERS = ("--host", "--local-rank", "--profile", "--seed")
"""Megatron flags that launchers also have, and that therefore do not identify its command."""


def read_bash(text: str, path: Path, environment: Mapping[str, str]) -> Job:
    """Return the job that a script launches. A script that launches different jobs is refused."""
    shell = Shell(path, {k: v for k, v in environment.items() if not marks_a_secret(k)})
    try:
        shell.follow(text)
    except RecursionError:
        raise UsageError(
            f"{path} nests too deeply, or calls itself. Give the job's flags after `--`."
        ) from None
    launches = [(c, start) for c in shell.commands if (start := _start_of_flags(c.words))]
    # A script may also preprocess data or convert a checkpoint, with some of the same flags.
    training = [(c, n) for c, n in launches if re.search("train", c.words[n - 1])] or launches
    if not training:
        raise UsageError(
            f"{path} has no command with Megatron's flags, such as `torchrun pretrain_gpt.py "
            "--num-layers 32`. Give the file that has it, a run's log, or the flags after `--`."
        )
    command, start = training[0]
    for other, other_start in training:
        if other.words[other_start:] != command.words[start:]:
            raise UsageError(
                f"{other.place}: this starts Megatron with different flags than "
                f"{'its first run' if other.place == command.place else command.place} did. "
                "Check one job at a time: copy the file, and keep one launch."
            )
    before = [*command.outer, *command.words[:start]]
    assigned = dict(word.split("=", 1) for word in before if ASSIGNMENT.match(word))
    return Job(
        parse_flags(command.words[start:]),
        command.environment | assigned,
        world_size=_world_size(before, text),
        script=Path(bare(command.words[start - 1])).name,
        unchecked={
            f"source {name}": (
                f"{place} reads this file, but it is missing, so its settings are unknown"
            )
            for name, place in shell.unread.items()
        },
        remarks=[
            f"{place} tests ${name}, which is not set here, so it was taken to be empty."
            for name, place in shell.taken_as_unset.items()
        ],
    )


def _start_of_flags(words: list[str]) -> int | None:
    """Return the index of Megatron's first argument, or None if the command is not Megatron's."""
    names = [spelling(re.split(r"[\s=]", bare(w).strip())[0]) if "--" in w else "" for w in words]
    known = [n for n, name in enumerate(names) if name in options() and name not in _OF_LAUNCHERS]
    if not known:
        return None
    programs = [
        n
        for n, word in enumerate(words[: known[0]])
        if word.endswith(".py") or words[n - 1] == "-m"
    ]
    if programs:
        return programs[-1] + 1
    # The program's name may be in an unknown variable, so three Megatron flags are enough.
    return known[0] if len(known) > 2 else None


def _world_size(launcher: list[str], text: str) -> int | None:
    """Return the `Job.world_size` that the launcher's flags and the `#SBATCH` lines give."""
    directives = " ".join(re.findall(r"(?m)^#SBATCH\s+([^#\n]*)", text))
    line = " ".join([directives, *launcher]).replace("_", "-")

    def count(names: str) -> int | None:
        found = re.findall(rf"(?:^|\s)(?:{names})[=\s]+(\S+)", line)
        return None if not found else int(found[-1]) if found[-1].isdecimal() else 0

    nodes = count("--nnodes|--num-nodes|--nodes|-N")
    each = count("--nproc-per-node|--num-gpus")
    if each is None and (total := count("--ntasks|-n|-np")) is not None:
        return total
    each = count("--ntasks-per-node") if each is None else each
    if each is None:
        return 0 if re.search(r"\b(srun|mpirun|deepspeed)\b", line) else None
    return each * (1 if nodes is None else nodes)
