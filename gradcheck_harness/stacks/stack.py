"""A stack of layers, built for one run of one case."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..cases.case import Case
from ..errors import Unsupported, UsageError
from .own import load_factory
from .spec import LayerSpec, layer_specs

if TYPE_CHECKING:
    from ..engines.engine import Engine

_STACK_OF = WeakIdKeyDictionary()  # which stack each own parameter was built for


@dataclass(frozen=True)
class Layer:
    name: str
    spec: LayerSpec
    core: nn.Module
    """What the factory returned. Tensors are named after it."""
    module: nn.Module
    """What is called and graphed: the core itself, unless an axis asks for something around it."""

    @cached_property
    def submodules(self) -> list[tuple[str, nn.Module]]:
        return list(self.core.named_modules(prefix=self.name))

    def delayed_modules(self) -> list[Any]:
        modules: list[Any] = [module for _, module in self.submodules]
        return [m for m in modules if hasattr(m, "need_backward_dw") and m.need_backward_dw()]

    def weight_gradients(self) -> None:
        for module in self.delayed_modules():
            module.backward_dw()


class Stack:
    def __init__(self, case: Case, engine: "Engine") -> None:
        self.layers: list[Layer] = []
        self.chunks: list[list[Layer]] = [[] for _ in range(case.chunks)]
        self.parameters: dict[str, nn.Parameter] = {}
        """By full name. A weight that layers share stands once, and TE's empty ones not at all."""
        self.owners: dict[str, Layer] = {}
        seen, token = set(), object()
        for spec in layer_specs(case, engine.dtype(case), engine.device):
            chunk = self.chunks[spec.chunk]
            core = _own_layer(case, spec, token) if case.own_model else engine.build(case, spec)
            name = f"chunk{spec.chunk + 1}.layer{len(chunk) + 1}"
            layer = Layer(name, spec, core, _dressed(core, case, engine))
            self.layers.append(layer)
            chunk.append(layer)
            for full_name, parameter in core.named_parameters(prefix=name):
                if parameter.numel() and id(parameter) not in seen:
                    seen.add(id(parameter))
                    self.parameters[full_name], self.owners[full_name] = parameter, layer
        if case.frozen:
            last = [name for name, owner in self.owners.items() if owner is self.layers[-1]]
            if not last:
                raise Unsupported("the last layer has no parameter to freeze")
            self.parameters[last[0]].requires_grad_(False)
        if case.delay_wgrad != "none" and not all(layer.delayed_modules() for layer in self.layers):
            raise Unsupported("a layer delays no weight gradient; pass spec.delay_wgrad_compute on")

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in (pair for layer in self.layers for pair in layer.submodules):
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.numel():
                    yield f"{prefix}.{name}", buffer


def _own_layer(case: Case, spec: LayerSpec, stack_token: object) -> nn.Module:
    layer = load_factory(case.model)(spec)
    if not isinstance(layer, nn.Module):
        raise UsageError(
            f"{case.model} returned {type(layer).__name__}. It must return a torch.nn.Module."
        )
    for name, parameter in layer.named_parameters():
        if parameter.numel() and parameter.device.type != spec.device.type:
            raise UsageError(
                f"{case.model} put {name} on {parameter.device}. Build it on spec.device."
            )
        if _STACK_OF.setdefault(parameter, stack_token) is not stack_token:
            raise UsageError(
                f"{case.model} returned the parameter {name} of an earlier stack, so the two runs "
                "would share weights. Build new modules, starting afresh at spec.index 0."
            )
    return layer


def _dressed(core: nn.Module, case: Case, engine: "Engine") -> nn.Module:
    dropout = case.dropout_after_layer
    if not dropout and not case.recompute and case.outputs == "single":
        return core
    return Dressed(core, dropout, case.outputs, engine.checkpoint if case.recompute else None)


class Dressed(nn.Module):
    """A layer with the dropout, checkpoint or second output that the case asks for."""

    def __init__(
        self, core: nn.Module, dropout: float, outputs: str, checkpoint: Callable[..., Any] | None
    ) -> None:
        super().__init__()
        self.core, self.dropout, self.outputs, self.checkpoint = core, dropout, outputs, checkpoint

    def forward(self, *args: Tensor, **kwargs: Any) -> Any:
        if self.checkpoint:
            output = self.checkpoint(self.core, *args, **kwargs)
        else:
            output = self.core(*args, **kwargs)
        if self.dropout:
            output = functional.dropout(output, self.dropout)
        if self.outputs == "pair":
            return output, output.tanh().mean(-1)
        return (output, None) if self.outputs == "with_none" else output
