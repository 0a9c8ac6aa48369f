"""The entry point for Megatron's wheel, which has the whole training loop but no script.

It gives `pretrain` the two things that a script must: a dataset and a forward step.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, arguments, global_vars, pretrain
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func
from megatron.training.utils import is_first_or_last_pipeline_stage

_FIELDS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
Batch = dict[str, torch.Tensor | None]


def _model_config() -> Any:
    return global_vars.get_run_config().model.transformer


def _reads_data(vp_stage: int | None, **_: object) -> bool:
    """Return whether this rank reads batches. Each tensor-parallel rank reads its own copy."""
    config = _model_config()
    return bool(
        is_first_or_last_pipeline_stage(vp_stage)
        or mtp.mtp_on_this_rank(
            layout=config.pipeline_model_parallel_layout,
            mtp_num_layers=config.mtp_num_layers,
            ignore_virtual=False,
            vp_stage=vp_stage,
            pp_group=parallel_state.get_pipeline_model_parallel_group(),
        )
    )


def _datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    return build_gpt_datasets(sizes, vp_stage, built_on_rank=_reads_data)


def _next_batch(data: Iterator[Batch] | None) -> Batch:
    if data is None:
        return dict.fromkeys(_FIELDS)
    read = next(data)
    batch = {n: t.cuda(non_blocking=True) if (t := read.get(n)) is not None else t for n in _FIELDS}
    group = parallel_state.get_context_parallel_group()
    own_part: Batch = get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=group)
    return own_part


def _forward_step(
    loss: Callable[..., Any],
    data: Iterator[Batch] | None,
    model: Any,
    return_schedule_plan: bool = False,
) -> tuple[Any, Callable[..., Any]]:
    tokens, positions, mask, labels, loss_mask = map(_next_batch(data).get, _FIELDS)
    forward = model.build_schedule_plan if return_schedule_plan else model
    output = forward(tokens, positions, mask, labels=labels, loss_mask=loss_mask)
    return output, partial(loss, loss_mask, model=model)


def _embedding_ranks(pipeline: list[int]) -> list[int]:
    holders = {pipeline[0], *mtp.get_mtp_ranks(pipeline, _model_config())}
    if not global_vars.get_args().untie_embeddings_and_output_weights:
        holders.add(pipeline[-1])
    return sorted(holders)


def main() -> None:
    """Train a GPT model with the flags on the command line."""
    # Block the import of transformers. Megatron wants it only for tokenizers that no checked job
    # uses, and importing it takes half of a run's time.
    sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    vars(_datasets)["is_distributed"] = True
    step = partial(_forward_step, build_loss_func(config))
    pretrain(
        config, _datasets, ModelType.encoder_or_decoder, step, get_embedding_ranks=_embedding_ranks
    )


if __name__ == "__main__":
    main()
