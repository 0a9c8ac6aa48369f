"""The table of subcommands, and the conversion of errors into messages and exit statuses."""

import errno
import inspect
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from .. import __version__
from ..core.errors import DISK_FULL, UsageError, no_space
from ..core.redaction import redact, remember_command
from ..core.results import ExitCode
from ..core.workload import all_workloads
from ..report.folder import stored_run
from ..report.text import printable
from ..run import COMMAND
from . import diff, doctor, search, sweep
from .options import SectionedCommand, normalised, takes_a_command

app = typer.Typer(
    help="Check that CUDA graphs give the same gradients as eager training.",
    epilog="Exit status: 0 verified, 1 a case failed, 2 bad usage, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "verify": sweep.verify,
    **{
        path.rpartition(":")[2]: pkgutil.resolve_name(path)
        for workload in all_workloads()
        for path in workload.commands
    },
    "diff": diff.diff,
    "list": sweep.list_cases,
    "report": sweep.report,
    "shrink": search.shrink_case,
    "bisect": search.bisect,
    "doctor": doctor.doctor,
}
for _name, _command in _COMMANDS.items():
    app.command(
        _name,
        cls=SectionedCommand,
        short_help=str(_command.__doc__).partition("\n")[0],  # Otherwise click cuts it short.
        context_settings={"allow_interspersed_args": not takes_a_command(_command)},
    )(_command)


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


def run(arguments: Sequence[str] | None) -> NoReturn:
    """Run a subcommand and exit with its status.

    If a usage error leaves an earlier run's reports in the output folder, say so. They could
    otherwise be taken for this run's.
    """
    typed = list(sys.argv[1:] if arguments is None else arguments)
    command = _COMMANDS.get("".join(typed[:1]))
    folder = _output_folder(words := typed if takes_a_command(command) else normalised(typed))
    earlier = _stamp(folder)
    COMMAND.set(shlex.join(["gradcheck", *typed]))
    remember_command(COMMAND.get())
    with redirect_stdout(_SafeStream(sys.stdout)), redirect_stderr(_SafeStream(sys.stderr)):
        code = _exit_code(words)
        is_stale = code == ExitCode.USAGE and earlier and _stamp(folder) == earlier
        if is_stale and folder and (started := stored_run(folder).get("started")):
            _complain(f"The reports in {folder} are from an earlier run, started {started}.")
        sys.stdout.flush()
    raise SystemExit(code)


def _exit_code(words: list[str]) -> str | int | None:
    try:
        app(words, prog_name="gradcheck")
    except SystemExit as end:
        return end.code
    except UsageError as error:
        _complain(str(error))
    except OSError as error:
        named = isinstance(error.filename, str | bytes)
        place = f" ({os.fsdecode(error.filename)})" if named else ""
        problem = f"{error.strerror or error}{place}. Fix that, and run the command again."
        if error.errno in DISK_FULL:
            problem = no_space(_output_folder(words))
        resume = " --resume keeps the finished cases." if words[:1] == ["verify"] else ""
        _complain(problem + resume)
    return ExitCode.USAGE


def _output_folder(words: list[str]) -> Path | None:
    """Find the output folder in the arguments without the parser, which may have rejected them."""
    words = words[: words.index("--")] if "--" in words else words
    given = [b for a, b in pairwise(words) if a == "--out"]
    given += [word.removeprefix("--out=") for word in words if word.startswith("--out=")]
    command = _COMMANDS.get("".join(words[:1]))
    own = inspect.signature(command).parameters.get("out") if command else None
    return Path(given[-1]) if given else own.default if own else None


def _stamp(folder: Path | None) -> int | None:
    with suppress(OSError, ValueError):
        return (folder / "run.json").stat().st_mtime_ns if folder else None
    return None


def _complain(message: str) -> None:
    print(f"gradcheck: {printable(message)}", file=sys.stderr)


class _SafeStream:
    """A wrapper for stdout or stderr that redacts secrets and survives the loss of its reader.

    It redacts all output, including the parser's error messages. Neither a reader that exits early,
    as `head` does, nor a closed terminal changes the reports or the exit status.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._ignore_lost_reader(self._stream.write, redact(text))
        return len(text)

    def flush(self) -> None:
        self._ignore_lost_reader(self._stream.flush)

    def _ignore_lost_reader(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # A closed terminal gives EIO.
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
