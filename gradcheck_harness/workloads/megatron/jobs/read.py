"""Reads a job from the command line, a bash script, a YAML file, a log or a list of flags."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ....core.errors import UsageError
from ....core.limits import MAX_CONFIG_BYTES, MAX_LOG_BYTES
from . import graphs
from .bash.launch import read_bash
from .bash.notes import ScriptInput
from .files import SCRIPT_SUFFIXES, read_text
from .job import ASSIGNMENT, Job
from .names import LAYERS
from .settings import LOG_HEAD, read_log

_YAML_KEY = re.compile(r"(?m)^['\"]?(MODEL_ARGS|ARGS|ENV_VARS|model|experiment|apiVersion)['\"]?:")
_HOLD_A_MODEL = {LAYERS, "--hybrid-layer-pattern", "--encoder-num-layers"}
_PROGRAM = re.compile(r"(.*/)?(torchrun|python[\d.]*|srun)|.*\.py")


def read_arguments(
    words: Sequence[str], environment: Mapping[str, str], arguments: Sequence[str] = ()
) -> Job:
    """Return the job that the arguments of `gradcheck megatron` describe.

    `words` are a file's name followed by flags that override the file, or flags alone, or a whole
    command such as `torchrun pretrain_gpt.py --num-layers 32`. `arguments` are a script's `$1`,
    `$2` and so on.
    """
    head = list(takewhile(lambda word: not word.startswith("-"), words))
    names = [word for word in head if not ASSIGNMENT.match(word)]
    if not words:
        raise UsageError("there is no job. Give a launch file, or Megatron's flags after `--`.")
    if len(names) == 1 and names[0].endswith(".py") and _is_recipe(Path(names[0]), words):
        raise UsageError(
            f"{names[0]} is a Python program, which is never run. For a Megatron-Bridge recipe, "
            "write its config with `config.to_yaml('job.yaml')` and give that file, or give the "
            "run_config.yaml of one of its checkpoints. For another program, give a run's log."
        )
    if not names or _PROGRAM.fullmatch(names[0]):
        _refuse_arguments(arguments, "a job without a file")
        if not names:
            return Job.from_words(words)
        first = words.index(names[0])
        variables = [f"{k}={shlex.quote(v)}" for k, v in (w.split("=", 1) for w in words[:first])]
        command = " ".join([*variables, shlex.join(words[first:])])
        return read_bash(command, Path("the command"), ScriptInput(environment), has_lines=False)
    given = Job.from_words([word for word in words if word != names[0]])
    job = read_job(Path(names[0]), environment, arguments, given)
    flags = job.flags.overridden(given.flags)
    if given.flags.keys() & graphs.SWITCHES:
        # The older graph switches are separate settings, so `overridden` has not removed them.
        flags.remove(*(switch for switch in graphs.SWITCHES if switch not in given.flags))
    return replace(job, flags=flags, environment=job.environment | given.environment)


def read_job(
    path: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str] = (),
    given: Job | None = None,
) -> Job:
    """Return the job in a file.

    `environment` supplies the variables that the file does not set, and `given` holds the flags and
    variables that the user gives after `--`.
    """
    given = given or Job()
    text = read_text(path, MAX_LOG_BYTES)
    is_script = path.suffix.lower() in SCRIPT_SUFFIXES or text.startswith("#!")
    if LOG_HEAD.search(text) and not is_script:
        _refuse_arguments(arguments, "a log")
        return read_log(text, path)
    if len(text) > MAX_CONFIG_BYTES:
        raise UsageError(
            f"{path} has no block of Megatron's arguments, and is over the limit of "
            f"{MAX_CONFIG_BYTES:,} bytes for a script. Give the script, or the log's start."
        )
    if path.suffix.lower() in (".yaml", ".yml") or (not is_script and _YAML_KEY.search(text)):
        from .yaml_forms import read_yaml

        _refuse_arguments(arguments, "a YAML file")
        job = read_yaml(text, path, {**environment, **given.environment})
        if not {*job.flags, *given.flags} & _HOLD_A_MODEL:
            raise UsageError(
                f"{path} holds no model: it does not give the number of layers. If it only "
                "overrides a recipe, give the whole config, such as the run_config.yaml of a "
                "checkpoint. Otherwise give a run's log, or the model's flags after `--`."
            )
        return job
    if (words := re.sub(r"(?m)(^|\s)#.*|\\$", "", text)).lstrip().startswith("--"):
        _refuse_arguments(arguments, "a list of flags")
        return Job.from_text(words)
    return read_bash(text, path, ScriptInput(environment, arguments, given.environment))


def _is_recipe(path: Path, words: Sequence[str]) -> bool:
    """Return whether a Python file is given as the job, and not as the start of a command."""
    if not any(word.startswith("--") for word in words):
        return True
    return path.is_file() and "megatron.bridge" in read_text(path)


def _refuse_arguments(arguments: Sequence[str], kind: str) -> None:
    if arguments:
        raise UsageError(f"--arg gives a script its arguments, but this is {kind}. Remove --arg.")
