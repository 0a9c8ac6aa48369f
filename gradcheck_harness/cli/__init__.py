"""The `gradcheck` command. Each command imports what it needs as it runs, so `--help` is quick."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..errors import UsageError
from ..judge.results import ExitCode
from . import doctor, hunt, search, sweep
from .options import normalised

app = typer.Typer(
    help="Check that CUDA graphs give the same gradients as eager training.",
    epilog="Exit status: 0 verified, 1 a case failed, 2 bad usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("verify")(sweep.verify)
app.command("list")(sweep.list_cases)
app.command("report")(sweep.report)
app.command("shrink")(search.shrink)
app.command("bisect")(search.bisect)
app.command("hunt")(hunt.hunt)
app.command("doctor")(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gradcheck-harness {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(normalised(sys.argv[1:] if arguments is None else arguments), prog_name="gradcheck")
    except UsageError as error:
        _fail(str(error))
    except OSError as error:
        place = (
            f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes) else ""
        )
        _fail(f"{error.strerror or error}{place}. Mend that; --resume keeps finished cases.")
    finally:
        signal.signal(signal.SIGTERM, previous)
    raise SystemExit(ExitCode.VERIFIED)


def _fail(message: str) -> NoReturn:
    from ..report.text import printable

    print(f"gradcheck: {printable(message)}", file=sys.stderr)
    raise SystemExit(ExitCode.USAGE) from None
