"""Parsers for the values of the axes `pp_rank`, `order` and `model`."""

import inspect
import re
from pathlib import Path

from ...core.errors import UsageError, suggest
from ...core.values import Kind, read_path, whole

BUILT_IN_MODELS = ("transformer", "mlp", "linear", "ops", "grouped")


def _rank(text: str, folder: Path) -> int | str:
    return "all" if text.lower() == "all" else int(whole(0, 1023).read(text, folder))


def _is_order_entry(item: object) -> bool:
    return bool(re.fullmatch(r"[+-]?\d{1,6}(\.[05]0*)?", str(item).strip()))


def _order(text: str, _: Path) -> tuple[float, ...]:
    if re.fullmatch(r"([FBW]\d{1,6}[\s,]*)+", text.upper()):
        return tuple(
            {"F": int(chunk), "B": -int(chunk), "W": -int(chunk) - 0.5}[letter]
            for letter, chunk in re.findall(r"([FBW])(\d+)", text.upper())
        )
    entries = text.replace(",", " ").split()
    if not entries or not all(map(_is_order_entry, entries)):
        raise UsageError(f"{text!r} is not an order. Write one such as 1,2,-2,-1 or F1F2B2B1.")
    return tuple(int(number) if number.is_integer() else number for number in map(float, entries))


def _write_order(order: tuple[float, ...]) -> str:
    return "".join(
        f"{'F' if entry > 0 else 'B' if entry == int(entry) else 'W'}{abs(int(entry))}"
        for entry in order
    )


def _model(text: str, folder: Path) -> str:
    if text.lower() in BUILT_IN_MODELS:
        return text.lower()
    home, _, name = text.rpartition(":")
    if home.endswith(".py") and name.isidentifier():
        return f"{read_path(home, folder)}:{name}"
    if all(part.isidentifier() for part in (*home.split("."), name)):
        return text
    raise UsageError(
        f"unknown model {text!r}. {suggest(text.lower(), BUILT_IN_MODELS)} "
        "For your own layer write FILE.py:NAME or module:NAME."
    )


def _order_text(given: object) -> object:
    """Turn a list of numbers into the text of one order, so that it is not read as many values."""
    if isinstance(given, list | tuple) and given and all(map(_is_order_entry, given)):
        return ",".join(map(str, given))
    return given


def _model_name(model: object) -> object:
    """Turn a layer factory into the `module:name` by which a worker can import it."""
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


RANK = Kind(_rank, has_ranges=True)
ORDER = Kind(_order, _write_order, separator=";", from_python=_order_text)
MODEL = Kind(_model, choices=BUILT_IN_MODELS, from_python=_model_name)
