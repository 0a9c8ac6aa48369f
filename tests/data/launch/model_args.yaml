# Flags as keys.
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
  NVTE_FUSED_ATTN: 1
MODEL_ARGS:
  --num-layers: 32
  --hidden-size: 4096
  --num-attention-heads: 32
  --seq-length: 4096
  --max-position-embeddings: 4096
  --swiglu: true
  --bf16: true
  --fp16: false
  --num-experts: 16
  --moe-router-topk: 4
  --moe-layer-freq: ([0]*2+[1]*30)
  --moe-router-load-balancing-type: seq_aux_loss
  --pipeline-model-parallel-size: 4
  --num-layers-per-virtual-pipeline-stage: 4
  --expert-model-parallel-size: 4
  --micro-batch-size: 1
  --global-batch-size: 256
  --cuda-graph-impl: transformer_engine
  --cuda-graph-modules: "[attn moe_router]"
  --save: ${CHECKPOINT_SAVE_PATH}
TEST_TYPE: regular
