#!/bin/bash
# A launch file as a cluster would get it. `gradcheck megatron` reads it, and never runs it.
export CUDA_DEVICE_MAX_CONNECTIONS=1
CHECKPOINTS=$1
DATA=$2

MODEL=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
)
TRAINING=(
    --bf16 --micro-batch-size 1 --global-batch-size 512 --train-iters 100000 --lr 3e-4
    --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --cuda-graph-impl transformer_engine
)

torchrun --nnodes "${NODES:-4}" --nproc-per-node 8 pretrain_gpt.py "${MODEL[@]}" "${TRAINING[@]}" \
    --data-path "$DATA" --save "$CHECKPOINTS" --load "$CHECKPOINTS" --save-interval 1000
