"""A pipeline on the CPU that has Megatron's hooks and flags, for the recorder's tests.

MEGATRON_TOY_FAULT=WHAT:RANK:RUN plants a fault at step 4. RUN is `eager` or `graphed`.
MEGATRON_TOY_WRONG_RECOMPUTATION makes recomputation spoil the gradients, with or without graphs.
MEGATRON_TOY_SHORT_PLAIN_JOB ends a run without recomputation after three steps.
MEGATRON_TOY_RELEASE gives the parser the flags of an older release, or of a fork.
"""

import argparse
import os

from megatron.training import training

from gradcheck_harness.workloads.megatron.jobs.options import options

NUMBERS = {
    **dict.fromkeys(["--num-layers", "--global-batch-size", "--micro-batch-size"], int),
    **dict.fromkeys(["--train-iters", "--eval-iters", "--eval-interval", "--save-interval"], int),
    **dict.fromkeys(["--pipeline-model-parallel-size", "--cuda-graph-warmup-steps"], int),
    "--hidden-dropout": float,
}


def declared(release):
    table = dict(options())
    table["--hidden-dropout"] = table["--hidden-dropout"]._replace(default=0.0)
    modules, impl = table["--cuda-graph-modules"], table["--cuda-graph-impl"]
    if release == "0.17":
        table["--cuda-graph-scope"] = table.pop("--cuda-graph-modules")
        table["--cuda-graph-impl"] = impl._replace(choices=["none", "local", "transformer_engine"])
    if release == "0.14":
        del table["--cuda-graph-impl"]
    if release == "fork":
        table["--optimizer"] = table["--optimizer"]._replace(choices=["adam", "forkopt"])
        table["--fork-gate"] = modules._replace(setting="fork_gate", group="fork", takes=True)
    return table


parser, groups = argparse.ArgumentParser(allow_abbrev=False), {}
for flag, option in declared(os.environ.get("MEGATRON_TOY_RELEASE")).items():
    if option.group not in groups:
        groups[option.group] = parser.add_argument_group(option.group)
    if option.is_switch:
        kind = {"action": "store_const", "const": option.takes}
    else:
        count = option.takes if option.is_list else int(option.takes)
        kind = {"nargs": None if count == 1 else count, "type": NUMBERS.get(flag)}
        kind["choices"] = option.choices
    groups[option.group].add_argument(flag, dest=option.setting, default=option.default, **kind)

if __name__ == "__main__":
    training.pretrain(parser.parse_args())
