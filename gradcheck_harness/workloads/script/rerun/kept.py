"""Finding the line that reads a graph's output after a later replay has overwritten it."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from ....record.live.places import Place, here
from ..recording.variables import address_of
from .writes import Replaced

Report = Callable[[str, Place], None]
"""Takes the end of the sentence "The script keeps an output of a graph, which ...",
and the line.
"""
_OF_A_HISTORY = 2  # One earlier output may only be waiting for its variable to be assigned again.


class _Overwritten(Tensor):
    """The class that an earlier output is given, until the script first uses it."""

    reports: ClassVar[dict[int, Report]] = {}

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tree_leaves((args, kwargs)):
            if type(tensor) is cls:
                tensor.__class__ = Tensor  # type: ignore[assignment]
                if func.__name__ != "__get__":  # Its shape and its type have not changed.
                    cls.reports.pop(id(tensor))(
                        "a later replay has overwritten when it is used", here()
                    )
        return func(*args, **(kwargs or {}))


class KeptOutputs:
    """Watches the tensors that later runs of one block have replaced."""

    def __init__(self) -> None:
        self._runs: list[list[tuple[weakref.ref[Tensor], weakref.ref[UntypedStorage]]]] = []
        """For each earlier run, its outputs and their memory."""

    def watch(self, replaced: Replaced, report: Report) -> None:
        """Report the line that next uses one of the tensors that a run has replaced.

        A view of an output, such as `loss.detach()`, cannot be watched. If the script collects
        those, the line of the replay is reported.
        """
        self._runs = [run for run in self._runs if any(memory() is not None for _, memory in run)]
        self._runs = self._runs[-_OF_A_HISTORY - 1 :]
        viewed = (any(t() is None and m() is not None for t, m in run) for run in self._runs)
        if sum(viewed) >= _OF_A_HISTORY:
            report("is overwritten by the replay", here())
        earlier = (
            old
            for output, old in replaced
            if old is not output.latest and old is not output.captured
        )
        plain = [tensor for tensor in earlier if type(tensor) is Tensor and address_of(tensor)]
        self._runs.append([(weakref.ref(t), weakref.ref(t.untyped_storage())) for t in plain])
        for tensor in plain:
            _Overwritten.reports[id(tensor)] = report
            tensor.__class__ = _Overwritten
