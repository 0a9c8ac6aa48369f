"""Decides which flags and environment variables of a job are dropped, and what replaces them."""

import re
from functools import cache

from .job import Flags
from .names import DECAY_STYLE, LR_WARM_UP, SAVE_INTERVAL
from .options import options, usual_section

_GROUPS = {
    *("checkpointing", "logging", "profiling", "straggler", "workload inspector", "msc"),
    *("fault tolerance", "In-process restart", "rerun engine", "fault injector"),
    *("data and dataloader", "dataloader", "tokenizer", "validation", "inference", "rl"),
    *("learning rate and weight decay", "sft", "varlen dataset", "vision"),
    *("offline distillation: teacher logits saving", "offline distillation: cached logits loading"),
}
"""The sections of Megatron's `--help` whose flags are dropped, unless they match `_KEPT`."""
_GROUPS_OF_OTHERS = ("checkpointing", "logging", "tokenizer")
"""The same for flags that only another release or a fork has, which may change the model in any
other section."""
_KEPT = re.compile(
    "|".join(
        (
            # These describe the model, its graphs or its batches.
            r"--(seq-length|cuda-graph-.*|(enable|external)-cuda-graph|inference-rng-tracker)",
            r"--(reset-(position-ids|attention-mask)|eod-mask-loss|freeze-all-layers)",
            r"--(no-create-attention-mask-in-dataloader|.*-load-balanc.*|.*-mem-eff-path)",
            # A graph can freeze the value that these schedules have at its capture.
            r"--(lr-(wsd-)?decay-style|lr-warmup-iters|decoupled-(min-)?lr)",
            r"--((start|end)-weight-decay|weight-decay-incr-style)",
            # These read values back from the GPU, which a capture does not allow.
            r"--(check-for-.*|log-(num-zeros-in-grad|max-attention-logit)|moe-per-layer-logging)",
            r"--(timing-log-level|no-barrier-with-level-1-timing)",
            # These run between two replays, and free memory or remove the model's hooks.
            r"--(eval-(i(ters|nterval)|(global|micro)-batch-size|empty-cuda-cache)|save-interval)",
            r"--check-weight-hash-.*",
        )
    )
)
_DROPPED = re.compile(
    r"--(train-.*|exit-.*|distributed-timeout-.*|(.*-)?flight-recorder-.*|iterations-to-skip|"
    r"local-rank|gpu-sniff-.*|decrease-batch-.*|inference-.*|dataloader-type|"
    r"dump-param-.*|check-.*|external-gpu-device-mapping|moe-(use-)?upcycling.*|"
    r"(.*-)?(load|save|ckpt|checkpoints?|wandb|tensorboard|mlflow|comet|neptune)(-.*)?|"
    r".*-(dir|path|file|filename|folder|url|uri)|(.*-)?(api|access|auth|hf)-(key|token))"
)
"""Dropped in any section. The last two lines also match flags that only a fork has."""

_OWN_GPUS = "it needs a separate GPU for each rank"
_OTHER_DATA = "the check trains on Megatron's plain mock data, with one sequence length"
_HOOKS = "it watches the model's passes in order to write or send data, which the check never does"
_NOT_CHECKED = {
    r"--(no-|disable-)?tp-comm-.*|--symmetric-ar-type": _OWN_GPUS,
    r"--use-(sharp|nccl-ub)|--sharp-.*|--fsdp-manual-registration": _OWN_GPUS,
    r"--pipeline-model-parallel-comm-backend|--use-ring-exchange-p2p": _OWN_GPUS,
    r"--(expert-)?tensor-parallel-num-\w+-shards|--gtp-.*": "the check does not shard weights",
    r"--hierarchical-context-parallel-sizes": "the check uses a single level",
    r"--sft|--fim-data|--use-varlen-dataset|--dataloader-inter-document-masking": _OTHER_DATA,
    r"--(dynamic|hybrid)-context-parallel|--sequence-packing-scheduler": _OTHER_DATA,
    r"--max-seq(len|-length)-per-.*|--pad-packed-.*|--cuda-graph-thd-.*": _OTHER_DATA,
    r"--rampup-batch-size|--step-batch-size-schedule": "the check keeps one batch size",
    r"--step-lr-rescale-schedule": "the check has a short schedule of its own",
    r"--save-(activations|[dw]grads|tokens-per-expert)-interval|--moe-routing-trace-path": _HOOKS,
    r"--tensor-metrics|--log-straggler": _HOOKS,
    r"--skip-train": "the check always trains",
    r"--perform-rl-step|--logits-load-dir": "the check trains on the plain language-model loss",
    r"--use-(mp-args-from-)?checkpoint-args": "the check does not read settings from a checkpoint",
    r"--(te-precision|kitchen)-config-file|--heterogeneous-layers-.*|--yaml-cfg": (
        "it takes settings from another file, which is not read"
    ),
    r"--checkpoint-activations": "Megatron has replaced it by --recompute-granularity full",
    r"--fake-process-group": "the check runs every rank, with real communication",
}
_VARIABLES = re.compile(
    r"NVTE_\w+|CUBLAS(LT)?_WORKSPACE_\w+|CUDNN_FRONTEND_\w+|CUDA_DEVICE_MAX_CONNECTIONS|"
    r"CUDA_GRAPHS_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|NCCL_(ALGO|PROTO|GRAPH_REGISTER)|"
    r"NVIDIA_TF32_OVERRIDE|(MAMBA|CAUSAL_CONV1D)_DETERMINISTIC|"
    r"TORCH_NCCL_AVOID_RECORD_STREAMS|TORCH(DYNAMO|_COMPILE)_DISABLE|(MCORE|MEGATRON)_\w+"
)
_NOT_BEHAVIOUR = re.compile(r".*(DIR|PATH|HOME|ROOT|FILE|REPO|LOGGING_LEVEL|DEBUG(_LEVEL)?)")
_READ_AFTER_IMPORT = (
    *("NCCL_", "CUBLAS", "CUDA_DEVICE_MAX_CONNECTIONS", "TORCHDYNAMO_DISABLE"),
    *("MCORE_", "MEGATRON_", "MAMBA_", "CAUSAL_CONV1D_"),
)


@cache  # Planning a grid asks about the same flags many times.
def why_unchecked(flag: str) -> str | None:
    """Return why the check cannot cover this flag, or None. Such flags are listed in the report."""
    return next((why for names, why in _NOT_CHECKED.items() if re.fullmatch(names, flag)), None)


def is_dropped(flag: str) -> bool:
    """Return whether a fitted job omits this flag, as it does those for data, saving and logs."""
    if why_unchecked(flag):
        return True
    if section := usual_section(flag):
        in_group = section in _GROUPS
    else:
        in_group = flag in options() and options()[flag].group in _GROUPS_OF_OTHERS
    return not _KEPT.fullmatch(flag) and bool(in_group or _DROPPED.fullmatch(flag))


def changes_behaviour(variable: str) -> bool:
    """Return whether an environment variable affects how TE, Megatron, torch or CUDA compute."""
    return bool(_VARIABLES.fullmatch(variable)) and not _NOT_BEHAVIOUR.fullmatch(variable)


def may_be_read_at_import(variable: str) -> bool:
    """Return whether torch or TE may read this environment variable while being imported.

    Megatron's variables do not count, because each rank imports Megatron afresh.
    """
    return not variable.startswith(_READ_AFTER_IMPORT)


def own_flags(flags: Flags) -> Flags:
    """Return the flags that describe the job: neither dropped nor set by `harness_flags`."""
    ours = harness_flags(flags, 0)
    return Flags({f: words for f, words in flags.items() if f not in ours and not is_dropped(f)})


def harness_flags(flags: Flags, steps: int) -> Flags:
    """Return the flags that replace the dropped ones: mock data and a short schedule."""
    own = {
        "--train-iters": steps,
        # A real warm-up's learning rate is too small to change a bf16 weight, so a graph that
        # uses stale weights would pass.
        "--lr": "1e-3",
        "--tokenizer-type": "NullTokenizer",
        "--vocab-size": 1024,
        "--num-workers": 0,
        "--log-interval": 1,
        "--rerun-mode": "disabled",
    }
    if flags.get(DECAY_STYLE, ("constant",)) != ("constant",):
        own["--min-lr"] = "1e-4"
    if flags.get(DECAY_STYLE) == ("WSD",):
        own["--lr-wsd-decay-iters"] = steps
    if LR_WARM_UP in flags:
        own["--lr-warmup-init"] = "5e-4"
    if SAVE_INTERVAL in flags:
        own["--save"] = "checkpoints"  # The ranks skip the writing, and run in a temporary folder.
    if "--use-megatron-fsdp" in flags:
        own["--ckpt-format"] = "fsdp_dtensor"  # Required even if nothing is saved.
    if "--fp16" in flags and "--loss-scale" not in flags:
        own["--initial-loss-scale"] = 1024  # With the default, every step would overflow.
    switches = [
        "--mock-data",
        "--no-one-logger",
        "--te-rng-tracker",  # Megatron would otherwise use it only in the graphed run.
    ]
    return Flags({flag: (str(value),) for flag, value in own.items()} | dict.fromkeys(switches, ()))
