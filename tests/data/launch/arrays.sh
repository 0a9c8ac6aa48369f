#!/bin/bash
#SBATCH --nodes=2
set -euo pipefail

export CUDA_DEVICE_MAX_CONNECTIONS=1
export NVTE_FUSED_ATTN=1
export WANDB_MODE=offline

CHECKPOINTS=$1
SIZE=${SIZE:-large}
GPUS_PER_NODE=8
PP=${PP:-4}
STAMP=$(date +%s)

case "$SIZE" in
    small) LAYERS=8; HIDDEN=1024 ;;
    large|xl) LAYERS=$((PP * 8)); HIDDEN=4096 ;;
    *) echo "unknown size"; exit 1 ;;
esac

MODEL=(
    --num-layers "$LAYERS"
    --hidden-size $HIDDEN   # the width
    --num-attention-heads $(( HIDDEN / 128 ))
    # --fp16
    --seq-length 4096 --max-position-embeddings 4096
    --swiglu --bf16
)
if [[ $HIDDEN -ge 2048 && -z "${DENSE:-}" ]]; then
    MODEL+=(--num-experts 16 --moe-router-topk 4 --moe-layer-freq "([0]*2+[1]*30)")
    MODEL+=(--moe-router-load-balancing-type seq_aux_loss)
else
    MODEL+=(--qk-layernorm)
fi

mkdir -p "$CHECKPOINTS" && touch ran.txt

torchrun --nnodes 2 --nproc_per_node $GPUS_PER_NODE pretrain_gpt.py "${MODEL[@]}" \
    --pipeline-model-parallel-size $PP --num-layers-per-virtual-pipeline-stage 4 \
    --expert-model-parallel-size 4 \
    --micro-batch-size 1 --global-batch-size 256 \
    --cuda-graph-impl transformer_engine --cuda-graph-modules attn moe_router \
    --save "$CHECKPOINTS/$STAMP" --wandb-project "café runs" 2>&1 | tee train.log
