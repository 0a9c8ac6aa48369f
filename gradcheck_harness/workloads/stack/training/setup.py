"""A case together with its device, and the values that the training loop derives from them."""

from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise

import torch

from ....devices.engine import DTYPES
from ....devices.machine import DEFAULT_DTYPES
from .. import schedules
from ..case import StackCase
from ..layer_spec import LayerSpec
from .own import Factory, load_factory


@dataclass(frozen=True)
class Setup(StackCase):
    """A case on a device. In a reproducer, its fields and properties become constants."""

    device: str = "cpu"

    @classmethod
    def of(cls, case: StackCase, device: str) -> "Setup":
        """Return the case on this kind of device."""
        return cls(
            **{field.name: getattr(case, field.name) for field in fields(StackCase)}, device=device
        )

    @cached_property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of parameters and activations, with `auto` resolved for the device."""
        return DTYPES[DEFAULT_DTYPES[self.device] if self.dtype == "auto" else self.dtype]

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the activations: sequence, batch, hidden."""
        return self.seq_len, self.batch_size, self.hidden_size

    @cached_property
    def passes(self) -> list[schedules.Pass]:
        """The passes of one step, in the order in which they run."""
        return schedules.passes(self.pass_order())

    @cached_property
    def chunk_layers(self) -> list[dict[int, str]]:
        """For each chunk, its layers' names by their index in the whole stack."""
        starts = accumulate(self.layers_per_chunk, initial=0)
        return [
            {index: f"chunk{chunk}.layer{index - start + 1}" for index in range(start, end)}
            for chunk, (start, end) in enumerate(pairwise(starts), 1)
        ]

    @cached_property
    def layer_chunks(self) -> list[int]:
        """For each layer, the index of the chunk that holds it."""
        return [chunk for chunk, layers in enumerate(self.chunk_layers) for _ in layers]

    @cached_property
    def layer_names(self) -> list[str]:
        """The name of each layer, such as `chunk1.layer2`."""
        return [name for layers in self.chunk_layers for name in layers.values()]

    @cached_property
    def capture_steps(self) -> tuple[int, ...]:
        """The steps before which graphs are captured."""
        return tuple(range(self.eager_steps + 1, self.last_capture + 1))

    @cached_property
    def captures_midway(self) -> bool:
        """Whether a capture happens after training has begun."""
        return self.last_capture > 1

    @cached_property
    def slots(self) -> list[tuple[int, int]]:
        """The layer and microbatch of each graph, in the order of TE's samples."""
        microbatches = range(1 if self.shared else self.microbatches)
        return [
            (index, m) for layers in self.chunk_layers for m in microbatches for index in layers
        ]

    @cached_property
    def quantized_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it runs under the FP8 or FP4 recipe."""
        edges = (0, self.total_layers - 1) if self.first_last_bf16 else ()
        return tuple(self.quantized and i not in edges for i in range(self.total_layers))

    @cached_property
    def fused_accumulation(self) -> bool:
        """Whether TE's layers add their weight gradients directly to `main_grad`."""
        return self.grads == "main_grad" and self.fuse_wgrad

    @cached_property
    def dropout_after_layer(self) -> float:
        """The probability of the dropout that the harness applies to each layer's output.

        It is 0 for the transformer and for the user's layers, which apply dropout themselves.
        """
        return 0.0 if self.model == "transformer" or self.own_model else self.dropout

    @cached_property
    def wraps_layers(self) -> bool:
        """Whether the case needs a `WrappedLayer` around each layer."""
        extras = self.dropout_after_layer, self.recompute, self.rng_tracker, self.undoes_autocast
        return (
            any(extras)
            or self.outputs != "single"
            or self.capture_hooks != "none"
            or self.replay_on == "event"
        )

    @cached_property
    def undoes_autocast(self) -> bool:
        """Whether outputs are cast back to fp32 after `torch.autocast`.

        A built-in layer must return the dtype that it takes, because the samples have that dtype.
        """
        return self.torch_autocast and not self.own_model

    @cached_property
    def several_outputs(self) -> bool:
        """Whether a layer may return more than one value."""
        return self.own_model or self.outputs != "single"

    @cached_property
    def expert_splits(self) -> list[int]:
        """The token counts of the grouped model's two experts: uneven, but valid for the recipe."""
        tokens, block = self.seq_len * self.batch_size, self.expert_block
        first = tokens // (4 * block) * block or (block if self.quantized else tokens // 2)
        return [first, tokens - first]

    @cached_property
    def factory(self) -> Factory:
        """The user's layer factory, which is loaded on first use."""
        return load_factory(self.model)

    def _factory_has(self, name: str) -> bool:
        return self.own_model and getattr(self.factory, name, None) is not None

    @cached_property
    def makes_inputs(self) -> bool:
        """Whether the user's factory has `make_inputs`."""
        return self._factory_has("make_inputs")

    @cached_property
    def makes_keywords(self) -> bool:
        """Whether the user's factory has `make_kwargs`."""
        return self._factory_has("make_kwargs")

    @cached_property
    def has_after_capture(self) -> bool:
        """Whether the user's factory has `after_capture`."""
        return self._factory_has("after_capture")

    @cached_property
    def has_between_steps(self) -> bool:
        """Whether the user's factory has `between_steps`."""
        return self._factory_has("between_steps")

    @cached_property
    def has_keywords(self) -> bool:
        """Whether the layers are called with keyword arguments."""
        return self.makes_keywords or (self.mask, self.rotary) != ("none", "none")


def layer_spec(case: Setup, index: int) -> LayerSpec:
    """Describe the layer at this index to its factory."""
    return LayerSpec(
        index=index,
        chunk=case.layer_chunks[index],
        hidden_size=case.hidden_size,
        heads=case.heads,
        seq_len=case.seq_len,
        batch_size=case.batch_size,
        dtype=case.torch_dtype,
        device=torch.device(case.device),
        bias=case.bias,
        dropout=case.dropout,
        fuse_wgrad_accumulation=case.fused_accumulation,
        delay_wgrad_compute=case.delayed,
    )
