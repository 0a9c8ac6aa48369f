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
from .files import read_text
from .job import ASSIGNMENT, Job
from .settings import LOG_HEAD, read_log

_YAML_KEY = re.compile(r"(?m)^['\"]?(MODEL_ARGS|ARGS|ENV_VARS|model)['\"]?:")


def read_arguments(
    words: Sequence[str], environment: Mapping[str, str], arguments: Sequence[str] = ()
) -> Job:
    """Return the job that the arguments of `gradcheck megatron` describe.

    They are a file's name followed by flags that override the file, or flags alone, or a whole
    command such as `torchrun pretrain_gpt.py --num-layers 32`.
    """
    head = list(takewhile(lambda word: not word.startswith("-"), words))
    names = [word for word in head if not ASSIGNMENT.match(word)]
    if not words:
        raise UsageError("there is no job. Give a launch file, or Megatron's flags after `--`.")
    if names and re.fullmatch(r"(.*/)?(torchrun|python[\d.]*|srun)|.*\.py", names[0]):
        from .bash.launch import read_bash

        return read_bash(shlex.join(words), Path("the command"), environment)
    given = Job.from_words([word for word in words if [word] != names[:1]])
    if not names:
        return given
    job = read_job(Path(names[0]), {**environment, **given.environment})
    flags = job.flags.overridden(given.flags)
    if given.flags.keys() & graphs.SWITCHES:
        # The older graph switches are separate settings, so `overridden` has not removed them.
        flags.remove(*(switch for switch in graphs.SWITCHES if switch not in given.flags))
    return replace(job, flags=flags, environment=job.environment | given.environment)


def read_job(path: Path, environment: Mapping[str, str]) -> Job:
    """Return the job in a file. `environment` supplies variables that the file does not set."""
    text = read_text(path, MAX_LOG_BYTES)
    if LOG_HEAD.search(text):
        return read_log(text, path)
    if len(text) > MAX_CONFIG_BYTES:
        raise UsageError(
            f"{path} has no block of Megatron's arguments, and is over the limit of "
            f"{MAX_CONFIG_BYTES:,} bytes for a script. Give the script, or the log's start."
        )
    is_script = path.suffix.lower() in (".sh", ".bash") or text.startswith("#!")
    if path.suffix.lower() in (".yaml", ".yml") or (not is_script and _YAML_KEY.search(text)):
        from .yaml_forms import read_yaml

        return read_yaml(text, path, environment)
    if (words := re.sub(r"(?m)(^|\s)#.*|\\$", "", text)).lstrip().startswith("--"):
        return Job.from_text(words)  # The file is a list of flags with no program before them.
    from .bash.launch import read_bash

    return read_bash(text, path, environment)
