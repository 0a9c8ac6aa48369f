"""The axes of the workloads that build a transformer from counts and sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ..core.axis import axis, below, fewer, never
from ..core.case import Case, Change, Misfit
from ..core.errors import UsageError
from ..core.limits import MAX_GRAPHS, MAX_LISTED_STEPS, MAX_RECORDED_ELEMENTS
from ..core.values import COUNT, DTYPE, FRACTION, GRAPH_SOURCE, LAYERS, choice, whole

_Self = TypeVar("_Self", bound="ModelCase")


def _shallower(case: "ModelCase") -> Iterator[tuple[int, ...]]:
    yield from ((count,) for count in fewer(max(case.layers)))
    if len(case.layers) > 1:
        yield (max(case.layers),)
        for index, count in enumerate(case.layers):
            if count > 1:
                yield *case.layers[:index], count - 1, *case.layers[index + 1 :]


@dataclass(frozen=True, slots=True)
class ModelCase(Case):
    """A case whose model and pipeline follow from its axes."""

    chunks: int = axis(
        2,
        COUNT,
        "shape",
        "The number of model chunks on this pipeline rank",
        details="Each chunk's output is the next chunk's input",
        draws=(1, 2, 2, 3),
        always_drawn=True,
        shrinks=lambda c: fewer(c.chunks),
        escapes=(1,),
    )
    microbatches: int = axis(
        2,
        COUNT,
        "shape",
        "The number of microbatches in a step",
        draws=(1, 2, 3, 4, 5),
        always_drawn=True,
        shrinks=lambda c: fewer(c.microbatches),
        escapes=(1,),
    )
    layers: tuple[int, ...] = axis(
        (2,),
        LAYERS,
        "shape",
        "The number of layers in each chunk, such as 2, or 2+1+3 for uneven chunks",
        details="Uneven counts are combined only with that number of chunks. A chunk may have 0 "
        "layers",
        shrinks=_shallower,
        escapes=((1,),),
    )
    graph_source: str = axis(
        "installed",
        GRAPH_SOURCE,
        "graphing",
        "The TE to test: installed, a release, torch, CHECKOUT@REVISION, or the path of a "
        "graph.py, a wheel, a checkout or an environment",
        details="See [choosing a version of TE](getting-started.md#choosing-a-version-of-te)",
        shrinks=never,
        escapes=("installed",),
    )
    pp_size: int = axis(
        2,
        whole(1, 1024),
        "shape",
        "The number of pipeline ranks",
        details="A stack uses it only with the `interleaved` schedule",
        draws=(1, 2, 2, 4),
        always_drawn=True,
    )
    group_size: int = axis(
        0,
        COUNT,
        "shape",
        "The number of microbatches in a group of the interleaved schedule. It defaults to pp_size",
        draws=(1, 3),
    )
    hidden_size: int = axis(
        128,
        whole(1, 65_536),
        "size",
        "Hidden size",
        draws=(64, 256),
        shrinks=lambda c: below(c.hidden_size, 32, 128),
    )
    heads: int = axis(
        2,
        whole(1, 1024),
        "size",
        "The number of attention heads",
        draws=(1, 4),
        shrinks=lambda c: below(c.heads, 2),
    )
    seq_len: int = axis(
        32,
        whole(1, 1_048_576),
        "size",
        "Sequence length",
        draws=(16, 64),
        shrinks=lambda c: below(c.seq_len, 8, 32),
    )
    batch_size: int = axis(
        2,
        whole(1, 65_536),
        "size",
        "The number of sequences in a microbatch",
        draws=(1, 4),
        shrinks=lambda c: below(c.batch_size, 1, 2),
    )
    dtype: str = axis(
        "auto",
        DTYPE,
        "feature",
        "The type of parameters and activations. auto is bf16 on a GPU and fp32 on the CPU",
        details="TE's kernels have no fp64",
        escapes=(),
    )
    recipe: str = axis(
        "none",
        choice("none", "delayed", "current", "block", "mxfp8", "nvfp4"),
        "feature",
        "The FP8 or FP4 recipe",
        details="`mxfp8` and `nvfp4` need a Blackwell GPU, and have not been run. As in "
        "Megatron, `delayed` opens one autocast for each chunk, and the other recipes "
        "one for each layer",
    )
    dropout: float = axis(
        0.0,
        FRACTION,
        "feature",
        "Dropout probability",
        draws=(0.1,),
        escapes=(0.0,),
    )

    @classmethod
    def from_values(cls: type[_Self], values: Mapping[str, Any]) -> _Self:
        given, layers = dict(values), values.get("layers", ())
        if layers and not any(layers):
            raise Misfit("a stack needs a layer.")
        if len(layers) > 1:
            if given.setdefault("chunks", len(layers)) != len(layers):
                raise Misfit(
                    f"layers {LAYERS.write(layers)} describes {len(layers)} chunks, but chunks is "
                    f"{given['chunks']}. Give one count per chunk."
                )
            given["layers"] = layers[:1] if len(set(layers)) == 1 else layers
        if given.get("group_size") == given.get("pp_size", cls.axes()["pp_size"].default):
            given["group_size"] = 0
        case = super(ModelCase, cls).from_values(given)
        case.check_limits()
        return case

    def check_limits(self) -> None:
        """Raise `UsageError` if the sizes do not fit each other, or are too large."""
        if self.has_attention_heads and self.hidden_size % self.heads:
            raise Misfit(
                f"hidden_size {self.hidden_size} does not divide into {self.heads} heads. "
                "Change one of them."
            )
        graphs = self.total_layers * self.microbatches
        if graphs > MAX_GRAPHS:
            raise UsageError(
                f"a case of {graphs:,} graphs (chunks × layers × microbatches) is over the limit "
                f"of {MAX_GRAPHS:,}. Lower one of them."
            )
        kept_steps = self.steps if self.tolerance else min(self.steps, MAX_LISTED_STEPS)
        if (elements := kept_steps * self.elements_per_step) > MAX_RECORDED_ELEMENTS:
            raise UsageError(
                f"a case that keeps about {elements:,} numbers is over the limit of "
                f"{MAX_RECORDED_ELEMENTS:,}. Lower hidden_size, seq_len, batch_size or steps."
            )

    def changed(self: _Self, change: Change) -> _Self | None:
        """Return the changed case. With fewer chunks, an uneven list of layers is cut to fit."""
        if change.get("chunks", self.chunks) < self.chunks and len(self.layers) > 1:
            change = {"layers": self.layers[: change["chunks"]]} | change
        return super(ModelCase, self).changed(change)

    def settings(self) -> dict[str, Any]:
        plain = super(ModelCase, self).settings()
        if self.is_affected_by("layers"):
            plain["layers"] = LAYERS.write(self.layers) if self.layers[1:] else self.layers[0]
            plain["group_size"] = self.group_size or self.pp_size
        return plain

    def leaps(self, first_wrong_step: int) -> Iterator[Change]:
        for seq_len in (8, 32):
            small = {"hidden_size": 32, "steps": first_wrong_step, "seq_len": seq_len}
            yield {name: min(size, self.value(name)) for name, size in small.items()} | {
                "batch_size": 1
            }

    @property
    def has_attention_heads(self) -> bool:
        """Whether the model has attention, so that `hidden_size` must be a multiple of `heads`."""
        return True

    @property
    def elements_per_step(self) -> int:
        activations = 4 * self.microbatches * self.seq_len * self.batch_size * self.hidden_size
        return self.total_layers * (12 * self.hidden_size**2 + activations)

    @property
    def layers_per_chunk(self) -> tuple[int, ...]:
        """The number of layers in each chunk."""
        return self.layers * self.chunks if len(self.layers) == 1 else self.layers

    @property
    def total_layers(self) -> int:
        """The number of layers on this pipeline rank."""
        return sum(self.layers_per_chunk)
