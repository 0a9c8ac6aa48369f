"""Converts named settings, from a Megatron log or a Megatron-Bridge config, into flags."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ....core.errors import UsageError
from .job import Flags, Job, Words, spelling
from .names import CHUNKS, LAYOUT, PER_CHUNK
from .options import Option, derived_settings, options, release

LOG_HEAD = re.compile(r"-{5} arguments -{5}|\bnum_attention_heads \.{5,} \d")
_LINE = re.compile(r"(?m)(?:^|[\s:\]])([a-zA-Z_]\w*) (?:\.+ |(?<=\w{48} ) )(.*)$")
_EMPTY = ("None", "False", "0", "0.0", "[]", "()", "{}", "")
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "uint8": "fp8"}
_COPIES = {
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "tensor_parallel_num_weight_shards": "tensor_model_parallel_size",
    "tensor_parallel_num_sequence_shards": "tensor_model_parallel_size",
    "expert_tensor_parallel_num_weight_shards": "expert_tensor_parallel_size",
    "expert_tensor_parallel_size": "tensor_model_parallel_size",
}
"""Settings that Megatron copies from another setting. It refuses some of them as flags."""
_PROGRESS = re.compile(r"consumed_.*|skipped_train_samples|(curr_)?iteration|do_(train|valid|test)")
_BRIDGE_NAMES = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "fp8_param": "fp8_param_gather",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
    "average_in_collective": "ddp_average_in_collective",
    "bucket_size": "ddp_bucket_size",
}
_BRIDGE_OWN = re.compile(
    r"_target_|.*_(dtype|func|method|spec)|gated_linear_unit|share_embeddings_and_output_weights|"
    r"bias_activation_fusion|persist_layer_norm|deallocate_pipeline_outputs|batch_p2p_\w+|"
    r"parallel_output|should_pad_vocab|hf_model_id|check_for_nan_in_grad"
)


def read_log(text: str, path: Path) -> Job:
    """Return the job in the block of arguments that Megatron prints at start-up.

    If the log holds several runs, the first is read. A launcher's prefix on each line is ignored.
    """
    start = text.find("----- arguments -----")
    block, end, _ = re.sub(r"\x1b\[[\d;]*m", "", text[max(start, 0) :]).partition(
        "end of arguments"
    )
    settings = {name: value.strip() for name, value in _LINE.findall(block)}
    if "num_layers" not in settings or not (end or "world_size" in settings):
        raise UsageError(
            f"{path} has only a part of Megatron's block of arguments. Give all of it, down to "
            "the line `end of arguments`."
        )
    return _job(settings)


def from_bridge(pairs: Iterable[tuple[str, str]]) -> Job:
    """Return the job for the names and values of a Megatron-Bridge config."""
    given = {_BRIDGE_NAMES.get(name, name): value for name, value in pairs if value != "None"}
    activation, gated = given.get("activation_func", ""), given.get("gated_linear_unit") == "True"
    heads = given.get("num_attention_heads")
    implied = {
        "swiglu": gated and activation.endswith("silu"),
        "quick_geglu": gated and activation.endswith("quick_gelu"),
        "squared_relu": activation.endswith("squared_relu"),
        "group_query_attention": given.get("num_query_groups", heads) != heads,
        "untie_embeddings_and_output_weights": (
            given.get("share_embeddings_and_output_weights") == "False"
        ),
    }
    with_flags = _flags_by_setting()
    settings = {k: v for k, v in given.items() if k in with_flags or not _BRIDGE_OWN.fullmatch(k)}
    if not implied["group_query_attention"]:
        settings.pop("num_query_groups", None)
    job = _job(settings | {name: str(holds) for name, holds in implied.items()})
    if gated and not (implied["swiglu"] or implied["quick_geglu"]):
        job.unchecked["gated_linear_unit"] = f"Megatron has no flag for a gated {activation}"
    return job


def _flags_by_setting() -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    for flag, option in options().items():
        flags.setdefault(option.setting, []).append(flag)
    return flags


def _job(settings: Mapping[str, str]) -> Job:
    """Return the job with these settings. A setting that has no flag is recorded as unchecked."""
    world_size = settings.get("world_size", "")
    job = Job(world_size=int(world_size) if world_size.isdecimal() else None)
    by_setting, implied = _flags_by_setting(), _implied(settings)
    for name, text in settings.items():
        flags = by_setting.get(name) or [flag for flag in [spelling(name)] if flag in options()]
        if name in implied or text == "None" or _PROGRESS.fullmatch(name):
            continue
        if flags:
            job.flags |= _flag_for(flags, text)
        elif text not in _EMPTY:
            job.unchecked[name] = f"it is {text}, and {release()} has no flag for it"
    stages = settings.get("virtual_pipeline_model_parallel_size", "None")
    if stages != "None" and job.flags.keys().isdisjoint((LAYOUT, PER_CHUNK, CHUNKS)):
        job.flags.put(CHUNKS, stages)
    return job


def _implied(settings: Mapping[str, str]) -> set[str]:
    """Return the settings that need no flag, because Megatron derives them from others."""
    names = {name for name, origin in _COPIES.items() if settings.get(name) == settings.get(origin)}
    if settings.get("virtual_pipeline_model_parallel_size", "None") == "None":
        names |= {"overlap_p2p_comm", "align_param_gather"}
    if settings.get("position_embedding_type") != "rope":
        names.add("apply_rope_fusion")
    return names | derived_settings()


def _flag_for(flags: list[str], text: str) -> Flags:
    """Return the flag that gives a setting the value `text`, or no flag if that is the default."""
    option = options()[flags[0]]
    if option.is_switch:
        setting = (f for f in flags if str(options()[f].takes) == text != str(option.default))
        return Flags(dict.fromkeys(list(setting)[:1], ()))
    words = _words(text, option)
    default = option.default if isinstance(option.default, list) else [option.default]
    same = len(words) == len(default) and all(map(_same, words, default))
    return Flags({} if same or not words else {flags[0]: words})


def _words(text: str, option: Option) -> Words:
    """Convert a value as Python prints it into command-line words."""
    text = re.sub(r"<\w+\.(\w+): [^>]*>", r"\1", text)  # `<Scope.attn: 2>` becomes `attn`.
    if option.takes != "1":
        return tuple(word for item in text.strip("[]()").split(",") if (word := item.strip(" '\"")))
    if re.fullmatch(r"[\[(][-\d, ]*[\])]", text):
        numbers = text.replace(" ", "")
        return (numbers[1:-1] if option.setting == "window_size" else numbers,)
    name = re.sub(r"^(torch|[A-Z][a-z]\w+)\.(?=[a-z]\w*$)", "", text)
    word = _DTYPES.get(name, name) if text.startswith("torch.") else name
    return (word,) if word else ()


def _same(word: str, default: object) -> bool:
    try:
        return word == str(default) or float(word) == default
    except ValueError:
        return False
