"""Records the programs that a script runs, and follows those that are bash scripts themselves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from ..files import SCRIPT_SUFFIXES
from ..job import ASSIGNMENT
from ..unknown import Doubt, Unknown, bare, file_name, unknowns
from .assignments import EXPORTED_FUNCTION
from .context import ShellContext
from .folders import MOVED, local_path, output_key
from .notes import ProgramCall
from .ranks import slurm_variables
from .recognition import start_of_flags
from .scripts import LoadedScript, load, missing, parsed_text
from .state import ShellState, ShellVariable, Truth, scalar
from .store import USUAL_IFS, CannotFollow

_SHELLS = ("bash", "sh")
_OF_STARTING = ("-c", "-s", "-l", "-i", "--login", "--norc", "--noprofile")
"""The options of bash that `set` does not have."""
_LAUNCHERS = re.compile(
    r"s(run|batch|alloc)|mpi(run|exec)|torchrun|env|nohup|time|timeout|numactl|taskset|stdbuf|nsys|"
    r"singularity|apptainer|docker|podman|enroot|ssh|sudo"
)
"""Programs that run the command in their arguments."""
_STARTS_PYTHON = re.compile(r"python[\d.]*|.*\.py|deepspeed|ft_launcher|uv")
_ADD_ARGUMENTS = ("xargs", "parallel", "find")
_READS_VARIABLES = re.compile(r"--(env|export)-file")
_BETWEEN_SETTINGS = re.compile(r",(?=\w+(?:[=,]|$))")
_ISOLATES = re.compile(
    r"^(docker|podman|ssh|sudo) |(^| )env -i | --(cleanenv|containall|export=(?!\S*ALL))"
)
"""Finds the launchers and options that pass on only the variables that they name."""
_SUBMITTED = "-sbatch"
"""The key of the variable that holds the text of the batch script that is running."""
_CHANGES_FILES = ("sed", "perl", "tee", "cp", "mv", "ln", "rsync")


def run_program(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    """Interpret a command that is neither a function nor a builtin."""
    _note_changed_files(shell, words)
    if file_name(words[0]) == "ssh":
        words = _with_remote_shell(words)
    start = _start_of_script(shell, words)
    if start is None and not (stdin and file_name(words[0]) in ("sbatch", "srun")):
        _record(shell, words)
        shell.write(shell.unknown().mark)
        return shell.unknown()
    start = len(words) if start is None else start
    truth = shell.in_subshell(partial(_follow, shell, words[:start], words[start:], stdin))
    return shell.unknown() if start else truth


def start_shell(shell: ShellContext, path: str, arguments: list[str]) -> None:
    """Give a new shell the variables that bash itself sets."""
    own = {"0": path, "BASH_SOURCE": path, "IFS": USUAL_IFS, "OPTIND": "1"}
    for name, text in own.items():
        shell.put(name, scalar(text))
    shell.set_arguments(arguments)


def _with_remote_shell(words: list[str]) -> list[str]:
    """Return an `ssh` command with the shell written out to which it passes its joined words."""
    host = 1
    while host < len(words) and words[host].startswith("-"):
        host += 2 if re.fullmatch(r"-\w*[bcDEeFIiJLlmOopQRSWw]", words[host]) else 1
    return ["ssh", "bash", *(["-c", " ".join(words[host + 1 :])] if words[host + 1 :] else [])]


def _note_changed_files(shell: ShellContext, words: list[str]) -> None:
    """Make the text of the files unknown that a program such as `sed -i` or `cp` writes."""
    name = file_name(words[0])
    edits = any(re.match(r"-\w*i|--in-place", word) for word in words)
    if name in _CHANGES_FILES and words[1:] and (edits or name not in ("sed", "perl")):
        for word in words[1:] if name in ("sed", "perl", "tee") else words[-1:]:
            shell.put(output_key(shell, word), scalar(shell.unknown().mark))


def _start_of_script(shell: ShellContext, words: list[str]) -> int | None:
    """Return the index of the word that names a shell or a bash script to run, if there is one."""
    launches = _LAUNCHERS.fullmatch(file_name(words[0])) or not bare(words[0])
    for index, word in enumerate(words if launches else words[:1]):
        name = file_name(word)
        if name.endswith(".py") or re.fullmatch(r"python[\d.]*", name):
            return None
        if name in _SHELLS or bare(word).startswith("--wrap"):
            return index
        if re.match(r"-|\w+=", bare(word)) or (index and words[index - 1] in ("-o", "-e", "-J")):
            continue
        if name.endswith(SCRIPT_SUFFIXES) or ("/" in word and _has_shebang(shell, word)):
            return index
    return None


def _has_shebang(shell: ShellContext, name: str) -> bool:
    if (key := output_key(shell, name)) in shell.state.variables:
        return shell.text_of(key).startswith("#!")
    if not (path := local_path(shell, name)) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(re.match(rb"#!.*\b(ba)?sh\b", file.read(100)))
    except OSError:
        return False


def _follow(shell: ShellContext, launcher: list[str], words: list[str], stdin: str | None) -> Truth:
    """Interpret the script that a command runs in a new shell. `words` begins with the shell."""
    if words and bare(words[0]).startswith("--wrap"):
        launcher = [*launcher, *words[1:]]
        words = ["sh", "-c", words[0].partition("=")[2] or "".join(words[1:2])]
    switches, rest = _without_shell(words)
    if rest and "-c" in switches:
        script = LoadedScript("".join(rest[1:2]) or "bash", rest[0], parsed_text(shell, rest[0]))
        rest = rest[2:]
    elif not rest or "-s" in switches:
        text = stdin or shell.unknown().mark
        script = LoadedScript("bash", text, parsed_text(shell, text))
    elif loaded := load(shell, rest[0]):
        script, rest = loaded, rest[1:]
    else:
        unknown = missing(shell, rest[0])
        if not any(word.endswith(".py") for word in rest):
            raise CannotFollow(unknown.explain("the job", "give a run's log"))
        # The missing script only wraps a whole command, as one that binds ranks to cores does.
        shell.notes.unread.setdefault(bare(rest[0]), unknown)
        _record(shell, [*launcher, *words])
        return unknown
    submits = next((n for n, word in enumerate(launcher) if file_name(word) == "sbatch"), None)
    if submits is not None and shell.text_of(_SUBMITTED) == script.text:
        return True  # The job submits itself again, to continue where it will end.
    with _new_shell(shell, launcher):
        start_shell(shell, script.path, rest)
        if submits is not None:
            submit(shell, script.text, launcher[submits + 1 :])
        options = [switch for switch in switches if switch not in _OF_STARTING]
        shell.command(["set", *options], None, functions=False)
        return shell.run(script.block)


def _without_shell(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the options of the shell that a command starts with, one by one, and the rest."""
    if not words or file_name(words[0]) not in _SHELLS:
        return [], words
    switches, rest = [], words[1:]
    while rest and re.fullmatch(r"[-+]-?\w+", option := bare(rest[0])):
        rest.pop(0)
        is_long = option.startswith("--")
        switches += [option] if is_long else [option[0] + letter for letter in option[1:]]
        if not is_long and option.endswith("o") and rest:
            switches.append(rest.pop(0))
    return switches, rest


@contextmanager
def _new_shell(shell: ShellContext, launcher: list[str]) -> Iterator[None]:
    """Turn the current subshell into a new shell, which has only what is exported to it."""
    old, variables = shell.state, _exported(shell, launcher)
    for key, variable in old.variables.items():
        if key in ("PWD", MOVED, _SUBMITTED) or key.startswith((">", EXPORTED_FUNCTION)):
            variables[key] = variable
    functions = {n: f for n, f in old.functions.items() if EXPORTED_FUNCTION + n in variables}
    shell.state = ShellState(
        variables, functions, old.unread or _file_of_variables(shell, launcher)
    )
    outer = shell.scopes, shell.launchers, shell.tested
    shell.scopes, shell.launchers, shell.tested = [], [*shell.launchers, launcher], 0
    try:
        yield
    finally:
        shell.scopes, shell.launchers, shell.tested = outer


def submit(shell: ShellContext, text: str, options: list[str]) -> None:
    """Set the variables that Slurm gives a batch script, given the options of `sbatch`."""
    shell.put(_SUBMITTED, scalar(text))
    for name, value in slurm_variables(text, options).items():
        if name not in shell.supplied:
            shell.put(name, ShellVariable((value,), exported=True))
    for name in ("SLURM_JOB_ID", "SLURM_JOBID"):
        unknown = shell.unknown()._replace(source=f"${name}", variable=name)
        if name not in shell.supplied:
            shell.put(name, ShellVariable((unknown.marked(Doubt.WORD),), exported=True))
    if "SLURM_SUBMIT_DIR" not in shell.supplied:
        shell.put("SLURM_SUBMIT_DIR", ShellVariable((shell.text_of("PWD"),), exported=True))


def _exported(shell: ShellContext, launcher: list[str]) -> dict[str, ShellVariable]:
    """Return the variables that a program gets from the shell and from its launcher's options."""
    shell.spend(len(shell.state.variables) / 30)
    exported = {}
    for name, variable in shell.state.variables.items():
        if variable.exported and variable.elements and not variable.is_array:
            doubt = "" if variable.exported is True else variable.exported.marked(Doubt.CONDITION)
            elements = (variable.elements[0] + doubt,)
            exported[name] = ShellVariable(elements, exported=True, inherited=variable.inherited)
    words = [part for word in launcher for part in _without_option(word)]
    if _ISOLATES.search(" ".join([*map(file_name, launcher[:1]), *launcher[1:], ""])):
        exported = {name: variable for name, variable in exported.items() if name in words}
    for before, word in pairwise(["", *words]):
        name, _, value = word.partition("=")
        if ASSIGNMENT.match(bare(word)):
            doubt = "".join(unknown.mark for unknown in unknowns(name))
            exported[bare(name)] = ShellVariable((value + doubt,), exported=True)
        elif before == "-u" and "env" in words:
            exported.pop(word, None)
    return exported


def _without_option(word: str) -> list[str]:
    """Return the settings in `--export=A=1,B=2` or `--env=A=1`, or else the word itself."""
    option, _, settings = word.partition("=")
    if option in ("--export", "--env", "--container-env"):
        return _BETWEEN_SETTINGS.split(settings)
    return _BETWEEN_SETTINGS.split(word) if word.startswith("ALL,") else [word]


def _note_doubtful_launcher(shell: ShellContext, launcher: list[str]) -> None:
    """Refuse a launcher that builds the job's arguments, and list one that may change the job."""
    if any(file_name(word) in _ADD_ARGUMENTS for word in launcher):
        raise shell.refusal("adds arguments to the job from its input")
    name = file_name(launcher[0]) if launcher else ""
    is_known = _LAUNCHERS.fullmatch(name) or _STARTS_PYTHON.fullmatch(name)
    if name and not (is_known or name.endswith(SCRIPT_SUFFIXES)):
        unknown = shell.unknown()._replace(source=name, cause="is a launcher that is not known")
        shell.notes.unread.setdefault(name, unknown)


def _file_of_variables(shell: ShellContext, launcher: list[str]) -> Unknown | None:
    """Return the unknown for an option such as docker's `--env-file`, and list it as unread."""
    for option in filter(None, map(_READS_VARIABLES.match, map(bare, launcher))):
        unknown = shell.unknown()._replace(source=option[0], cause="names a file that is not read")
        return shell.notes.unread.setdefault(option[0], unknown)
    return None


def _record(shell: ShellContext, words: list[str]) -> None:
    """Remember a program's command line, and its environment if it starts Megatron."""
    start = start_of_flags(words) or 0
    _note_doubtful_launcher(shell, words[:start])
    _file_of_variables(shell, words[:start])
    variables = _exported(shell, words[:start]) if start else {}
    environment = {name: v.elements[0] for name, v in variables.items() if not v.inherited}
    condition = shell.doubts[-1] if shell.doubts else None
    call = ProgramCall(shell.at.place, words, start, environment, shell.launchers, condition)
    shell.notes.calls.append(call)
