"""Observers that gather evidence for the cause when a failing case is run again.

They are never used for a case that passes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....record.recorder import Recorder, dense
from .gradients import gradient_of
from .layers import Parameters
from .observer import Observer
from .setup import Setup


def evidence_for(case: Setup, recorder: Recorder) -> Observer | None:
    """Return the observer that answers the recorder's question, if one does."""
    if recorder.question == "shares":
        return _Shares(case, recorder)
    return _Overwrites(recorder) if recorder.question == "overwrites" else None


class _Shares(Observer):
    """Records each microbatch's share of each gradient."""

    def __init__(self, case: Setup, recorder: Recorder) -> None:
        self._case, self._recorder = case, recorder
        self._shares: dict[str, Tensor] = {}
        self._totals: dict[str, Tensor] = {}

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._parameters = parameters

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


class _Overwrites(Observer):
    """Notices a gradient that changes while nothing should write to it.

    A `.grad` must not change between one accumulation and the next. A gradient that a graph has
    returned must not change before it is accumulated. It does change if autograd first adds to
    another parameter's `.grad` that aliases the same memory.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._changed: dict[str, Tensor] = {}
        self._left: dict[str, Tensor] = {}
        self._returned: dict[str, tuple[Tensor, Tensor]] = {}  # the memory, and a copy of it
        self._being_compared: list[Tensor] = []
        """The copies that the device may still have to read.

        A copy is made on the stream of the backward pass, and compared on the stream that
        accumulates. If it were freed at once, the backward pass could reuse its memory too early.
        """
        self._is_idle = False

    def capturing(self, under_way: bool) -> None:
        self._is_idle = under_way

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._inspect, name))
                parameter.register_post_accumulate_grad_hook(partial(self._remember, name))

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None:
        if not self._recorder.asked:
            return
        for node in {t.grad_fn for t in results if isinstance(t, Tensor) and t.grad_fn}:
            leaves = [getattr(following, "variable", None) for following, _ in node.next_functions]
            names = [self._names.get(id(leaf)) for leaf in leaves]
            node.register_hook(partial(self._remember_returned, names))

    def after_step(self) -> None:
        for name in list(self._left):
            self._inspect(name)
        flags = torch.stack(list(self._changed.values())).tolist() if self._changed else []
        self._recorder.remarks.overwritten |= {
            (self._recorder.step, name)
            for name, flag in zip(self._changed, flags, strict=True)
            if flag
        }
        self._changed, self._being_compared = {}, []

    def _remember(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None and self._recorder.asked and not self._is_idle:
            self._left[name] = parameter.grad.clone()

    def _remember_returned(
        self, names: list[str | None], gradients: Sequence[Tensor | None], _: object
    ) -> None:
        for name, gradient in zip(names, gradients, strict=True):
            if name and gradient is not None:
                # Holding the tensor itself would stop autograd from adopting it as `.grad`.
                self._returned[name] = gradient.detach(), gradient.clone()

    def _inspect(self, name: str, _: object = None) -> None:
        left, now = self._left.pop(name, None), self._parameters[name].grad
        if left is not None and now is not None:
            self._compare(name, left, now)
        if name in self._returned:
            memory, copy = self._returned.pop(name)
            self._compare(name, memory, copy)
            self._being_compared.append(copy)

    def _compare(self, name: str, one: Tensor, other: Tensor) -> None:
        one, other = dense(one), dense(other)
        moved = ((one != other) & ~(one.isnan() & other.isnan())).any()
        self._changed[name] = moved | self._changed.get(name, False)
