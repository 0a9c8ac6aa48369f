"""A pipeline on the CPU that has Megatron's hooks and some of its flags, for the recorder's tests.

MEGATRON_TOY_FAULT=WHAT:RANK:RUN plants a fault at step 4. RUN is `eager` or `graphed`.
"""

import argparse

from megatron.training import training

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("num-layers", "global-batch-size", "micro-batch-size", "train-iters", "eval-iters"):
    parser.add_argument(f"--{name}", type=int)
for name in ("pipeline-model-parallel-size", "cuda-graph-warmup-steps", "eval-interval"):
    parser.add_argument(f"--{name}", type=int, default=1)
parser.add_argument("--hidden-dropout", type=float, default=0.0)
parser.add_argument("--recompute-granularity")
parser.add_argument("--cuda-graph-impl", default="none")
parser.add_argument("--cuda-graph-modules", choices=["attn", "mlp"])
parser.add_argument("--fp32-residual-connection", action="store_true")

if __name__ == "__main__":
    training.pretrain(parser.parse_known_args()[0])
