"""A rank's parameters and buffers, under the names that they have in the whole model."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from ....core.limits import MAX_LAYERS
from ....record.live.tensors import Named, gradient_in, has_values, local, state_of

_GRADIENTS = ("main_grad", "decoupled_grad", "grad")
_PLACES_OF_SHARDS = "model_param_group_index_map"  # Only the distributed optimizer has it.
_LAYER = re.compile(r"(?:^|\.)decoder\.layers\.(\d+)")
_PREDICTION_LAYER = re.compile(r"(?:^|\.)mtp\.layers\.(\d+)")  # they follow the decoder


def parameters(chunks: Sequence[Module]) -> Named:
    """Return the trained parameters, in the order in which a backward pass reaches their layers.

    Megatron-FSDP swaps two tensors for each parameter in and out of the model. This returns the one
    that the optimizer trains, since the other has no gradient, and mostly no memory.
    """
    found = _named(chunks, lambda module: module.named_parameters(recurse=False))
    buffers = (getattr(chunk, "param_and_grad_buffer", None) for chunk in chunks)
    pairs = (pair for own in buffers for pair in getattr(own, "optimizer_named_parameters", ()))
    shards = {id(shard.orig_param): shard for _, shard in pairs}
    trained = [(n, shards.get(id(t), t)) for n, t in reversed(found.items()) if t.requires_grad]
    return dict(sorted(trained, key=lambda pair: -depth(pair[0])))


def buffers(chunks: Sequence[Module]) -> Named:
    """Return the buffers that a checkpoint holds, such as a router's bias. The rest are scratch."""

    def lasting(module: Module) -> Iterator[tuple[str, Tensor]]:
        own = module.named_buffers(recurse=False)
        return (pair for pair in own if pair[0] not in module._non_persistent_buffers_set)

    return {name: local(buffer) for name, buffer in _named(chunks, lasting).items()}


def modules(chunks: Sequence[Module]) -> list[tuple[str, Module]]:
    """Return the modules of all chunks. Those outside the layers may share their names."""
    return [pair for chunk in chunks for pair in _modules(chunk)]


def depth(name: str) -> int:
    """Return the position of a parameter's layer, counted from 1, or 0 outside the layers.

    The output layer gets 0 too, because a tied one is wrong whenever the embedding is.
    """
    if found := _PREDICTION_LAYER.search(name):
        return MAX_LAYERS + int(found[1]) + 1
    return int(found[1]) + 1 if (found := _LAYER.search(name)) else 0


def gradients(named: Named) -> dict[str, Tensor | None]:
    """Return each parameter's gradient, from whichever attribute Megatron keeps it in."""
    return {name: gradient_in(_GRADIENTS, parameter) for name, parameter in named.items()}


def weights(optimizer: Any, named: Named) -> Named:
    """Return the optimizer's copies of the weights, or this rank's shards of them.

    The model's copies may be gathered only during the next forward pass. An error in them shows in
    that pass's results. A weight of which FSDP leaves this rank no part is left out.
    """
    own = {name: local(tensor) for name, tensor in _main_copies(optimizer, named).items()}
    return {name: tensor for name, tensor in own.items() if has_values(tensor)}


def optimizer_state(optimizer: Any, named: Named) -> Named:
    """Return the state of the torch optimizers inside Megatron's, by the parameters they train."""
    owned = _main_copies(optimizer, named)
    found: Named = {}
    for number, wrapper in enumerate(_wrappers(optimizer), 1):
        for name, tensor in state_of([getattr(wrapper, "optimizer", None)], owned).items():
            found[f"{name} of optimizer {number}" if name in found else name] = local(tensor)
    return found


def _wrappers(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "chained_optimizers", [optimizer]))


def _main_copies(optimizer: Any, named: Named) -> Named:
    """Return the tensor that the optimizer updates for each parameter, if this rank has a part."""
    wrappers = [w for w in _wrappers(optimizer) if getattr(w, "optimizer", None) is not None]
    if wrappers and all(hasattr(wrapper, _PLACES_OF_SHARDS) for wrapper in wrappers):
        shards = {
            id(weight): wrapper.optimizer.param_groups[group]["params"][index]
            for wrapper in wrappers
            for weight, (group, index) in getattr(wrapper, _PLACES_OF_SHARDS).items()
        }
        copies = {name: shards.get(id(weight)) for name, weight in named.items()}
    else:
        copies = {name: getattr(weight, "main_param", weight) for name, weight in named.items()}
    return {name: copy for name, copy in copies.items() if copy is not None} or named


def _named(
    chunks: Sequence[Module], members: Callable[[Module], Iterator[tuple[str, Tensor]]]
) -> Named:
    names: dict[Tensor, str] = {}
    for number, chunk in enumerate(chunks, 1):
        earlier = set(names.values())
        for path, module in _modules(chunk):
            for own, tensor in members(module):
                name = f"{path}.{own}".lstrip(".")
                names.setdefault(tensor, f"{name} of chunk {number}" if name in earlier else name)
    return {name: tensor for tensor, name in names.items()}


def _modules(chunk: Module) -> Iterator[tuple[str, Module]]:
    """Yield a chunk's modules, with the layers numbered across all chunks as in a checkpoint."""
    while isinstance(inner := chunk._modules.get("module"), Module):
        chunk = inner
    renamed: dict[str, str] = {}
    for path, module in chunk.named_modules():
        if (found := _LAYER.search(path)) and found.end() == len(path):
            number = getattr(module, "layer_number", int(found[1]) + 1)
            renamed[path] = f"{path[: found.start(1)]}{number - 1}"
        yield renamed[path[: found.end()]] + path[found.end() :] if found else path, module
