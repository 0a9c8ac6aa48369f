"""The options that commands share, and a flag for every axis."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.case import AXES, COUNTS, flag_name
from ..core.errors import UsageError
from ..core.values import FLAG

DEFAULT_FOLDERS = {
    "verify": Path("reports/latest"),
    "run": Path("reports/run"),
    "megatron": Path("reports/megatron"),
    "diff": Path("reports/diff"),
    "shrink": Path("reports/shrunk"),
    "hunt": Path("reports/hunt"),
}

Config = Annotated[Path | None, typer.Argument(help="A TOML file of grids; else the 27-case grid.")]
Device = Annotated[str, typer.Option(metavar="auto|cuda|cpu", help="The engine; auto takes a GPU.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the reports go.")]
Jobs = Annotated[
    int | None, typer.Option(metavar="N", help="Workers; else what the machine allows.")
]
Timeout = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="The limit for a case, or for each 10 of its steps."),
]
StepTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="The limit for a run to take its next step.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit 3 if anything was not checked.")]
CaseId = Annotated[str, typer.Option("--case", metavar="ID", help="A case's id, from any report.")]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Only this share of the cases.")]

_TAKE_FLAGS = {"--megatron-flags", "--megatron-job"}
_SWITCHES = {flag_name(name) for name, axis in AXES.items() if axis.kind is FLAG}


def with_axis_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `**axes` with a flag per axis, for typer to see."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    # A command's own flag, such as the --seed of `hunt`, takes the place of the axis.
    for name in [name for name in AXES if name not in signature.parameters]:
        option = typer.Option(
            flag_name(name), metavar="V1,V2", help=_help(name), show_default=False
        )
        annotation = Annotated[list[str] | None, option]
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _help(name: str) -> str:
    axis = AXES[name]
    choices = ", ".join(map(axis.kind.write, axis.kind.choices))
    default = "" if name in (*COUNTS, "order", "group_size") else axis.kind.write(axis.default)
    return f"{axis.help}{choices and f': {choices}'}.{default and f' Default: {default}.'}"


def axis_values(axes: dict[str, Any]) -> dict[str, list[Any]]:
    from ..core.config import read_flags

    return read_flags({name: texts for name, texts in axes.items() if texts})


def refuse_scripts(command: object) -> None:
    if command:
        raise UsageError("a script has no axes to search. Check it with `gradcheck run`.")


def normalised(arguments: Sequence[str]) -> list[str]:
    """Accept `--reuse_buffers` for `--reuse-buffers`, and such a switch alone for `true`."""
    if list(arguments[:1]) == ["run"]:  # what follows is the user's own command
        return list(arguments)
    result: list[str] = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if "--" in result or _TAKE_FLAGS.intersection(result[-1:]):  # these words are Megatron's
            result.append(argument)
            continue
        name, equals, value = argument.partition("=")
        result.append(
            name.replace("_", "-") + equals + value if name.startswith("--") else argument
        )
        if result[-1] in _SWITCHES and re.match(r"$|-|.*\.toml$", following):
            result.append("true")
    return result
