"""The options that commands share, and a flag for every axis."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..core.axis import ROLE_TITLES
from ..core.case import COUNTS, flag_name
from ..core.catalog import DEFAULT_WORKLOAD, WORKLOADS, all_axes
from ..core.config import read_flags
from ..core.values import FLAG
from ..core.workload import workload_named

Config = Annotated[
    Path | None, typer.Argument(help="A TOML file of grids. Default: the built-in 27-case grid.")
]
Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cuda|cpu",
        help="Use real graphs (cuda) or emulated ones (cpu). auto uses a GPU if there is one.",
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the reports.")]
Jobs = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="The number of worker processes. Default: as many as the machine allows."
    ),
]
Timeout = Annotated[
    float,
    typer.Option(
        metavar="SECONDS",
        help="The time limit for a case. In a long case, the clock restarts every 10 steps.",
    ),
]
StepTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long a run may take to reach its next step.")
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Exit with status 3 if anything was not checked.")
]
CaseId = Annotated[str, typer.Option("--case", metavar="ID", help="A case's id, from any report.")]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Split the cases into N shards, and take shard I.")
]

_TAKE_FLAGS = {flag_name(name) for name, axis in all_axes().items() if axis.kind.holds_secrets}
_SWITCHES = {flag_name(name) for name, axis in all_axes().items() if axis.kind is FLAG}


class SectionedCommand(TyperCommand):
    """A command whose help lists the axes in sections, after its own options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments, the options and each group of axes under its own heading."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
            section = getattr(parameter, "rich_help_panel", None) or plain
            sections.setdefault(section, []).extend(filter(None, [parameter.get_help_record(ctx)]))
        for section, records in sections.items():
            with formatter.section(section):
                formatter.write_dl(records)


def takes_a_command(command: Callable[..., None] | None) -> bool:
    """Return whether a subcommand's arguments end with a command line of the user's own."""
    parameters = list(inspect.signature(command).parameters) if command else []
    return parameters[:1] == ["command"]


def with_axis_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**axes` in the command's signature with one option per axis, which typer reads."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    # A command's own flag, such as the --seed of `hunt`, takes the place of the axis.
    for name in [name for name in all_axes() if name not in signature.parameters]:
        option = typer.Option(
            flag_name(name),
            metavar="V1,V2",
            help=_help(name),
            show_default=False,
            rich_help_panel=_section(name),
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


def _section(name: str) -> str:
    """Return the heading of an axis: its role, or its workload if the default one lacks it."""
    owner = next(w for w in WORKLOADS if name in workload_named(w).case_type.axes())
    title = ROLE_TITLES[all_axes()[name].role].lower()
    return f"Axes: {title}" if owner == DEFAULT_WORKLOAD else f"Axes of the {owner} workload"


def _help(name: str) -> str:
    axis = all_axes()[name]
    choices = ", ".join(map(axis.kind.write, axis.kind.choices))
    default = "" if name in COUNTS or axis.is_unset_by_default else axis.kind.write(axis.default)
    return f"{axis.help}.{choices and f' Values: {choices}.'}{default and f' Default: {default}.'}"


def axis_values(axes: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the parsed values of the axis flags that were given."""
    return read_flags({name: texts for name, texts in axes.items() if texts})


def normalised(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--reuse_buffers` as `--reuse-buffers`, and add `true` after a bare boolean axis."""
    result: list[str] = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        # Leave alone what is meant for another program, such as the value of --megatron-flags.
        if "--" in result or _TAKE_FLAGS.intersection(result[-1:]):
            result.append(argument)
            continue
        name, equals, value = argument.partition("=")
        result.append(
            name.replace("_", "-") + equals + value if name.startswith("--") else argument
        )
        if result[-1] in _SWITCHES and re.match(r"$|-|.*\.toml$", following):
            result.append("true")
    return result
