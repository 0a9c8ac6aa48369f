"""Refuses a job whose flags have values that are unknown, or that Megatron would not accept."""

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from . import names
from .job import Flags, Job
from .options import options, release
from .unknown import unknowns

_ANY_VALUE_WILL_DO = (
    *("--eval-iters", "--eval-interval", "--seed"),
    *(names.POSITIONS, names.SAVE_INTERVAL),
)


class NotOffered(UsageError):
    """A flag has a value that this Megatron does not offer, though another one may."""


def advice_on_forks(entry: str) -> str:
    """Return the sentence on a flag or a value that a fork may have, unless `entry` is given."""
    return "" if entry else " If a fork defines it, pass that fork's training script as --entry."


def require_known(job: Job) -> None:
    """Raise an error for a flag or variable whose value is unknown, missing or not a number."""
    for flag in _ANY_VALUE_WILL_DO:
        if unknowns(" ".join(job.flags.get(flag, ()))):
            job.flags.put(flag, 1000)
    for flag, words in job.flags.items():
        option = options().get(flag)
        example = flag if option and option.is_switch else f"{flag} VALUE"
        for unknown in unknowns(" ".join(words)):
            raise UsageError(unknown.explain(flag, f"end the command with `-- {example}`"))
        if option and not words and option.takes not in (True, False, "*"):
            raise UsageError(
                f"{flag} has no value, perhaps because a shell variable is empty. End the command "
                f"with `-- {example}`."
            )
        counts = option and option.takes == "1" and type(option.default) is int
        if flag == names.EXPERTS or (counts and not flag.endswith("-freq")):
            job.flags.fraction(flag)
    if (count := job.flags.number(names.PREDICTION_LAYERS)) > MAX_LAYERS:
        raise UsageError(
            f"{names.PREDICTION_LAYERS} is {count:,}, which is over the limit of {MAX_LAYERS:,} "
            "layers. Correct it in the file, or after `--`."
        )
    for name, value in job.environment.items():
        for unknown in unknowns(value):
            raise UsageError(unknown.explain(name, f"end the command with `-- {name}=VALUE`"))


def require_choices(flags: Flags, entry: str) -> None:
    """Raise an error for a value that is not among those that Megatron's parser offers."""
    for flag, words in flags.items():
        choices = options()[flag].choices if flag in options() else None
        if choices and (word := next((word for word in words if word not in choices), None)):
            raise NotOffered(
                f"{flag} is {word!r}, and {release()} offers only {', '.join(choices)}. "
                f"End the command with `-- {flag} VALUE`.{advice_on_forks(entry)}"
            )
