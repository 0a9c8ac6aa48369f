"""Finds the Megatron job that a bash script launches."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .....core.errors import UsageError
from .....core.wording import some_of
from ..dropped import changes_behaviour, is_dropped
from ..files import SCRIPT_SUFFIXES
from ..job import Job, parse_flags, spelling
from ..names import LAYERS
from ..options import options
from ..unknown import Doubt, bare, unknowns, without_unset
from .context import ProgramCall, ScriptNotes
from .parser import parse
from .programs import start_shell, submit
from .ranks import count_ranks, directives
from .shell import Shell
from .state import ShellVariable, scalar
from .syntax import SourceText

_OF_LAUNCHERS = ("--host", "--local-rank", "--profile", "--seed")
"""Megatron flags that launchers also have, and that therefore do not identify its command."""


def read_bash(
    text: str,
    path: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str] = (),
    has_lines: bool = True,
) -> Job:
    """Return the job that a script launches. A script that launches different jobs is refused.

    `has_lines` is false if the text is not a file's, so that errors give no line numbers.
    """
    shell = interpret(text, path, environment, arguments, has_lines)
    notes = shell.notes
    launches = [(call, start) for call in notes.calls if (start := _start_of_flags(call.words))]
    # A script may also preprocess data or convert a checkpoint, with some of the same flags.
    training = [(c, n) for c, n in launches if "train" in Path(c.words[n - 1]).name] or launches
    if notes.dead_ends and any(call.condition for call, _ in training):
        raise UsageError(notes.dead_ends[-1])  # The path that was not followed may be the real one.
    job = _only_job(training, shell.supplied) if training else _job_in_array(shell)
    for what, unknown in notes.unread.items():
        job.unchecked[what] = (
            f"`{unknown.source}` at {unknown.place} {unknown.cause}, so any variable that it would "
            "export for the job is missing"
        )
    job.remarks += _remarks(notes)
    return job


def interpret(
    text: str,
    path: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str] = (),
    has_lines: bool = True,
) -> Shell:
    """Return the shell after it has followed a script to its end."""
    shell = Shell(path, environment)
    for name, value in shell.supplied.items():
        shell.put(name, ShellVariable((value,), exported=True, inherited=True))
    shell.put("PWD", scalar(str(Path.cwd())))
    start_shell(shell, str(path), list(arguments))
    if re.search(r"(?m)^#PBS\b", text) and "PBS_O_WORKDIR" not in shell.supplied:
        shell.put("PBS_O_WORKDIR", scalar(str(Path.cwd())))
    if directives(text):
        submit(shell, text, [])
    try:
        script = parse(SourceText(text, path.name, str(path) if has_lines else ""))
        shell.until("exit", partial(shell.run, script))
    except RecursionError:
        raise UsageError(
            f"{shell.at.place}: the script nests too deeply, or calls itself. Give a run's log, or "
            "the job's flags after `--`."
        ) from None
    return shell


def _start_of_flags(words: list[str]) -> int | None:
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


def _only_job(launches: list[tuple[ProgramCall, int]], supplied: Mapping[str, str]) -> Job:
    """Return the job of these launches, which may differ only in what fitting drops."""

    def kept(job: Job) -> object:
        flags = {flag: words for flag, words in job.flags.items() if not is_dropped(flag)}
        return flags, {k: v for k, v in job.environment.items() if changes_behaviour(k)}

    (first, start), *others = launches
    job = _job(first, start, supplied)
    for call, start in others:
        if kept(other := _job(call, start, supplied)) != kept(job):
            if condition := call.condition or first.condition:
                raise UsageError(condition.explain("the job", "keep one launch in a copy"))
            raise UsageError(
                f"{call.place}: this starts Megatron with different settings than "
                f"{'its first run' if call.place == first.place else first.place} did. "
                "Check one job at a time: copy the file, and keep one launch."
            )
        if other.world_size != job.world_size:
            remark = f"{first.place} and {call.place} start different numbers of ranks."
            job = replace(job, world_size=0, remarks=[remark])
    return job


def _job(call: ProgramCall, start: int, supplied: Mapping[str, str]) -> Job:
    before = call.words[start - 1]
    for unknown in unknowns(before) if not bare(before) else ():
        if unknown.kind is Doubt.WORDS:  # It may hold flags as well as the program's name.
            raise UsageError(unknown.explain("the list of flags", "write the flags into the file"))
    environment = {name: without_unset(value) for name, value in call.environment.items()}
    ranks = count_ranks([*call.launchers, call.words[:start]], {**supplied, **environment})
    job = Job(parse_flags(call.words[start:]), environment, script=Path(bare(before)).name)
    if ranks is not None:
        job.world_size = int(ranks) if re.fullmatch("[0-9]{1,9}", ranks) else 0
    if job.world_size == 0:
        job.remarks.append("The number of ranks is unknown, so data parallelism is assumed.")
        for unknown in unknowns(ranks or "")[:1]:
            job.remarks.append(unknown.explain("that number", "write it into the file"))
    return job


def _job_in_array(shell: Shell) -> Job:
    """Return the job of a file that launches nothing, and defines one array of flags."""
    notes, variables = shell.notes, shell.state.variables
    for message in (*notes.dead_ends[-1:], *notes.exits[-1:]):
        raise UsageError(message)
    for unknown in notes.unread.values():
        raise UsageError(unknown.explain("the job", "give a run's log"))
    arrays = {
        name: variable.elements
        for name, variable in variables.items()
        if name.isidentifier()
        and not variable.inherited
        and any(bare(word) in options() for word in " ".join(variable.elements).split())
    }
    # Flags that were copied into a longer array are not a second list.
    whole = [n for n, words in arrays.items() if all({*o} <= {*words} for o in arrays.values())]
    is_used = any(LAYERS in call.words for call in notes.calls)
    if whole and variables[whole[0]].is_array and not is_used:
        words = arrays[whole[0]]
        if LAYERS in map(bare, words):
            call = ProgramCall("", ["", *words], shell.environment(), [], None)
            job = _job(call, 1, {})
            job.remarks.append(f"The file starts no job, so its array {whole[0]} is read as one.")
            return job
    hint = f" It keeps flags in {some_of(sorted(arrays))}, but starts no job with them." * bool(
        arrays
    )
    raise UsageError(
        f"{shell.path} has no command with Megatron's flags, such as `torchrun pretrain_gpt.py "
        f"--num-layers 32`.{hint} Give the file that has that command, a run's log, or the flags "
        "after `--`."
    )


def _remarks(notes: ScriptNotes) -> list[str]:
    remarks = [
        f"A script that this one calls was not followed. {end}" for end in notes.dead_ends[:1]
    ]
    if notes.unset:
        names = ", ".join(f"{unset.source} ({unset.place})" for unset in notes.unset.values())
        remarks.append(f"These are not set here, so they are empty, as in bash: {names}.")
    return remarks
