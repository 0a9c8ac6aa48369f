"""`verify_training`: checking a training function from Python."""

import inspect
import io
import linecache
import marshal
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType

from ...api import Results, run_for_results
from ...core.config import read_axes
from ...core.errors import UsageError
from ...core.grid import Grid, plan
from ...core.launch import Function
from ...core.limits import DEFAULT_TIMEOUT
from ...process.pool import Pool


def verify_training(
    train: Callable[[bool], object] | Callable[[], object],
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

    A function that takes no argument is checked as a script is without `--eager`.

    Each call is made in a new process, on a copy of the function and of all that it refers to.
    What it writes is thrown away, unless `in_place` is set.
    """
    name = getattr(getattr(train, "func", train), "__name__", type(train).__name__)
    axes = {"command": f"{name}()", "steps": steps, "tolerance": tolerance, "seed": seed}
    given = {axis: value for axis, value in axes.items() if value is not None}
    planned = plan([Grid(read_axes(given, Path.cwd()))])
    takes_graphs = _takes_graphs(train)
    function = Function(_pickled(train), takes_graphs)
    pool = Pool(device, 1, timeout, function=function, in_place=in_place)
    return run_for_results(planned, pool, out, strict, {"function": True})


def _takes_graphs(train: Callable[..., object]) -> bool:
    for arguments in ([True], []):
        with suppress(TypeError, ValueError):
            inspect.signature(train).bind(*arguments)
            return bool(arguments)
    raise UsageError(
        f"{train!r} cannot be called with one argument or with none. Give a function of "
        "`graphs: bool`, or a function without arguments."
    )


def _code_with_source(marshalled: bytes, lines: list[str]) -> CodeType:
    """Unpickle code, and make its source readable even if it is a notebook's cell."""
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _pickled(train: Callable[..., object]) -> bytes:
    """Pickle the function, with its own module by value.

    Another process could not import that module if it is a notebook or a test file.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            """Keep the source of code, and the file name that cloudpickle would drop."""
            if isinstance(value, CodeType):
                lines = linecache.getlines(value.co_filename)
                return _code_with_source, (marshal.dumps(value), lines)
            return super().reducer_override(value)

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
