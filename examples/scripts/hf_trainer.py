"""gradcheck run -- python examples/scripts/hf_trainer.py    (needs a GPU and transformers)"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    use_cache=False,
)
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (64, 32))]

with tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        scratch,
        max_steps=6,
        per_device_train_batch_size=4,
        bf16=True,
        torch_compile=True,
        torch_compile_mode="reduce-overhead",
        save_strategy="no",
        report_to="none",
    )
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=dataset).train()
