"""What a training script gives Megatron's `pretrain`: a model, a dataset and a forward step."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from megatron.core import __version__, parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, arguments, global_vars, pretrain
from megatron.training.utils import is_first_or_last_pipeline_stage

from ..releases import series_of

_FIELDS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
_SERIES = series_of(__version__)
Batch = dict[str, torch.Tensor | None]


@cache
def _model_config() -> Any:
    build = getattr(argument_utils, "core_transformer_config_from_args", None)
    return (build or arguments.core_transformer_config_from_args)(global_vars.get_args())


def _call(function: Callable[..., Any], **offered: Any) -> Any:
    """Call a function of Megatron's with those arguments that it takes in this release."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})


def _reads_data(vp_stage: int | None) -> bool:
    """Return whether this rank reads batches. Each tensor-parallel rank reads its own copy."""
    config = _model_config()
    return bool(
        is_first_or_last_pipeline_stage(vp_stage)
        or _call(
            mtp.mtp_on_this_rank,
            config=config,
            layout=config.pipeline_model_parallel_layout,
            mtp_num_layers=config.mtp_num_layers,
            ignore_virtual=False,
            vp_stage=vp_stage,
            pp_group=parallel_state.get_pipeline_model_parallel_group(),
        )
    )


def _datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    args = global_vars.get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=global_vars.get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    is_built = partial(_reads_data, vp_stage)
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, is_built, config).build()


def _next_batch(data: Iterator[Batch] | None) -> Batch:
    if data is None:
        return dict.fromkeys(_FIELDS)
    read = next(data)
    batch = {n: t.cuda(non_blocking=True) if (t := read.get(n)) is not None else t for n in _FIELDS}
    group = parallel_state.get_context_parallel_group()
    own_part: Batch = _call(
        get_batch_on_this_cp_rank, batch=batch, cp_group=group, is_hybrid_cp=False, dynamic_cp=False
    )
    return own_part


def _loss(mask: Any, losses: torch.Tensor) -> tuple[Any, ...]:
    """Return the loss, its number of tokens, and the two together for Megatron's log."""
    total, tokens = (losses.float() * mask).sum(), mask.sum().to(torch.int)
    args = global_vars.get_args()
    if args.check_for_nan_in_loss_and_grad or args.check_for_spiky_loss:
        # Like Megatron's own script, this reads the loss back, which matters inside a capture.
        get_rerun_state_machine().validate_result(total, torch.isnan, "the loss is NaN")
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def _forward_step(
    data: Iterator[Batch] | None, model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    tokens, positions, mask, labels, loss_mask = map(_next_batch(data).get, _FIELDS)
    forward = model.build_schedule_plan if return_schedule_plan else model
    output = forward(tokens, positions, mask, labels=labels, loss_mask=loss_mask)
    return output, partial(_loss, loss_mask)


def _embedding_ranks(pipeline: list[int]) -> list[int]:
    holders = {pipeline[0], *mtp.get_mtp_ranks(pipeline, _model_config())}
    if not global_vars.get_args().untie_embeddings_and_output_weights:
        holders.add(pipeline[-1])
    return sorted(holders)


def _run_config() -> Any:
    """Read the flags, and return the configuration that `pretrain` takes from 0.18 on."""
    args = arguments.parse_and_validate_args()
    if _SERIES == (0, 18):
        return argument_utils.pretrain_cfg_container_from_args(args)
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model = getattr(argument_utils, f"{kind}_config_from_args")(args)
    if _SERIES == (0, 19):
        return argument_utils.pretrain_cfg_container_from_args(args, model)
    if _SERIES == (0, 20):
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
        return config
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    return config


def train() -> None:
    """Train the model that the flags on the command line describe."""
    vars(_datasets)["is_distributed"] = True
    parts = {
        "train_valid_test_dataset_provider": _datasets,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": _forward_step,
        "get_embedding_ranks": _embedding_ranks,
    }
    if _SERIES <= (0, 18):
        from .gpt import build_gpt

        parts["model_provider"] = partial(build_gpt, _model_config)
    if _SERIES >= (0, 18):
        parts["cfg_container"] = _run_config()
    pretrain(**parts)
