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

from ..cases.case import Case
from ..cases.schedules import Pass
from ..check.exceptions import is_framework
from ..check.runs import run_graphed
from ..check.trace import Trace
from ..check.train import Observer, Training
from ..engines.engine import Engine
from ..engines.sources import GraphSource
from ..stacks.stack import Layer

_PLAIN = (bool, int, float, str)
_Call = tuple[str, str, tuple[Any, ...]]  # the line, the operation, and its Python numbers


class EagerEvidence(Observer):
    """Each microbatch's share of each gradient, and whether an own layer always does the same."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._shares: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self._totals: dict[str, Tensor] = {}
        self._calls: defaultdict[str, list[list[_Call]]] = defaultdict(list)

    def attach(self, training: Training) -> None:
        self._training = training
        self._attributes = self._plain_attributes()

    def watching(self, layer: Layer) -> AbstractContextManager[Any]:
        if not self._case.own_model:
            return nullcontext()
        self._calls[layer.name].append([])
        return _CallLog(self._calls[layer.name][-1])

    def after_pass(self, step: int, done: Pass) -> None:
        if done.action == "forward":
            return
        for name in self._training.stack.parameters:
            # A weight tied across chunks gains from the passes of each, so all are looked at.
            owner = self._training.stack.owners[name].spec.chunk
            total = self._training.gradients.read(name)
            if total is None or (owner != done.chunk and not self._case.own_model):
                continue
            total = total.detach().flatten().to(torch.promote_types(total.dtype, torch.float32))
            if name not in self._shares[step]:
                self._shares[step][name] = total.new_zeros(self._case.microbatches, len(total))
            self._shares[step][name][done.microbatch] += total - self._totals.get(name, 0)
            self._totals[name] = total.clone()

    def after_step(self, step: int) -> None:
        self._totals.clear()

    def shares(self, step: int, name: str) -> Tensor | None:
        """Return a row per microbatch, which sum to the eager gradient."""
        if (found := self._shares[step].get(name)) is not None:
            found = self._shares[step][name] = found.cpu()
        return found

    def varying_python(self) -> str | None:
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
        return None

    def _plain_attributes(self) -> dict[tuple[str, str], object]:
        return {
            (prefix, name): value
            for layer in self._training.stack.layers
            for prefix, module in layer.submodules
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


class _GradientWatch(Observer):
    """Notices a `.grad` that changes between one accumulation and the next."""

    def __init__(self) -> None:
        self.changed: dict[tuple[int, str], Tensor] = {}
        self._left: dict[str, Tensor] = {}
        self._step = 1

    def attach(self, training: Training) -> None:
        self._parameters = training.stack.parameters
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._inspect, name))
                parameter.register_post_accumulate_grad_hook(partial(self._remember, name))

    def after_step(self, step: int) -> None:
        for name in list(self._left):
            self._inspect(name)
        self._step = step + 1

    def _remember(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._left[name] = parameter.grad.clone()

    def _inspect(self, name: str, _: object = None) -> None:
        left, now = self._left.pop(name, None), self._parameters[name].grad
        if left is not None and now is not None:
            moved = ((left != now) & ~(left.isnan() & now.isnan())).any()
            self.changed[self._step, name] = moved | self.changed.get((self._step, name), False)


def overwritten_gradients(
    case: Case, engine: Engine, source: GraphSource, eager: Trace
) -> set[tuple[int, str]]:
    """Run graphed again, and return the steps and gradients that changed behind autograd's back."""
    watch = _GradientWatch()
    run_graphed(case, engine, source, eager, watch)
    flags = torch.stack(list(watch.changed.values())).tolist() if watch.changed else []
    return {key for key, flag in zip(watch.changed, flags, strict=True) if flag}
