"""Finds the Megatron job that a bash script launches."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from .....core.errors import UsageError
from .....core.wording import some_of
from ..dropped import changes_behaviour, is_dropped
from ..job import GIVE_WORLD_SIZE, Job, parse_flags
from ..names import LAYERS
from ..options import options
from ..unknown import Doubt, bare, file_name, unknowns, without_unset
from .notes import ProgramCall, ScriptInput, ScriptNotes
from .parser import parse
from .programs import start_shell, submit
from .ranks import count_ranks, directives
from .shell import Shell
from .state import ShellVariable, scalar
from .syntax import SourceText


def read_bash(text: str, path: Path, given: ScriptInput, has_lines: bool = True) -> Job:
    """Return the job that a script launches. A script that launches different jobs is refused.

    `has_lines` is false if the text is not a file's, so that errors give no line numbers.
    """
    shell = interpret(text, path, given, has_lines)
    notes = shell.notes
    launches = [call for call in notes.calls if call.start]
    # A script may also preprocess data or convert a checkpoint, with some of the same flags.
    training = [c for c in launches if "train" in Path(c.words[c.start - 1]).name] or launches
    if notes.dead_ends and any(call.condition for call in training):
        raise UsageError(notes.dead_ends[-1])  # The path that was not followed may be the real one.
    job = _only_job(training, shell.supplied) if training else _job_in_array(shell)
    for what, unknown in notes.unread.items():
        job.unchecked[what] = (
            f"`{unknown.source}` at {unknown.place} {unknown.cause}, so whatever it adds to the "
            "job is missing"
        )
    job.remarks += _remarks(notes)
    return job


def interpret(text: str, path: Path, given: ScriptInput, has_lines: bool = True) -> Shell:
    """Return the shell after it has followed a script to its end."""
    shell = Shell(path, given)
    for name, value in shell.supplied.items():
        shell.put(name, ShellVariable((value,), exported=True, inherited=True))
    shell.put("PWD", scalar(str(Path.cwd())))
    start_shell(shell, str(path), list(given.arguments))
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


def _only_job(launches: list[ProgramCall], supplied: Mapping[str, str]) -> Job:
    """Return the job of these launches, which may differ only in what fitting drops."""

    def kept(job: Job) -> object:
        flags = {flag: words for flag, words in job.flags.items() if not is_dropped(flag)}
        return flags, {k: v for k, v in job.environment.items() if changes_behaviour(k)}

    first, *others = launches
    job = _job(first, supplied)
    for call in others:
        if kept(other := _job(call, supplied)) != kept(job):
            if condition := call.condition or first.condition:
                raise UsageError(condition.explain("the job", "keep one launch in a copy"))
            raise UsageError(
                f"{call.place}: this starts Megatron with different settings than "
                f"{'its first run' if call.place == first.place else first.place} did. "
                "Check one job at a time: copy the file, and keep one launch."
            )
        if other.world_size != job.world_size:
            job.unknown_ranks = (
                job.unknown_ranks
                or other.unknown_ranks
                or (
                    f"{first.place} and {call.place} start different numbers of ranks, so "
                    f"{GIVE_WORLD_SIZE}."
                )
            )
    return job


def _job(call: ProgramCall, supplied: Mapping[str, str]) -> Job:
    start, before = call.start, call.words[call.start - 1]
    for unknown in unknowns(before) if not bare(before) else ():
        if unknown.kind is Doubt.WORDS:  # It may hold flags as well as the program's name.
            raise UsageError(unknown.explain("the list of flags", "write the flags into the file"))
    environment = {name: without_unset(value) for name, value in call.environment.items()}
    ranks = count_ranks([*call.launchers, call.words[:start]], {**supplied, **environment})
    job = Job(parse_flags(call.words[start:]), environment, script=file_name(before))
    if ranks and re.fullmatch("[1-9][0-9]{0,8}", ranks):
        job.world_size = int(ranks)
    elif found := unknowns(ranks or ""):
        job.unknown_ranks = found[0].explain("the number of ranks", GIVE_WORLD_SIZE)
    elif ranks is not None:
        job.unknown_ranks = (
            f"{call.place}: this launcher does not say how many ranks it starts, so "
            f"{GIVE_WORLD_SIZE}."
        )
    return job


def _job_in_array(shell: Shell) -> Job:
    """Return the job of a file that launches nothing, and defines one array of flags."""
    notes, variables = shell.notes, shell.state.variables
    if reasons := notes.dead_ends or notes.exits:
        raise UsageError(reasons[-1])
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
            call = ProgramCall("", ["", *words], 1, shell.environment(), [], None)
            job = _job(call, {})
            job.remarks.append(f"The file starts no job, so its array {whole[0]} is read as one.")
            return job
    hint = ""
    if arrays:
        hint = f" It keeps flags in {some_of(sorted(arrays))}, but starts no job with them."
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
        remarks.append(
            f"These have no value where they are read, so they are empty, as in bash: {names}."
        )
    return remarks
