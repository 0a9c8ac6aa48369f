"""The case: one value on every axis."""

from dataclasses import dataclass, fields, replace
from typing import Any

from . import schedules
from .axis import Axis, axis
from .values import (
    BUILT_IN_MODELS,
    COUNT,
    FLAG,
    FRACTION,
    GRAPH_SOURCE,
    LAYERS,
    MODEL,
    ORDER,
    RANK,
    choice,
    whole,
)

_DTYPE_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float64": "fp64",
    "double": "fp64",
}
_SCOPE = choice("none", "shared", "per_chunk")


def _interleaved(case: "Case") -> bool:
    return case.schedule == "interleaved"


@dataclass(frozen=True, slots=True)
class Case:
    """Build one with `rules.make_case`, which checks it and gives it its one canonical form.

    Ids leave out defaults and list the rest in this order. So a default never changes, and a
    new axis defaults to the behaviour that came before it.
    """

    chunks: int = axis(2, COUNT, "shape", "Model chunks on this rank")
    microbatches: int = axis(2, COUNT, "shape", "Microbatches per step")
    layers: tuple[int, ...] = axis((2,), LAYERS, "shape", "Layers per chunk: 2, or uneven 2+1+3")
    graph_source: str = axis(
        "installed",
        GRAPH_SOURCE,
        "graphing",
        "The graph.py under test: installed, a release, torch, or a file, wheel or checkout",
    )
    schedule: str = axis(
        "interleaved",
        choice(
            "interleaved", "gpipe", "shared", "random", "literal", aliases={"1f1b": "interleaved"}
        ),
        "shape",
        "The order of forward and backward passes",
    )
    order: tuple[float, ...] = axis(
        (), ORDER, "shape", "A literal order, such as 1,2,-2,-1; part several with ;"
    )
    pp_size: int = axis(2, whole(1, 1024), "shape", "Pipeline size", _interleaved)
    pp_rank: int = axis(0, RANK, "shape", "Pipeline rank, or all", _interleaved)
    group_size: int = axis(
        0, COUNT, "shape", "Microbatches per interleaving group; pp_size unless set", _interleaved
    )
    model: str = axis(
        "transformer", MODEL, "feature", "A built-in layer, or your own as FILE.py:NAME"
    )
    hidden_size: int = axis(128, whole(1, 65_536), "size", "Hidden size")
    heads: int = axis(
        2,
        whole(1, 1024),
        "size",
        "Attention heads",
        lambda case: case.model == "transformer" or case.own_model,
    )
    seq_len: int = axis(32, whole(1, 1_048_576), "size", "Sequence length")
    batch_size: int = axis(2, whole(1, 65_536), "size", "Sequences per microbatch")
    dtype: str = axis(
        "auto",
        choice("auto", "bf16", "fp16", "fp32", "fp64", aliases=_DTYPE_ALIASES),
        "feature",
        "Parameter and activation type; auto is bf16 on a GPU and fp32 on the CPU",
    )
    bias: bool = axis(True, FLAG, "feature", "Linear layers have a bias")
    attention: str = axis(
        "auto", choice("auto", "fused", "flash", "unfused"), "feature", "TE's attention back end"
    )
    mask: str = axis("none", _SCOPE, "feature", "A fresh attention mask with each microbatch")
    rotary: str = axis("none", _SCOPE, "feature", "A constant rotary table as a keyword argument")
    outputs: str = axis(
        "single",
        choice("single", "pair", "with_none"),
        "feature",
        "What a built-in layer returns: a tensor, two tensors, or a tensor and None",
    )
    recipe: str = axis(
        "none",
        choice("none", "delayed", "current", "block", "mxfp8", "nvfp4"),
        "feature",
        "The FP8 or FP4 recipe",
    )
    weight_cache: bool = axis(False, FLAG, "feature", "Quantize weights once per step")
    first_last_bf16: bool = axis(
        False, FLAG, "feature", "Leave the first and last layer out of FP8"
    )
    grads: str = axis(
        "set_to_none",
        choice("set_to_none", "zeroed", "preallocated", "main_grad"),
        "feature",
        "Where gradients accumulate, and how they are cleared",
    )
    fuse_wgrad: bool = axis(
        True,
        FLAG,
        "feature",
        "With main_grad, the weight-gradient GEMM accumulates into it directly",
        lambda case: case.grads == "main_grad",
    )
    delay_wgrad: str = axis(
        "none",
        choice("none", "immediate", "late", "literal"),
        "feature",
        "Where delayed weight gradients run: right after their backward, or as late as allowed",
    )
    reuse_buffers: bool = axis(False, FLAG, "graphing", "Graphs share input and output buffers")
    clone_grads: bool = axis(True, FLAG, "graphing", "Replay clones the gradients that it returns")
    warmups: int = axis(3, whole(0, 100), "graphing", "Warm-up iterations before capture")
    earlier_capture: str = axis(
        "none",
        choice("none", "same", "weight_cache"),
        "graphing",
        "First capture and train another stack: the same, or one with the weight cache",
    )
    dropout: float = axis(0.0, FRACTION, "feature", "Dropout probability")
    recompute: bool = axis(False, FLAG, "feature", "An activation checkpoint inside each layer")
    frozen: bool = axis(False, FLAG, "feature", "Freeze the last layer's first parameter")
    input_grad: bool = axis(True, FLAG, "feature", "The first chunk's input needs a gradient")
    steps: int = axis(3, whole(1, 10_000), "size", "Training steps")
    seed: int = axis(0, whole(0, 2**32 - 1), "size", "Seed of weights, data and random orders")
    tolerance: float = axis(
        0.0, FRACTION, "size", "Relative error allowed per tensor; 0 compares exactly"
    )

    @property
    def layers_per_chunk(self) -> tuple[int, ...]:
        return self.layers * self.chunks if len(self.layers) == 1 else self.layers

    @property
    def total_layers(self) -> int:
        return sum(self.layers_per_chunk)

    @property
    def own_model(self) -> bool:
        return self.model not in BUILT_IN_MODELS

    @property
    def fused_accumulation(self) -> bool:
        return self.grads == "main_grad" and self.fuse_wgrad

    @property
    def dropout_after_layer(self) -> float:
        """The transformer has dropout of its own, and an own layer reads it from its spec."""
        return 0.0 if self.model == "transformer" or self.own_model else self.dropout

    @property
    def quantized_layers(self) -> tuple[bool, ...]:
        edges = (0, self.total_layers - 1) if self.first_last_bf16 else ()
        return tuple(self.recipe != "none" and i not in edges for i in range(self.total_layers))

    def full_order(self) -> schedules.Order:
        """Return one step's passes, in the notation of TE's `_order`."""
        counts = self.chunks, self.microbatches
        if self.schedule == "interleaved":
            group_size = self.group_size or self.pp_size
            order = schedules.interleaved(*counts, self.pp_size, self.pp_rank, group_size)
        elif self.schedule == "gpipe":
            order = schedules.gpipe(*counts)
        elif self.schedule == "shared":
            order = schedules.one_at_a_time(*counts)
        elif self.schedule == "random":
            order = schedules.random_order(*counts, self.seed)
        else:
            order = self.order
        if self.delay_wgrad in ("immediate", "late"):
            return schedules.with_weight_gradients(order, late=self.delay_wgrad == "late")
        return order

    def eager_twin(self) -> "Case":
        """Return the case without what only the graphed run sees."""
        return replace(self, **_GRAPHING_DEFAULTS)

    def settings(self) -> dict[str, Any]:
        """Return every axis as a plain number, flag or text, as tables show it."""
        plain = {name: getattr(self, name) for name in AXES}
        plain["layers"] = self.layers[0] if len(self.layers) == 1 else LAYERS.write(self.layers)
        plain["order"] = ORDER.write(self.order)
        plain["group_size"] = self.group_size or self.pp_size
        return plain


AXES: dict[str, Axis] = {field.name: field.metadata["axis"] for field in fields(Case)}
COUNTS = ("chunks", "microbatches", "layers")
_GRAPHING_DEFAULTS = {name: a.default for name, a in AXES.items() if a.role == "graphing"}


def flag_name(axis_name: str) -> str:
    return "--" + axis_name.replace("_", "-")
