"""Observers that gather evidence for the cause when a failing case is run again.

They are never used for a case that passes.
"""

import sys
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....record.exceptions import is_framework
from ....record.recorder import Recorder, dense
from .gradients import gradient_of
from .layers import Parameters
from .observer import Observer
from .proof import changed_names, python_state
from .setup import Setup

_PLAIN = (bool, int, float, str)
_Call = tuple[str, str, tuple[Any, ...]]  # the line, the operation, and its Python numbers


def evidence_for(case: Setup, recorder: Recorder) -> Observer | None:
    """Return the observer that answers the recorder's question, if one does."""
    if recorder.question == "shares":
        return _Shares(case, recorder)
    return _Overwrites(recorder) if recorder.question == "overwrites" else None


class _Shares(Observer):
    """Records each microbatch's share of each gradient.

    It also notices a user's layer whose operations vary from call to call.
    """

    def __init__(self, case: Setup, recorder: Recorder) -> None:
        self._case, self._recorder = case, recorder
        self._shares: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}
        self._calls: defaultdict[int, list[list[_Call]]] = defaultdict(list)

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._layers, self._parameters = layers, parameters
        self._state = python_state(self._case, layers) if self._case.own_model else {}

    def watching(self, index: int) -> AbstractContextManager[Any]:
        if not self._case.own_model:
            return nullcontext()
        self._calls[index].append([])
        return _CallLog(self._calls[index][-1])

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        if action == "forward" or not self._recorder.asked:
            return
        for name, parameter in self._parameters.items():
            # The user's layers may share a weight across chunks, so any pass may add to it.
            concerned = self._case.own_model or name.startswith(f"chunk{chunk + 1}.")
            if not concerned or (total := gradient_of(self._case, parameter)) is None:
                continue
            total = dense(total.detach()).flatten()
            total = total.to(torch.promote_types(total.dtype, torch.float32))
            if name not in self._shares:
                self._shares[name] = total.new_zeros(self._case.microbatches, len(total))
            self._shares[name][microbatch] += total - self._totals.get(name, 0)
            self._totals[name] = total.clone()

    def after_step(self) -> None:
        for name, shares in self._shares.items():
            self._recorder.add(name, "param_grad", shares, "shares")
        self._shares, self._totals = {}, {}
        varying = self._recorder.remarks.varying_python
        for index, calls in self._calls.items():
            if (layer := self._case.layer_names[index]) not in varying and (
                how := self._variation(calls)
            ):
                varying[layer] = how
            del calls[1:]

    def _variation(self, logs: list[list[_Call]]) -> str:
        """Describe where a layer's operations vary between calls, which a graph cannot replay."""
        first = logs[0]
        if (calls := next((calls for calls in logs if calls != first), None)) is None:
            return ""
        pairs = enumerate(zip(first, calls, strict=False))
        split = next((i for i, (a, b) in pairs if a != b), min(len(first), len(calls)))
        place = (calls if split < len(calls) else first)[split][0]
        moved = changed_names(self._state, python_state(self._case, self._layers))
        names = f", as {', '.join(moved)} changes" if moved else ""
        return f"its operations or their arguments vary from call to call at {place}{names}"


class _CallLog(TorchFunctionMode):
    """Logs the torch calls that the user's code makes and that a gradient flows through.

    TE's own calls are left out, because they vary for good reasons. So are calls without a
    gradient: building a table lazily or keeping a statistic does not show that the output is wrong.
    """

    def __init__(self, calls: list[_Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (isinstance(result, Tensor) and result.requires_grad):
            return result
        frame: FrameType | None = sys._getframe(1)
        while frame and _origin(frame.f_code.co_filename) == "torch":
            frame = frame.f_back
        if frame and _origin(frame.f_code.co_filename) == "user":
            numbers = tuple(a for a in (*args, *(kwargs or {}).values()) if isinstance(a, _PLAIN))
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self._calls.append((place, getattr(func, "__name__", ""), numbers))
        return result


@cache
def _origin(filename: str) -> str:
    """Return whose code a file is: "user", "torch", or "other" for another framework."""
    if not is_framework(filename):
        return "user"
    return "torch" if "torch" in Path(filename).parts else "other"


class _Overwrites(Observer):
    """Notices a `.grad` that changes between one accumulation and the next."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changed: dict[str, Tensor] = {}
        self._left: dict[str, Tensor] = {}
        self._is_idle = False

    def capturing(self, under_way: bool) -> None:
        self._is_idle = under_way

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._parameters = parameters
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._inspect, name))
                parameter.register_post_accumulate_grad_hook(partial(self._remember, name))

    def after_step(self) -> None:
        for name in list(self._left):
            self._inspect(name)
        flags = torch.stack(list(self._changed.values())).tolist() if self._changed else []
        self._recorder.remarks.overwritten |= {
            (self._recorder.step, name)
            for name, flag in zip(self._changed, flags, strict=True)
            if flag
        }
        self._changed = {}

    def _remember(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None and self._recorder.asked and not self._is_idle:
            self._left[name] = parameter.grad.clone()

    def _inspect(self, name: str, _: object = None) -> None:
        left, now = self._left.pop(name, None), self._parameters[name].grad
        if left is not None and now is not None:
            left, now = dense(left), dense(now)
            moved = ((left != now) & ~(left.isnan() & now.isnan())).any()
            self._changed[name] = moved | self._changed.get(name, False)
