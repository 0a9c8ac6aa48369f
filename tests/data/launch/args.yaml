ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: '1'
  NVTE_FUSED_ATTN: '1'
ARGS:
  num_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  seq_length: 4096
  max_position_embeddings: 4096
  swiglu: true
  bf16: true
  num_experts: 16
  moe_router_topk: 4
  moe_layer_freq: ([0]*2+[1]*30)
  moe_router_load_balancing_type: seq_aux_loss
  pipeline_model_parallel_size: 4
  num_layers_per_virtual_pipeline_stage: 4
  expert_model_parallel_size: 4
  micro_batch_size: 1
  global_batch_size: 256
  cuda_graph_impl: transformer_engine
  cuda_graph_modules:
    - attn
    - moe_router
  load: ${OUTPUT_PATH}/checkpoints
