"""Building the layers of one run, and naming their parameters."""

import random
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from ....devices.emulation import streams
from . import checks, te_layers, torch_layers
from .feed import constant_keywords
from .setup import Setup, layer_spec

Modules = list[tuple[str, torch.nn.Module]]
Parameters = dict[str, Any]
"""Parameters by full name. A shared weight appears once, and TE's empty ones are left out."""


def build_stack(case: Setup) -> tuple[list[Any], Parameters]:
    """Seed the generators, and return new layers and their parameters by name."""
    # Nothing seeds again later, so the runs differ if capture fails to restore the random state.
    torch.default_generator.manual_seed(case.seed)
    if case.device == "cuda":
        torch.cuda.manual_seed(case.seed)
    if case.own_model:
        random.seed(case.seed)
        numpy.random.seed(case.seed)
    cores = [build_layer(case, index) for index in range(case.total_layers)]
    checks.check_layers(case, cores)
    if case.makes_keywords:
        for index, core in enumerate(cores):
            # TE takes only tensors as keywords, so the others are bound before capture.
            if constants := constant_keywords(case, index):
                core.forward = partial(core.forward, **constants)
    parameters = {
        name: parameter
        for core, prefix in zip(cores, case.layer_names, strict=True)
        for name, parameter in core.named_parameters(prefix)
        if parameter.numel()
    }
    if case.own_model:
        first_names = {parameter: name for name, parameter in reversed(parameters.items())}
        parameters = {name: p for name, p in parameters.items() if first_names[p] == name}
    if case.frozen:
        last = [p for name, p in parameters.items() if name.startswith(case.layer_names[-1] + ".")]
        checks.check_freezable(last)
        last[0].requires_grad_(False)
    if case.wraps_layers:
        cores = [WrappedLayer(case, core) for core in cores]
    if case.rng_tracker:
        dropout = (
            te_layers.tracked_dropout(case)
            if case.device == "cuda"
            else torch_layers.tracked_dropout(case)
        )
        for layer in cores:
            layer.tracked_dropout = dropout
    return cores, parameters


def build_layer(case: Setup, index: int) -> Any:
    """Build one layer."""
    if case.own_model:
        with ZerosForEmpty():
            return case.factory(layer_spec(case, index))
    return te_layers.build(case) if case.device == "cuda" else torch_layers.build(case)


class ZerosForEmpty(torch.overrides.TorchFunctionMode):
    """Makes `torch.empty` and its variants return zeros.

    Otherwise a workspace that nothing has written yet would differ between any two runs.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty):
            result.data.zero_()
        return result


def after_capture(case: Setup, layers: list[Any]) -> None:
    """Call the factory's after_capture on each layer."""
    if case.has_after_capture:
        for index, layer in enumerate(layers):
            case.factory.after_capture(
                layer_spec(case, index), layer.core if case.wraps_layers else layer
            )


def between_steps(case: Setup, layers: list[Any], step: int) -> None:
    """Call the factory's between_steps on each layer."""
    if case.has_between_steps:
        for index, layer in enumerate(layers):
            case.factory.between_steps(
                layer_spec(case, index), layer.core if case.wraps_layers else layer, step
            )


class WrappedLayer(torch.nn.Module):
    """A layer with the extras that the case asks for around it, such as dropout or a checkpoint."""

    tracked_dropout: Any

    def __init__(self, case: Setup, core: torch.nn.Module) -> None:
        super().__init__()
        self.case = case
        self.core = core
        if case.capture_hooks != "none":
            self.factors = {"forward": 1, "backward": 1, "passes without hook": 0}
        if case.replay_on == "event":
            self.event: Any = (
                torch.cuda.Event(external=True) if case.device == "cuda" else streams.Event()
            )

    def forward(self, *args: Tensor, **kwargs: Any) -> Any:
        """Call the inner layer, and apply the extras."""
        case = self.case
        if case.replay_on == "event" and torch.is_grad_enabled():
            # This view is the first autograd node of the layer, so its backward runs last.
            args = (args[0].view_as(args[0]),)
            args[0].register_hook(lambda _: self.event.record())
        if not case.recompute:
            output = self.core(*args, **kwargs)
        elif case.device == "cuda":
            output = te_layers.checkpoint(case, self.core, *args, **kwargs)
        else:
            output = torch_layers.checkpoint(self.core, *args, **kwargs)
        if case.dropout_after_layer:
            output = torch.nn.functional.dropout(output, case.dropout, self.training)
        if case.rng_tracker and self.training:
            output = self.tracked_dropout(output)
        if case.undoes_autocast:
            output = output.float()
        if case.capture_hooks != "none":

            def scaled(direction: str, tensor: Tensor) -> Any:
                # Count the wrong factors, because the outputs of a warm-up pass are discarded.
                if case.capture_hooks == "layers":
                    self.factors["passes without hook"] += self.factors[direction] != 1
                return tensor * self.factors[direction]

            output = scaled("forward", output)
            if output.requires_grad:
                output.register_hook(partial(scaled, "backward"))
        if case.outputs != "single":
            output = output, output.tanh().mean(-1) if case.outputs == "pair" else None
        if case.replay_on == "event":
            self.event.record()
        return output


def named_modules(case: Setup, layers: list[Any]) -> Modules:
    """Return every module with its name. A wrapper adds nothing to the names."""
    return [
        pair
        for layer, name in zip(layers, case.layer_names, strict=True)
        for pair in (layer.core if case.wraps_layers else layer).named_modules(prefix=name)
    ]
