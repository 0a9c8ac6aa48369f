"""Short names for the Megatron flags that this package uses most."""

TENSOR = "--tensor-model-parallel-size"
PIPELINE = "--pipeline-model-parallel-size"
CONTEXT = "--context-parallel-size"
EXPERT = "--expert-model-parallel-size"
EXPERT_TENSOR = "--expert-tensor-parallel-size"

LAYERS = "--num-layers"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
PER_CHUNK = "--num-layers-per-virtual-pipeline-stage"
LAYOUT = "--pipeline-model-parallel-layout"
FIRST = "--decoder-first-pipeline-num-layers"
LAST = "--decoder-last-pipeline-num-layers"
ACCOUNTS = ("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split")
GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"

HIDDEN = "--hidden-size"
HEADS = "--num-attention-heads"
SEQUENCE = "--seq-length"
POSITIONS = "--max-position-embeddings"
MICRO_BATCH = "--micro-batch-size"
GLOBAL_BATCH = "--global-batch-size"
EXPERTS = "--num-experts"
STEPS = "--train-iters"
DROPOUTS = ("--attention-dropout", "--hidden-dropout")
HYBRID_PATTERNS = ("--hybrid-layer-pattern", "--hybrid-override-pattern")
PREDICTION_LAYERS = "--mtp-num-layers"

DECAY_STYLE = "--lr-decay-style"
LR_WARM_UP = "--lr-warmup-iters"
SAVE_INTERVAL = "--save-interval"
NO_NAN_CHECK = "--no-check-for-nan-in-loss-and-grad"
BUCKET_SIZE = "--ddp-bucket-size"
FSDP = ("--use-megatron-fsdp", "--use-torch-fsdp2")

IMPL = "--cuda-graph-impl"
MODULES = "--cuda-graph-modules"
WARM_UP = "--cuda-graph-warmup-steps"
GRAD_OVERLAP, PARAM_OVERLAP = "--overlap-grad-reduce", "--overlap-param-gather"
OPTIMIZER_GRAPH = "--optimizer-cuda-graph"
EXPERT_OVERLAP = "--overlap-moe-expert-parallel-comm"
