"""`make operations`: check each of torch's own operation samples inside a small layer.

The verdicts on this machine are compared with those stored from a GPU. On a GPU, `--renew` replaces
the stored verdicts.
"""

import argparse
import json
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

from gradcheck_harness.core.launch import Launch
from gradcheck_harness.core.results import CaseResult
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.devices import machine
from gradcheck_harness.devices.startup import load_engine
from gradcheck_harness.process.pool import DEVICES
from gradcheck_harness.sources.files import resolve

STORED = Path(__file__).resolve().parents[1] / "tests/data/operations.json"
NO_VERDICT = "none"
"""The eager run raised, was not finite or did not repeat, which says nothing about graphs."""
_SETTINGS = {"chunks": 1, "microbatches": 2, "layers": (1,), "hidden_size": 8, "seq_len": 2}
_SETTINGS |= {"dtype": "fp32", "steps": 2, "warmups": 2}
_SAMPLES_SEEN = 12
_PICKS = ("first", "middle", "last")
_SECONDS = 120


@cache
def operations() -> dict[str, Any]:
    """Return torch's `OpInfo` for each operation that is differentiable in float32, by name."""
    import torch

    # Importing op_db would initialise CUDA, through torch and numba, after which forking fails.
    sys.modules["numba"] = None  # type: ignore[assignment]
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        from torch.testing._internal.common_methods_invocations import op_db

    return {
        "_".join(filter(None, (op.name, op.variant_test_name))).replace(".", "_"): op
        for op in op_db
        if op.supports_autograd and torch.float32 in op.dtypes
    }


def __getattr__(name: str) -> Any:
    """Return a layer factory for a name such as `first_add`: a sample's place and an operation."""
    which, _, operation = name.partition("_")
    if which not in _PICKS or operation not in operations():
        raise AttributeError(name)
    return partial(_layer, operations()[operation], which)


def _layer(operation: Any, which: str, spec: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

    made = operation.sample_inputs(spec.device.type, spec.dtype, requires_grad=True)
    samples = [tree_flatten((s.input, s.args, s.kwargs)) for s in islice(made, _SAMPLES_SEEN)]
    useful = [
        sample
        for sample in samples
        if any(getattr(t, "requires_grad", False) and t.numel() > 1 for t in sample[0])
    ]
    useful = useful or samples
    leaves, structure = useful[{"first": 0, "middle": len(useful) // 2, "last": -1}[which]]
    trained = [i for i, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]

    class Layer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1, device=spec.device))
            self.weights = torch.nn.ParameterList(leaves[i].detach().clone() for i in trained)

        def forward(self, hidden: Any) -> Any:
            # Clone the operands, since an operation such as batch norm may change them.
            weights = dict(zip(trained, self.weights, strict=True))
            operands = [weights.get(i, leaf) for i, leaf in enumerate(leaves)]
            operands = [x.clone() if isinstance(x, torch.Tensor) else x for x in operands]
            first, args, kwargs = tree_unflatten(operands, structure)
            for result in tree_leaves(operation(first, *args, **kwargs)):
                if getattr(result, "requires_grad", False):
                    hidden = hidden + result.to_dense().abs().nan_to_num(0, 0).sum().tanh()
            return hidden * self.gain

    return Layer()


def outcome(result: CaseResult) -> str:
    """Return the result's status, or `NO_VERDICT` if the result says nothing about graphs."""
    failure = result.failure
    useless = failure and (failure.run == "eager" or failure.kind in ("no reference", "unstable"))
    return NO_VERDICT if useless else result.status


def check(models: Sequence[str], device: str, jobs: int) -> Iterator[tuple[str, CaseResult]]:
    """Yield each model with its result.

    Models are checked in forks of this process, because a pool's workers would each have to import
    the samples.
    """
    make_engine = load_engine(device)[0]
    operations()
    waiting = deque(models)
    running: dict[Connection, tuple[Any, str]] = {}

    def assign(channel: Connection | None = None, process: Any = None) -> None:
        if channel is None:
            channel, theirs = multiprocessing.Pipe()
            fork = multiprocessing.get_context("fork")
            process = fork.Process(target=_serve, args=(make_engine, theirs), daemon=True)
            process.start()
            theirs.close()
        running[channel] = process, waiting[0]
        channel.send(waiting.popleft())

    while waiting or running:
        while waiting and len(running) < jobs:
            assign()
        ready = wait(list(running))
        for channel in [channel for channel in running if channel in ready]:
            process, model = running.pop(channel)
            try:
                result, poisoned = channel.recv()
            except (EOFError, OSError):
                result, poisoned = CaseResult(model, "error", "The process ended."), True
            if waiting and not poisoned:
                assign(channel, process)
            else:
                process.kill()
                channel.close()
            yield model, result


def _serve(make_engine: Callable[[], Any], channel: Connection) -> None:
    import gc
    import warnings

    from gradcheck_harness.judge.checking import check
    from gradcheck_harness.judge.trainer import Assignment
    from gradcheck_harness.workloads.stack.trainer import StackTrainer

    warnings.simplefilter("ignore")
    gc.freeze()
    gc.disable()
    trainer, source = StackTrainer(make_engine()), resolve("installed")
    assignment = Assignment(source, Launch({}, (), 0), lambda run, step: None)
    while True:
        case = make_case(_SETTINGS | {"model": channel.recv()})
        signal.alarm(_SECONDS)
        channel.send(check(trainer, case, assignment))
        gc.collect()


def verdicts(names: Sequence[str], device: str, jobs: int) -> dict[str, list[CaseResult]]:
    """Return each operation's results, one for each of its samples."""
    models = {name: [f"scripts.operations:{w}_{name}" for w in _PICKS] for name in names}
    found = dict(check([model for picks in models.values() for model in picks], device, jobs))
    return {name: [found[model] for model in picks] for name, picks in models.items()}


def comparable(stored: str, results: list[CaseResult]) -> list[tuple[str, CaseResult]]:
    """Pair an operation's stored verdicts with its results, where both have a verdict."""
    pairs = zip(stored.split(), results, strict=True)
    return [(theirs, ours) for theirs, ours in pairs if NO_VERDICT not in (theirs, outcome(ours))]


def disagreements(stored: dict[str, str], found: dict[str, list[CaseResult]]) -> dict[str, str]:
    """Describe each operation for which a sample's verdict differs from the stored one."""
    return {
        name: f"the GPU gave {theirs}, and this is {outcome(result)}. {result.reason}"
        for name, results in found.items()
        for theirs, result in comparable(stored[name], results)
        if theirs != outcome(result)
    }


def store(found: dict[str, list[CaseResult]], gpu: str) -> None:
    """Replace the stored verdicts, and note the GPU and the versions that gave them."""
    table = {name: " ".join(map(outcome, results)) for name, results in sorted(found.items())}
    about = {"gpu": gpu, **machine.versions(), "verdicts": table}
    STORED.write_text(json.dumps(about, indent=0) + "\n")


def main() -> None:
    """Compare this machine's verdicts with the stored ones, or renew the stored ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operations")
    parser.add_argument("--renew", action="store_true", help="store this GPU's verdicts")
    parser.add_argument("--device", default="auto", choices=DEVICES)
    options = parser.parse_args()
    device = "cuda" if options.renew else options.device
    gpus, jobs = load_engine(device)[1], machine.usable_cores()
    if options.renew:
        store(verdicts(list(operations()), device, jobs), gpus[0].name)
        return
    stored = json.loads(STORED.read_text())["verdicts"]
    found = verdicts(
        options.names or [name for name in stored if name in operations()], device, jobs
    )
    different = disagreements(stored, found)
    compared = sum(bool(comparable(stored[name], results)) for name, results in found.items())
    print(*(f"{name}: {how}" for name, how in different.items()), sep="\n")
    print(f"{len(different)} of {compared} operations disagree.")


if __name__ == "__main__":
    main()
