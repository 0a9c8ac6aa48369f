"""What is observed when a failing case runs again. Passing cases never come here."""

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

from ...judge.exceptions import is_framework
from ...judge.recorder import Recorder
from .gradients import gradient_of
from .layers import Parameters, named_modules
from .setup import Setup

_PLAIN = (bool, int, float, str)
_Call = tuple[str, str, tuple[Any, ...]]  # the line, the operation, and its Python numbers


class Observer:
    """Looks on, to answer the recorder's question. This one does nothing."""

    def attach(self, layers: list[Any], parameters: Parameters) -> None: ...

    def watching(self, index: int) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None: ...

    def after_step(self) -> None: ...


def observer_for(case: Setup, recorder: Recorder) -> Observer:
    if recorder.question == "shares":
        return _Shares(case, recorder)
    return _Overwrites(recorder) if recorder.question == "overwrites" else Observer()


class _Shares(Observer):
    """Each microbatch's share of each gradient, and whether an own layer always does the same."""

    def __init__(self, case: Setup, recorder: Recorder) -> None:
        self._case, self._recorder = case, recorder
        self._shares: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}
        self._calls: defaultdict[int, list[list[_Call]]] = defaultdict(list)

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._layers, self._parameters = layers, parameters
        self._attributes = self._plain_attributes()

    def watching(self, index: int) -> AbstractContextManager[Any]:
        if not self._case.own_model or self._recorder.remarks.varying_python:
            return nullcontext()
        self._calls[index].append([])
        return _CallLog(self._calls[index][-1])

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        if action == "forward" or not self._recorder.asked:
            return
        for name, parameter in self._parameters.items():
            # A weight tied across chunks gains from the passes of each, so all are looked at.
            concerned = self._case.own_model or name.startswith(f"chunk{chunk + 1}.")
            if not concerned or (total := gradient_of(self._case, parameter)) is None:
                continue
            total = total.detach().to_dense().flatten()
            total = total.to(torch.promote_types(total.dtype, torch.float32))
            if name not in self._shares:
                self._shares[name] = total.new_zeros(self._case.microbatches, len(total))
            self._shares[name][microbatch] += total - self._totals.get(name, 0)
            self._totals[name] = total.clone()

    def after_step(self) -> None:
        for name, shares in self._shares.items():
            self._recorder.add(name, "param_grad", shares, "shares")
        self._shares, self._totals = {}, {}
        remarks = self._recorder.remarks
        remarks.varying_python = remarks.varying_python or self._variation()
        for calls in self._calls.values():
            del calls[1:]

    def _variation(self) -> str:
        """Say where an own layer's operations change from call to call, which a graph's cannot."""
        for first, *later in self._calls.values():
            for calls in later:
                if calls == first:
                    continue
                pairs = enumerate(zip(first, calls, strict=False))
                split = next((i for i, (a, b) in pairs if a != b), min(len(first), len(calls)))
                place = (calls if split < len(calls) else first)[split][0]
                now = self._plain_attributes()
                moved = {key[1] for key, value in now.items() if self._attributes.get(key) != value}
                names = f", as self.{', self.'.join(sorted(moved))} changes" if moved else ""
                return f"its operations or their arguments vary from call to call at {place}{names}"
        return ""

    def _plain_attributes(self) -> dict[tuple[str, str], object]:
        return {
            (prefix, name): value
            for prefix, module in named_modules(self._case, self._layers)
            if not type(module).__module__.startswith(("torch.", "transformer_engine."))
            for name, value in vars(module).items()
            if isinstance(value, _PLAIN)
        }


class _CallLog(TorchFunctionMode):
    """Logs the torch calls that the user's code makes. TE's own vary for good reasons."""

    def __init__(self, calls: list[_Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame and _origin(frame.f_code.co_filename) == "torch":
            frame = frame.f_back
        if frame and _origin(frame.f_code.co_filename) == "user":
            numbers = tuple(a for a in (*args, *(kwargs or {}).values()) if isinstance(a, _PLAIN))
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self._calls.append((place, getattr(func, "__name__", ""), numbers))
        return func(*args, **(kwargs or {}))


@cache
def _origin(filename: str) -> str:
    if not is_framework(filename):
        return "user"
    return "torch" if "torch" in Path(filename).parts else "other"


class _Overwrites(Observer):
    """Notices a `.grad` that changes between one accumulation and the next."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changed: dict[str, Tensor] = {}
        self._left: dict[str, Tensor] = {}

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
        if parameter.grad is not None and self._recorder.asked:
            self._left[name] = parameter.grad.clone()

    def _inspect(self, name: str, _: object = None) -> None:
        left, now = self._left.pop(name, None), self._parameters[name].grad
        if left is not None and now is not None:
            moved = ((left != now) & ~(left.isnan() & now.isnan())).any()
            self._changed[name] = moved | self._changed.get(name, False)
