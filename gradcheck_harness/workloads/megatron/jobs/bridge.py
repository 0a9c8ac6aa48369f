"""Reads a job from the YAML of a Megatron-Bridge config."""

import re

import yaml

from ....core.errors import UsageError
from .job import Job
from .settings import flags_by_setting, from_settings
from .yaml_file import Entries, Interpolation, entries, is_null, place_of

_OF_THE_RUN = (
    *("dataset", "rng", "scheduler", "validation"),
    *("logger", "checkpoint", "rerun_state_machine"),
)
"""The sections that fitting mostly replaces. Only their settings that have a flag are read."""
_SECTIONS = (
    *_OF_THE_RUN,
    *("dist", "model", "mixed_precision", "comm_overlap", "optimizer", "ddp", "train"),
)
"""The sections that are read. A later one overrides an earlier one."""
_REPLACED = (
    *("_target_", "tokenizer", "profiling", "ft", "straggler", "nvrx_straggler"),
    *("inprocess_restart", "tensor_inspect"),
)
"""The sections on the tokenizer and on watching a run, all of whose flags fitting would drop."""
_NAMES = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "fp8_param": "fp8_param_gather",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
    "average_in_collective": "ddp_average_in_collective",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "bucket_size": "ddp_bucket_size",
}
_OWN = re.compile(
    r"_target_|(params|autocast|pipeline)_dtype|activation_func|(.*_)?init_method|"
    r"(finalize_model_grads|grad_scale|(grad|no|param)_sync)_func|timers|generation_config|"
    r"gated_linear_unit|share_embeddings_and_output_weights|"
    r"bias_activation_fusion|persist_layer_norm|deallocate_pipeline_outputs|batch_p2p_\w+|"
    r"parallel_output|should_pad_vocab|hf_model_id|check_for_nan_in_grad"
)
"""The settings that have no flag, because Megatron's training script derives them from others."""
_USUAL_LAYERS = re.compile(
    r"\.(default_layer|transformer_engine_layer|get_gpt_decoder_block)_spec$"
)
_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_BACKENDS = {"1": "flash", "2": "fused", "3": "unfused", "4": "local", "5": "auto"}
"""The members of Megatron's `AttnBackend`, which older configs give only by number."""
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


def read_bridge(document: Entries, values: Interpolation) -> Job:
    """Return the job in the sections of a Megatron-Bridge config."""
    others = {
        name: node
        for name, node in document.items()
        if name not in (*_SECTIONS, *_REPLACED) and not is_null(node)
    }
    for name, node in others.items() if "_target_" not in document else ():
        raise UsageError(
            f"{place_of(node)}: `{name}` is not a section of Megatron-Bridge's config, so this "
            "file's form is unknown. Give a run's log, or put the flags under MODEL_ARGS."
        )
    given, with_flags = {}, flags_by_setting()
    for section in _SECTIONS:
        for key, node in entries(document.get(section)).items():
            name = _NAMES.get(key, key)
            if not is_null(node) and (name in with_flags or section not in _OF_THE_RUN):
                given[name] = _setting(values, key, values.resolved(node))
    job = _job(given)
    for name, node in others.items():
        job.unchecked[name] = f"{place_of(node)} has this section, which is not understood"
    return job


def _job(given: dict[str, str]) -> Job:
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
    if precision := _PRECISIONS.get(given.get("params_dtype", "").rpartition(".")[2]):
        implied[precision] = True
    if backend := _BACKENDS.get(given.get("attention_backend", "")):
        given["attention_backend"] = backend
    if _USUAL_LAYERS.search(given.get("transformer_layer_spec", "")):
        del given["transformer_layer_spec"]
    with_flags = flags_by_setting()
    settings = {k: v for k, v in given.items() if k in with_flags or not _OWN.fullmatch(k)}
    if not implied["group_query_attention"]:
        settings.pop("num_query_groups", None)
    job = from_settings(settings | {name: "True" for name, holds in implied.items() if holds})
    has_flag = (
        implied["swiglu"] or implied["quick_geglu"] or (implied["squared_relu"] and not gated)
    )
    if not has_flag and (gated or not re.fullmatch(r"(.*\.)?gelu|", activation)):
        kind = "a gated" if gated else "the activation"
        job.unchecked["activation_func"] = f"Megatron has no flag for {kind} {activation or 'gelu'}"
    return job


def _setting(values: Interpolation, key: str, node: yaml.Node) -> str:
    """Return a value in the form that Megatron's log would print."""
    if isinstance(node, yaml.MappingNode):
        parts = entries(node)
        if isinstance(arguments := parts.get("_args_"), yaml.SequenceNode) and arguments.value:
            return _setting(values, key, parts.get("_name_") or arguments.value[0])
        if "_target_" in parts:
            return values.text(key, parts["_target_"])
        return f"{{{', '.join(parts)}}}"
    if isinstance(node, yaml.SequenceNode):
        if key == "pipeline_model_parallel_layout":
            return "|".join(_stage(values, key, stage) for stage in node.value)
        return f"[{', '.join(_setting(values, key, item) for item in node.value)}]"
    text = "None" if is_null(node) else values.text(key, node)
    return {"true": "True", "false": "False"}.get(text.lower(), text)


def _stage(values: Interpolation, key: str, stage: yaml.Node) -> str:
    """Convert one stage of a pipeline layout from a list into Megatron's letters."""
    layers = stage.value if isinstance(stage, yaml.SequenceNode) else [stage]
    names = [values.text(key, layer) for layer in layers]
    if not _LETTERS.keys() >= set(names):
        raise UsageError(
            f"{place_of(stage)}: {key} is not understood. Give each stage as a list of these: "
            f"{', '.join(_LETTERS)}."
        )
    return "".join(_LETTERS[name] for name in names)
