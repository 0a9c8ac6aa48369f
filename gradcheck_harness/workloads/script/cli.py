"""`gradcheck run`."""

import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer

from ...cli.options import Device, Out, StepTimeout, Strict
from ...cli.output import ProgressBar, conclude
from ...core.config import read_flags
from ...core.errors import UsageError
from ...core.grid import Grid, plan
from ...core.limits import DEFAULT_TIMEOUT
from ...process.command.wording import NO_PROGRAM
from ...process.pool import Pool
from ...run import run_plan
from .case import ScriptCase
from .command import start_first_run

_SHELL_WORDS = ("cd", "export", "source", ".", "exec", "unset", "set", "ulimit", "if", "for")


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="The command that trains with graphs."),
    ],
    eager: Annotated[
        str | None,
        typer.Option(
            metavar='"COMMAND"',
            help="A command for the same training without graphs. By default the run without "
            "graphs is derived from the script itself.",
        ),
    ] = None,
    device: Device = "auto",
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="End the training after this many steps.")
    ] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(
            metavar="X",
            help="The relative error allowed for each tensor. Default: 0, which compares exactly.",
        ),
    ] = None,
    seed: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The seed of the generators that the script does not seed itself. Default: 0.",
        ),
    ] = None,
    timeout: StepTimeout = DEFAULT_TIMEOUT,
    out: Out = Path("reports/run"),
    strict: Strict = False,
    in_place: Annotated[
        bool, typer.Option("--in-place", help="Let every run write to your real files.")
    ] = False,
) -> None:
    """Run your own training with graphs and without, and compare its tensors at every step.

    The command runs twice or more. Each run starts from your files as they are now, and what it
    writes is thrown away.

    Example: gradcheck run --steps 20 -- python train.py
    """
    _require_program(command)
    if eager is not None:
        try:
            _require_program(shlex.split(eager))
        except ValueError as error:
            raise UsageError(f"--eager {eager!r} is no shell command: {error}.") from None
    texts = {
        "command": shlex.join(command),
        "eager_command": eager,
        "steps": steps,
        "tolerance": tolerance,
        "seed": seed,
    }
    planned = plan([Grid(read_flags({k: [text] for k, text in texts.items() if text is not None}))])
    with Pool(device, 1, timeout, in_place=in_place) as pool, ProgressBar() as progress:
        if not in_place:
            case = cast(ScriptCase, planned[0].case)
            pool.before_imports = partial(start_first_run, case, dict(os.environ), device)
        summary = run_plan(
            planned, pool, out, strict=strict, progress=progress, settings={"timeout": timeout}
        )
    conclude(summary, out)


def _require_program(words: list[str]) -> None:
    """Raise `UsageError` for a mistyped command, before any time is spent on training."""
    program = next((word for word in words if not re.match(r"\w+=", word)), "")
    is_python = re.fullmatch(r"python[\d.]*", Path(program).name) and words[-1] in (program, "-")
    if is_python and all(word.startswith("-") for word in words[words.index(program) + 1 :]):
        raise UsageError(NO_PROGRAM)
    for_the_shell = program in _SHELL_WORDS or re.search(r"[$~(){}`]", program)
    if for_the_shell or any(word.startswith("PATH=") for word in words) or shutil.which(program):
        return
    if " " in program:
        hint = "After `--`, write the command without quotes around it."
    elif Path(program).is_file():
        runner = "python" if program.endswith(".py") else "bash"
        hint = f"Write `{runner} {shlex.quote(program)}`."
    else:
        hint = "Check its spelling, and the PATH."
    raise UsageError(f"{program!r} is not a program that can be run. {hint}")
