"""Callbacks through which the harness watches the training loop. Reproducers leave them out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from .layers import Parameters


class Observer:
    """The events of a training run. This base class ignores all of them."""

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        """Called once before the first step, after any capture that precedes training."""

    def capturing(self, under_way: bool) -> None:
        """Called with True before a capture between steps, and with False after it."""

    def watching(self, index: int) -> AbstractContextManager[Any]:
        """Return a context manager that surrounds the forward call of the layer at `index`."""
        return nullcontext()

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None:
        """Called after a layer's forward call. `operands` holds its arguments and its keywords."""

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        """Called after each forward, backward or weight-gradient pass of a training step."""

    def after_step(self) -> None:
        """Called after a step's last pass, before the gradients are recorded and applied."""


class Observers(Observer):
    """Passes each event to several observers in turn. Members that are None are ignored."""

    def __init__(self, *members: Observer | None) -> None:
        self._members = [member for member in members if member]

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        for member in self._members:
            member.attach(layers, parameters)

    def capturing(self, under_way: bool) -> None:
        for member in self._members:
            member.capturing(under_way)

    @contextmanager
    def watching(self, index: int) -> Iterator[None]:
        with ExitStack() as scope:
            for member in self._members:
                scope.enter_context(member.watching(index))
            yield

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None:
        for member in self._members:
            member.called(index, operands, results)

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        for member in self._members:
            member.after_pass(action, chunk, microbatch)

    def after_step(self) -> None:
        for member in self._members:
            member.after_step()
