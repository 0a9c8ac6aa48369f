#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=8

export CUDA_DEVICE_MAX_CONNECTIONS=1 NVTE_FUSED_ATTN=1

sizes() {
    local width=$1
    echo "--num-layers 32 --hidden-size $width --num-attention-heads $((width / 128))"
}

OPTIONS="$(sizes 4096) \
    --seq-length=4096 --max-position-embeddings 4096 \
    --swiglu --bf16"
OPTIONS="$OPTIONS --num-experts 16 --moe-router-topk 4 --moe-layer-freq '([0]*2+[1]*30)'"
OPTIONS+=" --moe-router-load-balancing-type seq_aux_loss"
OPTIONS+=" --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 4"
OPTIONS+=" --expert-model-parallel-size 4 --micro-batch-size 1 --global-batch-size 256"
OPTIONS+=" --cuda-graph-impl transformer_engine --cuda-graph-modules attn moe_router"
if [ -d "$SCRATCH/checkpoints" ]; then
    OPTIONS+=" --load $SCRATCH/checkpoints"
fi

srun --container-image "$IMAGE" bash -c "cd /workspace && python -u pretrain_gpt.py $OPTIONS"
