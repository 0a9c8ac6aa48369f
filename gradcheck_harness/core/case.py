"""The case: one value on every axis. Each axis is declared here, and nowhere else."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from ..workloads.megatron import of_case
from ..workloads.megatron.jobs.fit import USUAL_STEPS
from ..workloads.megatron.jobs.graphs import IMPLS
from ..workloads.stack import schedules
from .axis import Axis, axis, below, fewer, never
from .limits import MAX_RANKS, MAX_STEPS
from .values import (
    BUILT_IN_MODELS,
    COMMAND,
    COUNT,
    DTYPE,
    ENTRY,
    FLAG,
    FRACTION,
    GRAPH_SOURCE,
    LAYERS,
    MODEL,
    ORDER,
    RANK,
    WORKLOAD,
    Kind,
    choice,
    whole,
)

_BUILT = ("stack", "megatron")
_FLAGS = Kind(of_case.read_further_flags, separator=None, parts=of_case.parts_of)
_JOB = Kind(of_case.read_whole_job, separator=None)
_SCOPE = choice("none", "shared", "per_chunk")
_MODELS_SIMPLEST_FIRST = ("linear", "mlp", "grouped", "ops", "transformer")
# A literal order keeps its shape as the counts shrink, and a random one does not.
_PLAINER_SCHEDULES = {"random": ("literal",), "shared_order": ("shared",)}
_BUILT_IN_ONLY = "only the built-in layers have a tracked dropout"
_TRANSFORMER_ONLY = "mask and rotary are arguments of the transformer model"


def _built_here(case: "Case") -> bool:
    return case.has_counts


def _interleaved(case: "Case") -> bool:
    return case.has_counts and case.schedule == "interleaved"


def _splits_into_blocks(tokens: int, block: int) -> bool:
    return tokens >= 2 * block and tokens % block == 0


def _shallower(case: "Case") -> Iterator[tuple[int, ...]]:
    yield from ((count,) for count in fewer(max(case.layers)))
    if len(case.layers) > 1:
        yield (max(case.layers),)
        for index, count in enumerate(case.layers):
            if count > 1:
                yield *case.layers[:index], count - 1, *case.layers[index + 1 :]


def _simpler_models(case: "Case") -> tuple[str, ...]:
    models = _MODELS_SIMPLEST_FIRST
    return () if case.own_model else models[: models.index(case.model)]


@dataclass(frozen=True, slots=True)
class Case:
    """Build one with `rules.make_case`, which checks it and gives it its one canonical form.

    Ids leave out defaults and list the rest in this order. So a default never changes, and a
    new axis defaults to the behaviour that came before it.
    """

    chunks: int = axis(
        2,
        COUNT,
        "shape",
        "Model chunks on this rank",
        details="Each feeds the next",
        workloads=None,
        applies=_built_here,
        draws=(1, 2, 2, 3),
        always_drawn=True,
        shrinks=lambda c: fewer(c.chunks),
        escapes=(1,),
    )
    microbatches: int = axis(
        2,
        COUNT,
        "shape",
        "Microbatches per step",
        workloads=None,
        applies=_built_here,
        draws=(1, 2, 3, 4, 5),
        always_drawn=True,
        shrinks=lambda c: fewer(c.microbatches),
        escapes=(1,),
    )
    layers: tuple[int, ...] = axis(
        (2,),
        LAYERS,
        "shape",
        "Layers per chunk: 2, or uneven 2+1+3",
        details="Uneven counts pair only with that many chunks, of which some may have none",
        workloads=None,
        applies=_built_here,
        shrinks=_shallower,
        escapes=((1,),),
    )
    graph_source: str = axis(
        "installed",
        GRAPH_SOURCE,
        "graphing",
        "The graph.py under test: installed, a release, torch, or a file, wheel or checkout",
        details="See [choosing a graph.py](getting-started.md#choosing-a-graphpy)",
        workloads=None,
        applies=lambda c: c.uses_graph_source,
        refuses={
            "torch.cuda.make_graphed_callables takes only the shared schedule": lambda c: (
                c.graph_source == "torch" and c.schedule != "shared"
            )
        },
        shrinks=never,
        escapes=("installed",),
    )
    schedule: str = axis(
        "interleaved",
        choice(
            *("interleaved", "gpipe", "shared", "shared_order", "random", "literal"),
            aliases={"1f1b": "interleaved"},
        ),
        "shape",
        "The order of forward and backward passes",
        details="Megatron's (1F1B for one chunk); all forwards first; one graph per layer for all "
        "microbatches, with no `_order`; the same with the `_order` of one microbatch, as in "
        "Megatron without a pipeline; a legal order drawn from `seed`; set by `order`",
        draws=("interleaved", "gpipe", "shared", "shared_order", "random"),
        always_drawn=True,
        shrinks=lambda c: ("interleaved", *_PLAINER_SCHEDULES.get(c.schedule, ())),
        escapes=("interleaved", "gpipe", "shared"),
    )
    order: tuple[float, ...] = axis(
        (),
        ORDER,
        "shape",
        "A literal order, such as 1,2,-2,-1; part several with ;",
        details="Also written `F1F2B2B1`. It sets `chunks` and `microbatches`",
        shrinks=never,
    )
    pp_size: int = axis(
        2,
        whole(1, 1024),
        "shape",
        "Pipeline size",
        details="For `interleaved`, and for Megatron",
        workloads=_BUILT,
        applies=_interleaved,
        draws=(1, 2, 2, 4),
        always_drawn=True,
    )
    pp_rank: int = axis(
        0,
        RANK,
        "shape",
        "Pipeline rank, or all",
        details="For `interleaved`",
        applies=_interleaved,
        draws=(0, 0, 1, 3),
        always_drawn=True,
    )
    group_size: int = axis(
        0,
        COUNT,
        "shape",
        "Microbatches per interleaving group; pp_size unless set",
        workloads=_BUILT,
        applies=_interleaved,
        draws=(1, 3),
    )
    model: str = axis(
        "transformer",
        MODEL,
        "feature",
        "A built-in layer, or your own as FILE.py:NAME",
        details="`TransformerLayer`, `LayerNormMLP`, `Linear`, an MLP of `te.ops`, "
        "`GroupedLinear` with two experts; or [your own](own-layers.md)",
        refuses={
            "the grouped model needs a token for each of its two experts": lambda c: (
                c.model == "grouped" and c.seq_len * c.batch_size < 2
            ),
            "each of the two experts needs a multiple of 32 tokens in MXFP8, and 128 in NVFP4": (
                lambda c: (
                    c.model == "grouped"
                    and c.recipe in ("mxfp8", "nvfp4")
                    and not _splits_into_blocks(c.seq_len * c.batch_size, c.expert_block)
                )
            ),
        },
        always_drawn=True,
        plainest="linear",
        shrinks=_simpler_models,
        escapes=(),
    )
    hidden_size: int = axis(
        128,
        whole(1, 65_536),
        "size",
        "Hidden size",
        workloads=_BUILT,
        applies=_built_here,
        draws=(64, 256),
        shrinks=lambda c: below(c.hidden_size, 32, 128),
    )
    heads: int = axis(
        2,
        whole(1, 1024),
        "size",
        "Attention heads",
        workloads=_BUILT,
        applies=lambda c: c.has_counts and (c.is_job or c.model == "transformer" or c.own_model),
        draws=(1, 4),
        shrinks=lambda c: below(c.heads, 2),
    )
    seq_len: int = axis(
        32,
        whole(1, 1_048_576),
        "size",
        "Sequence length",
        workloads=_BUILT,
        applies=_built_here,
        draws=(16, 64),
        shrinks=lambda c: below(c.seq_len, 8, 32),
    )
    batch_size: int = axis(
        2,
        whole(1, 65_536),
        "size",
        "Sequences per microbatch",
        workloads=_BUILT,
        applies=_built_here,
        draws=(1, 4),
        shrinks=lambda c: below(c.batch_size, 1, 2),
    )
    dtype: str = axis(
        "auto",
        DTYPE,
        "feature",
        "Parameter and activation type; auto is bf16 on a GPU and fp32 on the CPU",
        details="TE's kernels have no fp64",
        workloads=None,
        applies=_built_here,
        escapes=(),
    )
    bias: bool = axis(True, FLAG, "feature", "Linear layers have a bias", plainest=False)
    attention: str = axis(
        "auto",
        choice("auto", "fused", "flash", "unfused"),
        "feature",
        "TE's attention back end",
        refuses={
            "this model has no attention": lambda c: (
                c.attention != "auto" and c.model != "transformer" and not c.own_model
            ),
            "fused and flash attention need bf16 or fp16": lambda c: (
                c.attention in ("fused", "flash") and c.dtype in ("fp32", "fp64")
            ),
        },
        needs_gpu={
            "choosing an attention back end needs TE's kernels, and so a GPU": lambda c: (
                c.attention != "auto"
            )
        },
    )
    mask: str = axis(
        "none",
        _SCOPE,
        "feature",
        "A fresh attention mask with each microbatch",
        details="An arbitrary `attention_mask`, for all chunks or for each",
        refuses={
            _TRANSFORMER_ONLY: lambda c: c.mask != "none" and c.model != "transformer",
            "only unfused attention takes an arbitrary mask": lambda c: (
                c.mask != "none" and c.attention in ("fused", "flash")
            ),
        },
    )
    rotary: str = axis(
        "none",
        _SCOPE,
        "feature",
        "A constant rotary table as a keyword argument",
        details="One `rotary_pos_emb` is given both as the sample and at replay",
        refuses={
            _TRANSFORMER_ONLY: lambda c: c.rotary != "none" and c.model != "transformer",
            "rotary tables need an even head size": lambda c: (
                c.rotary != "none" and c.hidden_size // c.heads % 2
            ),
        },
    )
    outputs: str = axis(
        "single",
        choice("single", "pair", "with_none"),
        "feature",
        "What a built-in layer returns: a tensor, two tensors, or a tensor and None",
        refuses={
            "your own layer decides what it returns": lambda c: (
                c.own_model and c.outputs != "single"
            )
        },
    )
    recipe: str = axis(
        "none",
        choice("none", "delayed", "current", "block", "mxfp8", "nvfp4"),
        "feature",
        "The FP8 or FP4 recipe",
        details="The last two need Blackwell, and have not been run. As in Megatron, delayed "
        "scaling has one autocast per chunk, and the others one per layer",
        workloads=_BUILT,
        applies=_built_here,
        refuses={
            "quantized GEMMs need hidden_size and seq_len × batch_size in multiples of 32": (
                lambda c: c.quantized and (c.hidden_size % 32 or c.seq_len * c.batch_size % 32)
            )
        },
        needs_gpu={"the {value} recipe needs TE's kernels, and so a GPU": lambda c: c.quantized},
    )
    weight_cache: bool = axis(
        False,
        FLAG,
        "feature",
        "Quantize weights once per step",
        details="`cache_quantized_params`, with `is_first_microbatch` in both runs",
        refuses={"the ops model has no weight cache": lambda c: c.caches and c.model == "ops"},
        needs_gpu={"the weight cache needs TE's kernels, and so a GPU": lambda c: c.caches},
    )
    first_last_bf16: bool = axis(
        False,
        FLAG,
        "feature",
        "Leave the first and last layer out of FP8",
        refuses={
            "first_last_bf16 needs a recipe and three layers or more": lambda c: (
                c.first_last_bf16 and (not c.quantized or c.total_layers < 3)
            ),
            "delayed scaling shares one autocast per chunk, so it has no first_last_bf16": (
                lambda c: c.first_last_bf16 and c.recipe == "delayed"
            ),
        },
    )
    grads: str = axis(
        "set_to_none",
        choice("set_to_none", "zeroed", "preallocated", "main_grad"),
        "feature",
        "Where gradients accumulate, and how they are cleared",
        details="None before each step; None at first, then zeroed in place; zeros from before "
        "capture; Megatron's float32 buffer and its hook",
    )
    fuse_wgrad: bool = axis(
        True,
        FLAG,
        "feature",
        "With main_grad, the weight-gradient GEMM accumulates into it directly",
        details="On the CPU the hook does, unless the gradient is delayed",
        applies=lambda c: c.grads == "main_grad",
    )
    delay_wgrad: str = axis(
        "none",
        choice("none", "immediate", "late", "literal"),
        "feature",
        "Where delayed weight gradients run: right after their backward, or as late as allowed",
        details="`late` is just before that chunk's next backward, and `literal` where `order` "
        "puts it. Makes `layers` default to 1",
        refuses={
            "delayed weight gradients need one layer per chunk": lambda c: (
                c.delayed and c.layers != (1,)
            ),
            "this model has no delayed weight gradients": lambda c: (
                c.delayed and c.model in ("transformer", "ops")
            ),
            "a frozen weight has no gradient to delay": lambda c: c.delayed and c.frozen,
            "the shared schedule captures a weight gradient right after its backward": lambda c: (
                c.delay_wgrad == "late" and c.shared
            ),
        },
        needs_gpu={
            "TE's kernels decide which bias of an MLP is delayed; it needs a GPU": lambda c: (
                c.delayed and c.model == "mlp" and c.bias
            )
        },
        draws=("none", "immediate", "late"),
        escapes=("none", "immediate", "late"),
    )
    reuse_buffers: bool = axis(
        False,
        FLAG,
        "graphing",
        "Graphs share input and output buffers",
        details="`_reuse_graph_input_output_buffers`",
        refuses={
            "buffer reuse needs an order, and the shared schedule passes none": lambda c: (
                c.reuse_buffers and c.schedule == "shared"
            )
        },
    )
    clone_grads: bool = axis(
        True,
        FLAG,
        "graphing",
        "Replay clones the gradients that it returns",
        details="`clone_param_grads_on_return`. Releases before 2.19 lack it and never clone, so "
        "both values run there",
    )
    warmups: int = axis(
        3,
        whole(0, 100),
        "graphing",
        "Warm-up iterations before capture",
        details="`num_warmup_iters`",
        draws=(0, 1, 1, 2),
        escapes=(3,),
    )
    earlier_capture: str = axis(
        "none",
        choice("none", "same", "weight_cache"),
        "graphing",
        "First capture and train another stack: the same, or one with the weight cache",
    )
    dropout: float = axis(
        0.0,
        FRACTION,
        "feature",
        "Dropout probability",
        workloads=_BUILT,
        applies=_built_here,
        draws=(0.1,),
        escapes=(0.0,),
    )
    recompute: bool = axis(
        False,
        FLAG,
        "feature",
        "An activation checkpoint inside each layer",
        details="It is reentrant",
        refuses={
            "a reentrant checkpoint needs an input that requires a gradient": lambda c: (
                c.recompute and not c.input_grad
            )
        },
    )
    frozen: bool = axis(
        False,
        FLAG,
        "feature",
        "Freeze the last layer's first parameter",
        refuses={
            "freezing the only weight leaves nothing to train": lambda c: (
                c.frozen and c.total_layers == 1 and c.model in ("linear", "grouped")
            )
        },
    )
    input_grad: bool = axis(True, FLAG, "feature", "The first chunk's input needs a gradient")
    steps: int = axis(
        3,
        whole(1, MAX_STEPS),
        "size",
        "Training steps",
        details="Each ends with an update. See [long runs](engines.md#long-runs). Unless it is "
        f"set, Megatron takes {USUAL_STEPS} and a script runs to its end",
        workloads=None,
        workload_defaults={"script": 0, "megatron": USUAL_STEPS},
        draws=(2, 4),
        shrinks=lambda c: fewer(c.steps),
    )
    seed: int = axis(
        0,
        whole(0, 2**32 - 1),
        "size",
        "Seed of weights, data and random orders",
        workloads=None,
        draws=range(1, 1000),
        always_drawn=True,
    )
    tolerance: float = axis(
        0.0,
        FRACTION,
        "size",
        "Relative error allowed per tensor; 0 compares exactly",
        details="See [own layers](own-layers.md#tolerance)",
        workloads=None,
        shrinks=never,
    )
    workload: str = axis(
        "stack",
        WORKLOAD,
        "feature",
        "What trains",
        details="`stack` is our own loop over a stack of layers, `megatron` is "
        "[Megatron itself](megatron.md#sweeps), and `script` is `command`",
        workloads=None,
        draws=(),
        shrinks=never,
        escapes=(),
    )
    command: str = axis(
        "",
        COMMAND,
        "feature",
        "A shell command that trains with graphs",
        details="As for [`gradcheck run`](scripts.md). It sets `workload`",
        workloads=("script",),
        shrinks=never,
    )
    eager_command: str = axis(
        "",
        COMMAND,
        "feature",
        "The same training without graphs, where it captures them by hand",
        workloads=("script",),
        shrinks=never,
    )
    graph_impl: str = axis(
        "transformer_engine",
        choice(*IMPLS, aliases={"te": "transformer_engine"}),
        "graphing",
        "Who makes Megatron's graphs",
        details="Its `--cuda-graph-impl`",
        workloads=("megatron",),
        applies=_built_here,
        draws=(),
        shrinks=never,
    )
    dp_size: int = axis(
        1,
        whole(1, MAX_RANKS),
        "shape",
        "Megatron's data-parallel size",
        details="Expert parallelism raises it where it needs more",
        workloads=("megatron",),
    )
    megatron_flags: str = axis(
        "",
        _FLAGS,
        "feature",
        "Further flags of Megatron's, for both runs",
        details="Variables such as `NVTE_FUSED_ATTN=0` may stand among them",
        workloads=("megatron",),
        applies=_built_here,
        shrinks=never,
    )
    megatron_job: str = axis(
        "",
        _JOB,
        "feature",
        "A whole fitted job, in place of the counts and sizes",
        details="As [`gradcheck megatron`](megatron.md) makes it. It sets `workload`",
        workloads=("megatron",),
        shrinks=never,
    )
    entry: str = axis(
        "",
        ENTRY,
        "feature",
        "A checkout's or a fork's own pretrain_gpt.py",
        workloads=("megatron",),
        shrinks=never,
    )

    eager_steps: int = axis(
        0,
        whole(0, MAX_STEPS),
        "graphing",
        "Steps without graphs before the capture",
        refuses={
            "no step is left for the graphs; raise steps": lambda c: 0 < c.steps < c.last_capture
        },
        draws=(1, 2),
        escapes=(0,),
    )
    recapture: bool = axis(
        False,
        FLAG,
        "graphing",
        "After one step on graphs, reset() them and capture again",
    )
    evaluation: str = axis(
        "none",
        choice("none", "eager", "graphed"),
        "feature",
        "A forward pass in evaluation mode between steps",
        details="With `eager` the graphs are captured in training mode, and must stand aside for "
        "it. With `graphed` it is the other way round",
        refuses={
            "an evaluation between steps needs two steps": lambda c: (
                c.evaluation != "none" and c.steps < 2
            ),
            "buffer reuse and delayed weight gradients need graphs of training": lambda c: (
                c.evaluation == "graphed" and (c.reuse_buffers or c.delayed)
            ),
        },
        escapes=("none",),
    )
    torch_autocast: bool = axis(
        False,
        FLAG,
        "feature",
        "Capture and run each forward under torch.autocast, in bf16",
        details="Its cache is off, as TE demands",
        refuses={
            "torch_autocast needs dtype fp32, and no delayed weight gradients": lambda c: (
                c.torch_autocast and (c.dtype != "fp32" or c.delayed)
            )
        },
        needs_gpu={
            "a GPU's autocast changes how te.ops sums a bias gradient; it needs a GPU": lambda c: (
                c.torch_autocast and c.model == "ops" and c.bias
            )
        },
    )
    rng_tracker: bool = axis(
        False,
        FLAG,
        "feature",
        "After each layer, a dropout that draws from TE's RNG tracker",
        refuses={_BUILT_IN_ONLY: lambda c: c.own_model and c.rng_tracker},
    )
    capture_hooks: str = axis(
        "none",
        choice("none", "warmup", "layers"),
        "feature",
        "Hooks that capture must call: around its warm-up, or around each layer's passes",
        details="`pre_warmup_hook` and `post_warmup_hook`; `capture_time_hooks`. Each moves a "
        "factor of the layer, which is 1 only if all ran in their turn",
        refuses={f"{_BUILT_IN_ONLY} or hooks": lambda c: c.own_model and c.capture_hooks != "none"},
    )
    replay_on: str = axis(
        "current",
        choice("current", "stream", "event"),
        "feature",
        "The stream that graphs replay on: the current one, the caller's, or that with an event",
        details="`cuda_graph_stream`; also `cuda_graph_event`, which each graph records last",
        refuses={
            "the event is recorded by a built-in layer, at its input's gradient": lambda c: (
                c.replay_on == "event" and (c.own_model or not c.input_grad)
            )
        },
    )
    call_form: str = axis(
        "lists",
        choice("lists", "tuples", "single", "functions"),
        "graphing",
        "What capture is given: samples in lists or in tuples, one layer at a time, or functions",
        details="A function takes its layer's parameters as arguments",
        refuses={
            "a single callable takes no order, and one FP8 switch": lambda c: (
                c.call_form == "single" and (c.schedule != "shared" or c.first_last_bf16)
            ),
            "a function has no evaluation, hooks, delayed gradients, reset() or reuse": lambda c: (
                c.call_form == "functions"
                and (
                    (c.evaluation, c.capture_hooks) != ("none", "none")
                    or any((c.delayed, c.recapture, c.reuse_buffers))
                )
            ),
        },
        escapes=("lists",),
    )
    layer_counts: str = axis(
        "list",
        choice("list", "number", "inferred"),
        "graphing",
        "How capture learns the layers per chunk",
        details="`_num_layers_per_chunk` as a list, as one number, or left out",
        applies=lambda c: c.schedule != "shared",
        refuses={
            "uneven chunks and delayed weight gradients need the list of counts": lambda c: (
                c.layer_counts != "list" and (len(c.layers) > 1 or c.delayed)
            )
        },
    )
    retain_graph: bool = axis(
        False,
        FLAG,
        "graphing",
        "Keep autograd's graph through the captured backward",
        details="`retain_graph_in_backward`",
    )
    allow_unused: bool = axis(
        True, FLAG, "graphing", "An input may go unused", details="`allow_unused_input`"
    )
    fp8_arguments: str = axis(
        "needed",
        choice("needed", "all", "deprecated"),
        "graphing",
        "The FP8 arguments that capture gets: those needed, all, or all by their fp8_* names",
        details="Also where FP8 is off. With `all`, each layer has a switch of its own",
    )
    default_recipe: bool = axis(
        False,
        FLAG,
        "feature",
        "Name no recipe, so that TE takes its default",
        details="That is delayed scaling before Blackwell",
        refuses={
            "default_recipe stands in for the delayed recipe": lambda c: (
                c.default_recipe and c.recipe != "delayed"
            )
        },
    )

    @property
    def is_job(self) -> bool:
        return self.workload == "megatron"

    @property
    def is_program(self) -> bool:
        """Whether each of its runs is a set of new processes."""
        return bool(self.command) or self.is_job

    @property
    def has_counts(self) -> bool:
        return not self.command and not self.megatron_job

    @property
    def uses_graph_source(self) -> bool:
        return of_case.impl_for(self) == "transformer_engine" if self.is_job else not self.command

    @property
    def loaded_code(self) -> str:
        """What must be found before it can run, beyond torch and TE."""
        return self.entry or "megatron-core" if self.is_job else self.model * self.own_model

    @property
    def layers_per_chunk(self) -> tuple[int, ...]:
        return self.layers * self.chunks if len(self.layers) == 1 else self.layers

    @property
    def total_layers(self) -> int:
        return sum(self.layers_per_chunk)

    @property
    def shared(self) -> bool:
        """Whether one graph per layer serves every microbatch."""
        return self.schedule in ("shared", "shared_order")

    @property
    def last_capture(self) -> int:
        """The step before which the graphs are last captured."""
        return 1 + self.eager_steps + self.recapture

    @property
    def own_model(self) -> bool:
        return self.model not in BUILT_IN_MODELS

    @property
    def quantized(self) -> bool:
        return self.recipe != "none"

    @property
    def expert_block(self) -> int:
        """The multiple that TE asks of each expert's tokens, under the recipe."""
        return {"mxfp8": 32, "nvfp4": 128}.get(self.recipe, 16)

    @property
    def delayed(self) -> bool:
        return self.delay_wgrad != "none"

    @property
    def caches(self) -> bool:
        """Whether this capture or an earlier one has the weight cache."""
        return self.weight_cache or self.earlier_capture == "weight_cache"

    def full_order(self) -> schedules.Order:
        """Return one step's passes, in the notation of TE's `_order`."""
        counts = self.chunks, self.microbatches
        if self.schedule == "interleaved":
            group_size = self.group_size or self.pp_size
            order = schedules.interleaved(*counts, self.pp_size, self.pp_rank, group_size)
        elif self.schedule == "gpipe":
            order = schedules.gpipe(*counts)
        elif self.shared:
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
        if self.is_program:  # it has settings of its own, which the defaults would misstate
            plain |= {name: None for name, axis in AXES.items() if not axis.has_effect(self)}
            plain["steps"] = self.steps or None
        return plain


AXES: dict[str, Axis] = {field.name: field.metadata["axis"] for field in fields(Case)}
WHOLE_JOB = "the Megatron job"  # stands for an id that holds all its flags
COUNTS = ("chunks", "microbatches", "layers")
_GRAPHING_DEFAULTS = {name: a.default for name, a in AXES.items() if a.role == "graphing"}


def axis_in(key: str) -> str:
    """A grid's key is an axis's name, or `NAME.part`."""
    return key.partition(".")[0]


def axis_of(key: str) -> Axis:
    return AXES[axis_in(key)]


def flag_name(axis_name: str) -> str:
    return "--" + axis_name.replace("_", "-")
