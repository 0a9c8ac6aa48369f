"""A Hugging Face Llama block from a small config, with inputs and keyword arguments of its own:

gradcheck verify --model examples/hf_decoder.py:decoder
"""

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding


def config(spec):
    return LlamaConfig(
        hidden_size=spec.hidden_size,
        intermediate_size=2 * spec.hidden_size,
        num_attention_heads=spec.heads,
        attention_dropout=spec.dropout,
        attn_implementation="eager",  # the fused back ends do not repeat bit for bit
    )


def decoder(spec):
    return LlamaDecoderLayer(config(spec), layer_idx=0).to(spec.device, spec.dtype)


def make_inputs(spec, generator):
    shape = spec.batch_size, spec.seq_len, spec.hidden_size  # batch first
    return torch.randn(shape, generator=generator, device=spec.device, dtype=spec.dtype)


def make_kwargs(spec, generator):
    scores = torch.empty(1, 1, spec.seq_len, spec.seq_len, device=spec.device, dtype=spec.dtype)
    positions = torch.arange(spec.seq_len, device=spec.device)[None]
    return {
        "attention_mask": scores.fill_(torch.finfo(spec.dtype).min).triu(1),
        "position_embeddings": LlamaRotaryEmbedding(config(spec)).to(spec.device)(
            scores, positions
        ),
    }


decoder.make_inputs = make_inputs
decoder.make_kwargs = make_kwargs
