"""The library: run cases from Python, and get tables or an assertion back."""

import inspect
import io
import marshal
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from .core.config import load_plan, read_axes
from .core.errors import UsageError
from .core.grid import Grid, Planned, case_grid, plan
from .core.limits import DEFAULT_TIMEOUT
from .core.results import CaseResult, ExitCode
from .process.pool import Pool
from .report.journal import JOURNAL, Journal
from .report.summary import Summary
from .report.text import failure_message
from .run import run_plan

if TYPE_CHECKING:
    import pandas

_SHOWN_FAILURES = 5


class Results:
    """What the `verify` functions return. It is true only if the run is verified."""

    def __init__(self, summary: Summary, results: Sequence[CaseResult]) -> None:
        self._summary, self._results = summary, results

    @cached_property
    def cases(self) -> "pandas.DataFrame":
        """A row per case, with the columns of cases.csv."""
        from .report import tables

        return tables.frame(map(tables.case_row, self._results), tables.CASE_COLUMNS)

    @cached_property
    def gradients(self) -> "pandas.DataFrame":
        """A row per case, step and tensor, with the columns of gradients.csv."""
        from .report import tables

        rows = (row for result in self._results for row in tables.gradient_rows(result))
        return tables.frame(rows, tables.GRADIENT_COLUMNS)

    @property
    def engine(self) -> str:
        """`cuda` or `cpu`."""
        return self._summary.info.engine

    @property
    def exit_code(self) -> int:
        """What `gradcheck verify` would exit with."""
        return int(self._summary.exit_code)

    def __bool__(self) -> bool:
        return self.exit_code == ExitCode.VERIFIED

    def __repr__(self) -> str:
        return f"<Results on {self.engine}: {self._summary.verdict}>"

    def assert_verified(self) -> None:
        """Raise `AssertionError` unless some case was compared and none went wrong."""
        __tracebackhide__ = True
        if self:
            return
        summary = self._summary
        lines = [summary.verdict, summary.info.engine_note, summary.condition]
        lines += [*summary.not_checked, *summary.remarks]
        lines += [failure_message(r, summary.info) for r in summary.troubles[:_SHOWN_FAILURES]]
        raise AssertionError("\n".join(filter(None, lines)))


def verify(
    config: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    **axes: object,
) -> Results:
    """Run a config, or the 27-case grid. Each keyword is an axis with a value or a list.

    Reports are written only if `out` is given. Bad input raises `UsageError`.
    """
    planned = load_plan(None if config is None else Path(config), read_keywords(axes, Path.cwd()))
    return _run(planned, Pool(device, jobs, timeout), out, strict)


def verify_case(
    case_id: str | None = None,
    *,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    **axes: object,
) -> Results:
    """Run one case, given by its id, by a value per axis, or by both."""
    grid = Grid({}) if case_id is None else case_grid(case_id)
    planned = plan([grid.overridden(read_keywords(axes, Path.cwd()))])
    if len(planned) > 1:
        raise UsageError(
            f"these values make {len(planned)} cases, not one. Use verify() for a grid."
        )
    return _run(planned, Pool(device, 1, timeout), out, strict)


def verify_training(
    train: Callable[[bool], object],
    *,
    device: str = "auto",
    steps: int | None = None,
    tolerance: float = 0.0,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    in_place: bool = False,
) -> Results:
    """Compare `train(True)`, which uses graphs, with `train(False)`, as `gradcheck run` would.

    Each call is made in a new process, on a copy of the function and of all that it refers to.
    What it writes is thrown away, unless `in_place` is set.
    """
    name = getattr(getattr(train, "func", train), "__name__", type(train).__name__)
    axes = {"command": f"{name}()", "steps": steps, "tolerance": tolerance, "seed": seed}
    given = {axis: value for axis, value in axes.items() if value is not None}
    planned = plan([Grid(read_axes(given, Path.cwd()))])
    pool = Pool(device, 1, timeout, function=_pickled(train), in_place=in_place)
    return _run(planned, pool, out, strict, {"function": True})


def _pickled(train: Callable[[bool], object]) -> bytes:
    """Its own module goes by value, since no other process can import a notebook or a test."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            """Keep the file name in code, which cloudpickle drops, so that lines can be named."""
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    try:
        inspect.signature(train).bind(True)
    except (TypeError, ValueError):
        raise UsageError(
            f"{train!r} cannot be called with one argument. Give a function of `graphs: bool`."
        ) from None
    home = inspect.getmodule(getattr(train, "func", train))
    with ExitStack() as stack:
        if home and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            stack.callback(cloudpickle.unregister_pickle_by_value, home)
        try:
            Pickler(buffer := io.BytesIO()).dump(train)
            return buffer.getvalue()
        except Exception as error:
            raise UsageError(
                f"{train!r} cannot be copied to another process: {error}. Make that object inside "
                "the function."
            ) from None


def read_keywords(axes: Mapping[str, object], folder: Path) -> dict[str, list[object]]:
    """Read axes as from a config, where `model` may also be the factory itself."""
    if "model" not in axes:
        return read_axes(axes, folder)
    models = axes["model"] if isinstance(axes["model"], list | tuple) else [axes["model"]]
    return read_axes({**axes, "model": [_model_name(model) for model in models]}, folder)


def _model_name(model: object) -> object:
    if not callable(model):
        return model
    module, name = inspect.getmodule(model), getattr(model, "__name__", "")
    if (
        module is None
        or getattr(module, name, None) is not model
        or not getattr(module, "__file__", None)
    ):
        raise UsageError(
            f"a worker process cannot import {model!r}. Define it at the top level of a file."
        )
    return f"{module.__name__ if module.__package__ else module.__file__}:{name}"


def _run(
    planned: Sequence[Planned],
    pool: Pool,
    out: str | os.PathLike[str] | None,
    strict: bool,
    settings: dict[str, object] | None = None,
) -> Results:
    with pool, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out)
        summary = run_plan(planned, pool, folder, strict=strict, settings=settings)
        if not summary.complete:
            raise KeyboardInterrupt  # only an interrupt ends this run early; the reports are saved
        return Results(summary, list(Journal(folder / JOURNAL).results()))
