"""The case of the `stack` workload, with the declarations of the axes that only stacks have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...core.axis import axis, never, refined
from ...core.case import Change, Misfit
from ...core.catalog import all_axes
from ...core.errors import UsageError
from ...core.limits import MAX_STEPS
from ...core.values import FLAG, choice, whole
from ..model_case import ModelCase
from . import schedules
from .values import BUILT_IN_MODELS, MODEL, ORDER, RANK

_SHARED = ModelCase.axes()
_SCOPE = choice("none", "shared", "per_chunk")
_MODELS_SIMPLEST_FIRST = ("linear", "mlp", "grouped", "ops", "transformer")
# A random order changes completely when a count shrinks, so shrinking first makes it literal.
_PLAINER_SCHEDULES = {"random": ("literal",), "shared_order": ("shared",)}
_TRANSFORMER_ONLY = "mask and rotary are arguments of the transformer model"
_COST_OF_A_LAYER = {"linear": 1, "grouped": 2, "mlp": 2, "ops": 2}


def _interleaved(case: "StackCase") -> bool:
    return case.schedule == "interleaved"


def _splits_into_blocks(tokens: int, block: int) -> bool:
    return tokens >= 2 * block and tokens % block == 0


def _simpler_models(case: "StackCase") -> tuple[str, ...]:
    models = _MODELS_SIMPLEST_FIRST
    return () if case.own_model else models[: models.index(case.model)]


def _every_rank(values: Mapping[str, list[Any]]) -> list[Any]:
    """Return a grid's pipeline ranks, with `all` as the ranks of its largest pipeline."""
    given, ranks = (
        values["pp_rank"],
        range(max(values.get("pp_size", [_SHARED["pp_size"].default]))),
    )
    return sorted({*ranks, *given} - {"all"}) if "all" in given else given


@dataclass(frozen=True, slots=True)
class StackCase(ModelCase):
    """One pipeline rank's stack of layers, with the way in which it is trained and graphed."""

    axis_order = (
        "chunks microbatches layers graph_source schedule order pp_size pp_rank group_size "
        "model hidden_size heads seq_len batch_size dtype bias attention mask rotary outputs "
        "recipe weight_cache first_last_bf16 grads fuse_wgrad delay_wgrad reuse_buffers "
        "clone_grads warmups earlier_capture dropout recompute frozen input_grad steps seed "
        "tolerance workload "
    )

    graph_source: str = refined(
        _SHARED["graph_source"],
        refuses={
            "torch.cuda.make_graphed_callables takes only the shared schedule": lambda c: (
                c.graph_source == "torch" and c.schedule != "shared"
            )
        },
    )
    pp_size: int = refined(_SHARED["pp_size"], applies=_interleaved)
    group_size: int = refined(_SHARED["group_size"], applies=_interleaved)
    heads: int = refined(_SHARED["heads"], applies=lambda c: c.has_attention_heads or c.own_model)
    recipe: str = refined(
        _SHARED["recipe"],
        refuses={
            "quantized GEMMs need hidden_size and seq_len × batch_size in multiples of 32": (
                lambda c: c.quantized and (c.hidden_size % 32 or c.seq_len * c.batch_size % 32)
            )
        },
        needs_gpu={"the {value} recipe needs TE's kernels, and so a GPU": lambda c: c.quantized},
    )
    schedule: str = axis(
        "interleaved",
        choice(
            *("interleaved", "gpipe", "shared", "shared_order", "random", "literal"),
            aliases={"1f1b": "interleaved"},
        ),
        "shape",
        "The order of forward and backward passes",
        details="`interleaved` is Megatron's schedule, which is 1F1B for one chunk. `gpipe` runs "
        "all forwards first. `shared` passes no `_order`, so all microbatches replay "
        "one graph for each layer. `shared_order` is the same with the `_order` of one "
        "microbatch, as in Megatron without a pipeline. `random` is a legal order drawn "
        "from `seed`. `literal` is the value of `order`",
        draws=("interleaved", "gpipe", "shared", "shared_order", "random"),
        always_drawn=True,
        replaces=("order",),
        shrinks=lambda c: ("interleaved", *_PLAINER_SCHEDULES.get(c.schedule, ())),
        escapes=("interleaved", "gpipe", "shared"),
    )
    order: tuple[float, ...] = axis(
        (),
        ORDER,
        "shape",
        "An explicit order of passes, such as 1,2,-2,-1. Separate several orders with a semicolon",
        details="It can also be written `F1F2B2B1`. It determines `chunks` and `microbatches`",
        replaces=("chunks", "microbatches", "schedule"),
        shrinks=never,
    )
    pp_rank: int = axis(
        0,
        RANK,
        "shape",
        "The pipeline rank whose schedule runs, or all for one case per rank",
        details="It applies only to the `interleaved` schedule",
        applies=_interleaved,
        expands=_every_rank,
        draws=(0, 0, 1, 3),
        always_drawn=True,
    )
    model: str = axis(
        "transformer",
        MODEL,
        "feature",
        "The layer to train: a built-in one, or your own as FILE.py:NAME",
        details="`transformer` is `TransformerLayer`, `mlp` is `LayerNormMLP`, `linear` is "
        "`Linear`, `ops` is an MLP of `te.ops`, and `grouped` is `GroupedLinear` with "
        "two experts. See also [your own layers](own-layers.md)",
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
    bias: bool = axis(True, FLAG, "feature", "Whether linear layers have a bias", plainest=False)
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
        "Whether each microbatch gets a new attention mask",
        details="It is an arbitrary `attention_mask`. `shared` uses one mask for all chunks, and "
        "`per_chunk` one for each",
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
        "Whether layers get a constant rotary table as a keyword argument",
        details="The same `rotary_pos_emb` tensor is both the sample and the argument at replay. "
        "`shared` uses one table for all chunks, and `per_chunk` one for each",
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
    weight_cache: bool = axis(
        False,
        FLAG,
        "feature",
        "Whether weights are quantized only once per step",
        details="Capture gets `cache_quantized_params`, and both runs pass `is_first_microbatch`",
        refuses={"the ops model has no weight cache": lambda c: c.caches and c.model == "ops"},
        needs_gpu={"the weight cache needs TE's kernels, and so a GPU": lambda c: c.caches},
    )
    first_last_bf16: bool = axis(
        False,
        FLAG,
        "feature",
        "Whether the first and last layers run without FP8",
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
        details="`set_to_none` sets `.grad` to None before each step. `zeroed` starts with None, "
        "and then zeroes `.grad` in place. `preallocated` creates zeros before the "
        "capture. `main_grad` uses Megatron's float32 buffer and its hook",
    )
    fuse_wgrad: bool = axis(
        True,
        FLAG,
        "feature",
        "Whether the weight-gradient GEMM accumulates directly into main_grad",
        details="It applies only if `grads` is `main_grad`. On the CPU the hook accumulates "
        "instead, unless the gradient is delayed",
        applies=lambda c: c.grads == "main_grad",
    )
    delay_wgrad: str = axis(
        "none",
        choice("none", "immediate", "late", "literal"),
        "feature",
        "Whether weight gradients are computed in a separate pass, and when",
        details="`immediate` is right after the backward, `late` is just before the chunk's next "
        "backward, and `literal` is where `order` puts it. With any of these, `layers` "
        "defaults to 1",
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
        "Whether graphs share their input and output buffers",
        details="This is TE's `_reuse_graph_input_output_buffers`",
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
        "Whether a replay clones the parameter gradients that it returns",
        details="This is TE's `clone_param_grads_on_return`. Releases before 2.19 lack it and "
        "never clone, whichever value is given",
    )
    warmups: int = axis(
        3,
        whole(0, 100),
        "graphing",
        "The number of warm-up iterations before the capture",
        details="This is TE's `num_warmup_iters`",
        draws=(0, 1, 1, 2),
        escapes=(3,),
    )
    earlier_capture: str = axis(
        "none",
        choice("none", "same", "weight_cache"),
        "graphing",
        "Whether another stack is captured and trained first, in the same process",
        details="`same` uses the same settings for it, and `weight_cache` turns on its weight "
        "cache",
    )
    recompute: bool = axis(
        False,
        FLAG,
        "feature",
        "Whether each layer has an activation checkpoint inside it",
        details="The checkpoint is reentrant",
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
        "Whether the first parameter of the last layer is frozen",
        refuses={
            "freezing the only weight leaves nothing to train": lambda c: (
                c.frozen and c.total_layers == 1 and c.model in ("linear", "grouped")
            )
        },
    )
    input_grad: bool = axis(
        True, FLAG, "feature", "Whether the first chunk's input requires a gradient"
    )
    eager_steps: int = axis(
        0,
        whole(0, MAX_STEPS),
        "graphing",
        "The number of steps that run without graphs before the capture",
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
        "Whether the graphs are reset() and captured again after their first step",
    )
    evaluation: str = axis(
        "none",
        choice("none", "eager", "graphed"),
        "feature",
        "Whether a forward pass in evaluation mode runs between steps, and how",
        details="With `eager`, the graphs are captured in training mode, so evaluation must "
        "bypass them. With `graphed`, they are captured in evaluation mode, so training "
        "must bypass them",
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
        "Whether the capture and each forward run under torch.autocast, in bf16",
        details="Autocast's cache is off, as TE requires",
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
        "Whether each layer is followed by a dropout that draws from TE's RNG tracker",
        refuses={
            "only the built-in layers have a tracked dropout": lambda c: (
                c.own_model and c.rng_tracker
            )
        },
    )
    capture_hooks: str = axis(
        "none",
        choice("none", "warmup", "layers"),
        "feature",
        "Which hooks the capture must call: around its warm-up, or around each layer's passes",
        details="`warmup` passes `pre_warmup_hook` and `post_warmup_hook`, and `layers` passes "
        "`capture_time_hooks`. Each hook changes a scale factor in the layer, which ends "
        "at 1 only if all hooks ran in the right order",
        refuses={
            "only the built-in layers have capture hooks": lambda c: (
                c.own_model and c.capture_hooks != "none"
            )
        },
    )
    replay_on: str = axis(
        "current",
        choice("current", "stream", "event"),
        "feature",
        "The stream on which graphs replay: the current one, one that the caller passes, or that "
        "stream with an event",
        details="`stream` passes `cuda_graph_stream`. `event` also passes `cuda_graph_event`, "
        "which each graph records at its end",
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
        "How make_graphed_callables is called: with samples in lists or in tuples, once for each "
        "layer, or with functions instead of modules",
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
        "How the capture is told the number of layers in each chunk",
        details="`_num_layers_per_chunk` is a list, is one number, or is left out",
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
        "Whether the captured backward retains autograd's graph",
        details="This is TE's `retain_graph_in_backward`",
    )
    allow_unused: bool = axis(
        True,
        FLAG,
        "graphing",
        "Whether the capture allows an input to go unused",
        details="This is TE's `allow_unused_input`",
    )
    fp8_arguments: str = axis(
        "needed",
        choice("needed", "all", "deprecated"),
        "graphing",
        "Which FP8 arguments the capture gets: only those needed, all, or all under their "
        "deprecated fp8_* names",
        details="This applies even when FP8 is off. With `all`, FP8 is switched on or off for "
        "each layer separately",
    )
    default_recipe: bool = axis(
        False,
        FLAG,
        "feature",
        "Whether the recipe is left out, so that TE uses its default",
        details="On GPUs before Blackwell, the default is delayed scaling",
        refuses={
            "default_recipe stands in for the delayed recipe": lambda c: (
                c.default_recipe and c.recipe != "delayed"
            )
        },
    )

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "StackCase":
        given = dict(values)
        if given.get("order"):
            _follow_order(given)
        elif "literal" in (given.get("schedule"), given.get("delay_wgrad")):
            raise Misfit("the value 'literal' needs an `order`, such as 1,2,-2,-1.")
        if given.get("pp_rank") == "all":
            raise UsageError("a case has one pp_rank. Give its number.")
        if given.get("graph_source") == "torch":
            given.setdefault("schedule", "shared")
        if given.get("delay_wgrad", "none") != "none":
            given.setdefault("layers", (1,))
        return super(StackCase, cls).from_values(given)

    def check_limits(self) -> None:
        if self.pp_rank >= self.pp_size:
            raise Misfit(
                f"impossible schedule: pp_rank {self.pp_rank} is not in a pipeline of pp_size "
                f"{self.pp_size}. Ranks count from 0."
            )
        super(StackCase, self).check_limits()

    def changed(self, change: Change) -> "StackCase | None":
        """Return the changed case. A literal order is cut to fit, or dropped for a new schedule."""
        change = dict(change)
        if change.get("schedule") == "literal":
            change["order"] = schedules.without_weight_gradients(self.pass_order())
        elif "schedule" in change:
            change["order"] = ()
            if self.delay_wgrad == "literal":
                change.setdefault("delay_wgrad", "late")
        order = change.get("order", self.order)
        if order and change.get("delay_wgrad", "literal") != "literal":
            order = schedules.without_weight_gradients(order)
        chunks, microbatches = (change.get(n, self.value(n)) for n in ("chunks", "microbatches"))
        change["order"] = tuple(
            entry
            for entry, step in zip(order, schedules.passes(order), strict=True)
            if step.chunk < chunks and step.microbatch < microbatches
        )
        return super(StackCase, self).changed(change)

    def settings(self) -> dict[str, Any]:
        """Return a value for every axis, even an idle one, as a grid's condition may name any."""
        idle = {name: self.value(name) for name in all_axes() if not self.is_affected_by(name)}
        plain = {"order": ORDER.write(self.order), "group_size": self.group_size or self.pp_size}
        return super(StackCase, self).settings() | idle | plain

    def id_values(self) -> dict[str, Any]:
        values = {k: v for k, v in super(StackCase, self).id_values().items() if v != "literal"}
        # With torch's function, a schedule that is left out means `shared`.
        is_explicit = self.graph_source == "torch" and _interleaved(self)
        return values | ({"schedule": self.schedule} if is_explicit else {})

    def leaps(self, first_wrong_step: int) -> Iterator[Change]:
        for change in super(StackCase, self).leaps(first_wrong_step):
            if not self.own_model:
                yield change | {"model": _MODELS_SIMPLEST_FIRST[0]}
            yield change

    def eager_twin(self) -> "StackCase":
        """Return the case without the settings that only its graphed run sees."""
        graphing = {n: a.default for n, a in self.axes().items() if a.role == "graphing"}
        return replace(self, **graphing)

    @property
    def loaded_code(self) -> str:
        return self.model if self.own_model else ""

    @property
    def cost(self) -> int:
        passes = self.total_layers * self.microbatches * (self.steps + 3)
        return _COST_OF_A_LAYER.get(self.model, 4) * passes

    @property
    def has_attention_heads(self) -> bool:
        return self.model == "transformer"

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
        """Whether the layers are the user's."""
        return self.model not in BUILT_IN_MODELS

    @property
    def quantized(self) -> bool:
        """Whether it has an FP8 or FP4 recipe."""
        return self.recipe != "none"

    @property
    def expert_block(self) -> int:
        """The number that each expert's token count must be a multiple of, under this recipe."""
        return {"mxfp8": 32, "nvfp4": 128}.get(self.recipe, 16)

    @property
    def delayed(self) -> bool:
        """Whether weight gradients are computed in passes of their own."""
        return self.delay_wgrad != "none"

    @property
    def caches(self) -> bool:
        """Whether this capture or an earlier one has the weight cache."""
        return self.weight_cache or self.earlier_capture == "weight_cache"

    def pass_order(self) -> schedules.Order:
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


def _follow_order(given: dict[str, Any]) -> None:
    """Set the axes that a literal order implies, or raise `Misfit` if they disagree with it."""
    order = given["order"]
    chunks, microbatches = schedules.counts(order)
    implied = {"chunks": chunks, "microbatches": microbatches, "schedule": "literal"}
    if order != schedules.without_weight_gradients(order):
        implied["delay_wgrad"] = "literal"
    elif given.get("delay_wgrad") == "literal":
        raise Misfit("delay_wgrad 'literal' needs half entries, such as -1.5, in the order.")
    for name, value in implied.items():
        if given.setdefault(name, value) != value:
            raise Misfit(
                f"the order implies {name} = {value}, but {name} is {given[name]}. "
                f"Leave {name} out."
            )
