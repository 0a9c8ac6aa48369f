"""What may look on as the loop runs. Reproducers leave all of it out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from .layers import Parameters


class Observer:
    """This one does nothing."""

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        """Called after capture."""

    def capturing(self, under_way: bool) -> None:
        """Called around a capture that comes after `attach`."""

    def watching(self, index: int) -> AbstractContextManager[Any]:
        """Surrounds a layer's forward."""
        return nullcontext()

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None: ...

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None: ...

    def after_step(self) -> None: ...


class Observers(Observer):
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
