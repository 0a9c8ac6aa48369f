model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  num_query_groups: 32
  seq_length: 4096
  gated_linear_unit: true
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  bf16: true
  fp16: false
  num_moe_experts: 16
  moe_router_topk: 4
  moe_layer_freq: [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
  moe_router_load_balancing_type: seq_aux_loss
  pipeline_model_parallel_size: 4
  num_layers_per_virtual_pipeline_stage: 4
  expert_model_parallel_size: 4
  fp8: null
  cuda_graph_impl: transformer_engine
  cuda_graph_modules: [attn, moe_router]
train:
  micro_batch_size: 1
  global_batch_size: 256
checkpoint:
  save: /results/checkpoints
