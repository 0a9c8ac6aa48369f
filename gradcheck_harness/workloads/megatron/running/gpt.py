"""Builds the GPT model for the wheels of Megatron 0.17 and 0.18, which leave that to a script."""

from collections.abc import Callable
from typing import Any

from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.transformer.spec_utils import import_module
from megatron.training import get_args

from ....core.errors import Unsupported

_AS_IN_THE_FLAGS = (
    "fp16_lm_cross_entropy",
    "position_embedding_type",
    "rotary_percent",
    "rotary_base",
)


def build_gpt(
    default_config: Callable[[], Any], config: Any = None, vp_stage: int | None = None, **stage: Any
) -> Any:
    """Return one chunk of the model. `stage` says whether it is the pipeline's first or last."""
    args, config = get_args(), config or default_config()
    if args.hybrid_layer_pattern:
        raise Unsupported(
            "the built-in training script builds a hybrid model only with megatron-core 0.19 or "
            "later. Give the training script of your checkout as --entry"
        )
    options = {
        "use_transformer_engine": args.transformer_impl == "transformer_engine",
        "vp_stage": vp_stage,
    }
    norms = {"normalization": args.normalization, "qk_l2_norm": args.qk_l2_norm}
    if args.spec:
        layers = import_module(args.spec)
    elif args.experimental_attention_variant:
        layers = variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage=vp_stage
        )
    else:
        layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, **options, **norms)
    prediction = None
    if args.mtp_num_layers:  # Its layers are of the same kind as the decoder's last.
        *_, last = gpt_layer_specs.get_gpt_decoder_layer_specs(config, **options, **norms)
        prediction = gpt_layer_specs.get_gpt_mtp_block_spec(config, last, **options)
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        mtp_block_spec=prediction,
        vp_stage=vp_stage,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        rope_scaling=args.use_rope_scaling,
        **{name: getattr(args, name) for name in _AS_IN_THE_FLAGS},
        **stage,
    )
