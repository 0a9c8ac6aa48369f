"""Recording around Megatron's `train_step` and `evaluate`, which all its releases have."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ....core.failure import TensorKind
from ....record.live.graphs import Graphs
from ....record.live.imports import patch_on_import
from ....record.live.link import Link
from ....record.live.steps import Steps
from ....record.recorder import Key, Role, Snapshot
from . import tensors
from .random_states import RandomStates

_FORWARD = "forward_step_func"


class TrainingHooks:
    """Records each step's gradients, weights, state and losses, once Megatron is imported."""

    def __init__(self, link: Link, scales_loss: bool, shifts_within_steps: bool) -> None:
        self._link, self._graphs = link, Graphs(link)
        self._steps = Steps(link, self._graphs)
        self._role: Role = "scaled" if scales_loss else "value"
        self._random, self._shifts_within_steps = RandomStates(link), shifts_within_steps
        patch_on_import(
            "Megatron's steps",
            {
                "train_step": lambda real: wraps(real)(partial(self._train, real)),
                "evaluate": lambda real: wraps(real)(partial(self._evaluate, real)),
            },
        )

    def _train(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(train_step).bind(*args, **kwargs)
        chunks, optimizer = call.arguments["model"], call.arguments["optimizer"]
        if self._shifts_within_steps:
            call.arguments[_FORWARD] = partial(self._forward, call.arguments[_FORWARD])
        link, step = self._link, self._link.recorder.step
        self._steps.announce(step - 1)
        self._random.begin_step()
        if step == 1:
            self._take(tensors.weights(tensors.parameters(chunks)), "weight", "start")
        self._graphs.new_replays.clear()  # Replays in an evaluation prove nothing about gradients.
        with mock.patch.object(optimizer, "step", partial(self._update, chunks, optimizer.step)):
            result = train_step(*call.args, **call.kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Megatron's own logging is about to do the same.
        self._take(tensors.weights(tensors.parameters(chunks)), "weight")
        state = tensors.optimizer_state(optimizer, tensors.parameters(chunks))
        self._take(state, "state", "optimizer")
        self._take(tensors.buffers(chunks), "state", "attribute")
        self._take_losses(result[0], "")
        self._steps.end()
        if step == link.order.request.last_step:
            self._steps.finish(at_limit=True)
            os._exit(0)  # with a pipeline, Megatron's orderly exit can hang
        return result

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._random.note()
        return forward(*args, **kwargs)

    def _update(self, chunks: Any, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record the gradients, which are final here and not yet clipped, and run the optimizer."""
        named = tensors.parameters(chunks)
        self._take(tensors.gradients(named), "param_grad", self._role)
        self._link.remarks.depths = {name: tensors.depth(name) for name in named}
        self._steps.note_update()
        return update(*args, **kwargs)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an evaluation, and record its losses as part of the next step."""
        result = evaluate(*args, **kwargs)
        self._take_losses(result[0] or {}, "validation ")
        return result

    def _take_losses(self, losses: Mapping[str, Any], prefix: str) -> None:
        self._take(
            {prefix + name: torch.as_tensor(v).detach() for name, v in losses.items()}, "output"
        )

    def _take(
        self, named: Mapping[str, Tensor | None], kind: TensorKind, role: Role = "value"
    ) -> None:
        recorder = self._link.recorder
        keyed = {Key(name, kind, recorder.rank, role): tensor for name, tensor in named.items()}
        self._steps.add([Snapshot.take(keyed, self._link.keeps, in_graph=False)])
