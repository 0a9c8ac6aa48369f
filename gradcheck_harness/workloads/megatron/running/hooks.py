"""Recording around Megatron's `train_step` and `evaluate`, which all its releases have."""

import inspect
import os
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import Generator, Tensor
from torch.nn import Module

from ....core.failure import TensorKind
from ....record.live.graphs import Graphs
from ....record.live.imports import patch_on_import
from ....record.live.link import Link
from ....record.live.probing import ProgramProbes
from ....record.live.steps import Steps
from ....record.live.tensors import Named
from ....record.recorder import Key, Role, Snapshot
from . import tensors

_FORWARD = "forward_step_func"


class RandomStates:
    """Notes a checksum of the random states for each step, and reseeds them if the run asks."""

    def __init__(self, link: Link) -> None:
        self._link, self._count = link, 0
        self._seeds: dict[str, int] = {}

    def begin_step(self) -> None:
        """Note the states at the start of a step, before a capture in it can shift the stream."""
        self._link.remarks.random_states.append(0)
        self.note()

    def note(self) -> None:
        """Add the states to this step's checksum, after reseeding them if the run asks for that.

        New seeds are derived from Megatron's own, so ranks that must draw the same numbers still
        do.
        """
        remarks, self._count = self._link.remarks, self._count + 1
        own, tracked = {"host": torch.default_generator}, _tracked()
        if torch.cuda.is_initialized():
            own["device"] = torch.cuda.default_generators[torch.cuda.current_device()]
        digest = remarks.random_states[-1]
        for name, state in (own | tracked).items():
            generator = state if isinstance(state, Generator) else _holding(state)
            first = self._seeds.setdefault(name, generator.initial_seed())
            if self._link.order.request.reseed:
                generator.manual_seed(zlib.crc32(repr((first, self._count)).encode()))
                if isinstance(state, Tensor):
                    state.copy_(generator.get_state())
            digest = zlib.crc32(bytes(generator.get_state().tolist()), digest)
        remarks.random_states[-1] = digest
        remarks.graph_safe_tracker = any(isinstance(s, Generator) for s in tracked.values())


def _tracked() -> dict[str, Generator | Tensor]:
    """Return the states in Megatron's tracker: generators if it is graph-safe, else tensors."""
    random = sys.modules.get("megatron.core.tensor_parallel.random")
    return dict(random.get_cuda_rng_tracker().get_states()) if random else {}


def _holding(state: Tensor) -> Generator:
    return Generator("cuda" if torch.cuda.is_initialized() else "cpu").set_state(state)


class TrainingHooks:
    """Records each step's gradients, weights, state and losses, once Megatron is imported."""

    def __init__(self, link: Link, scales_loss: bool, shifts_within_steps: bool) -> None:
        self._link, self._graphs = link, Graphs(link)
        self._steps = Steps(link, self._graphs)
        self._role: Role = "scaled" if scales_loss else "value"
        self._random, self._shifts_within_steps = RandomStates(link), shifts_within_steps
        self._chunks: Sequence[Module] = ()
        self._probes = None
        if probing := link.order.request.probing:
            self._probes = ProgramProbes(
                link, self._graphs, probing, self._probed_step, self._names
            )
            self._probes.cover_optimizers()
            self._graphs.onlookers.append(self._probes)
        patch_on_import(
            "Megatron's steps",
            {
                "train_step": lambda real: wraps(real)(partial(self._train, real)),
                "evaluate": lambda real: wraps(real)(partial(self._evaluate, real)),
            },
        )

    def _probed_step(self) -> int:
        """Return the step, or -1 before the first, so that Megatron's set-up is not probed."""
        return self._link.recorder.step if self._chunks else -1

    def _names(self) -> tuple[list[tuple[str, Module]], Named]:
        return tensors.modules(self._chunks), tensors.parameters(self._chunks)

    def _train(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(train_step).bind(*args, **kwargs)
        chunks, optimizer = call.arguments["model"], call.arguments["optimizer"]
        if self._shifts_within_steps:
            call.arguments[_FORWARD] = partial(self._forward, call.arguments[_FORWARD])
        link, step = self._link, self._link.recorder.step
        self._chunks = chunks
        if self._probes:
            self._probes.between_passes()
        self._steps.announce(step - 1)
        self._random.begin_step()
        if step == 1:
            self._take(tensors.weights(optimizer, tensors.parameters(chunks)), "weight", "start")
        self._graphs.new_replays.clear()  # Replays in an evaluation prove nothing about gradients.
        with mock.patch.object(optimizer, "step", partial(self._update, chunks, optimizer.step)):
            result = train_step(*call.args, **call.kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Megatron's own logging is about to do the same.
        named = tensors.parameters(chunks)
        self._take(tensors.weights(optimizer, named), "weight")
        self._take(tensors.optimizer_state(optimizer, named), "state", "optimizer")
        self._take(tensors.buffers(chunks), "state", "attribute")
        self._take_losses(result[0], "")
        if self._probes and result[0]:
            link.remarks.losses[step] = float(next(iter(result[0].values())))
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
