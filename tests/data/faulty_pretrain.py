"""Megatron itself, where MEGATRON_FAULT=WHAT:RANK:RUN plants a fault at step 4."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

from megatron.training import training

from gradcheck_harness.workloads.megatron.running import pretrain

what, rank, run = os.environ["MEGATRON_FAULT"].split(":")
is_faulty = rank == os.environ["RANK"] and (run == "graphed") == ("--cuda-graph-impl" in sys.argv)
train_step, steps = training.train_step, itertools.count(1)


def faulty_step(*args, **kwargs):
    if is_faulty and next(steps) == 4:
        if what == "raise":
            raise ValueError("planted")
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    return train_step(*args, **kwargs)


with Path(os.environ["MEGATRON_PIDS"]).open("a") as pids:
    pids.write(f"{os.getpid()}\n")
training.train_step = faulty_step
pretrain.main()
