"""Converts named settings, from a Megatron log or a Megatron-Bridge config, into flags."""

import re
from collections.abc import Mapping
from pathlib import Path

from ....core.errors import UsageError
from .job import Flags, Job, Words, spelling
from .names import CHUNKS, LAYOUT, PER_CHUNK
from .options import Option, derived_settings, options, release
from .unknown import Doubt, as_written, unknowns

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
    return from_settings(settings)


def flags_by_setting() -> dict[str, list[str]]:
    """Return the flags that set each of the names that a log shows."""
    flags: dict[str, list[str]] = {}
    for flag, option in options().items():
        flags.setdefault(option.setting, []).append(flag)
    return flags


def from_settings(settings: Mapping[str, str]) -> Job:
    """Return the job with these settings. A setting that has no flag is recorded as unchecked."""
    world_size = settings.get("world_size", "")
    job = Job(world_size=int(world_size) if world_size.isdecimal() else None)
    by_setting, implied = flags_by_setting(), _implied(settings)
    for name, text in settings.items():
        flags = by_setting.get(name) or [flag for flag in [spelling(name)] if flag in options()]
        if name in implied or text == "None" or _PROGRESS.fullmatch(name):
            continue
        if flags:
            job.flags |= _flag_for(flags, text)
        elif text not in _EMPTY:
            job.unchecked[name] = f"it is {as_written(text)}, and {release()} has no flag for it"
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
        for unknown in unknowns(text):
            return Flags({flags[0]: (unknown.marked(Doubt.CONDITION),)})
        if text not in ("True", "False") and text not in _EMPTY:
            raise UsageError(f"{option.setting} is {text!r}. Set it to true or false.")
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
