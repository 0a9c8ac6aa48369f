"""The baseline of `make bench`: the obvious way to check the grid, in one process.

For each case it builds both stacks, captures with 3 warm-ups, trains 3 steps, and calls
`torch.equal` on each tensor. It prints its times as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.devices.machine import DETERMINISM
from gradcheck_harness.workloads.stack.case import StackCase
from gradcheck_harness.workloads.stack.schedules import passes

SEEDS = 2


def library(device: str) -> tuple[Callable[[StackCase], nn.Module], Callable[..., Any]]:
    """Return how to build a layer and how to graph it. On a GPU that is plain TE."""
    if device == "cpu":
        from gradcheck_harness.devices.cpu import CpuEngine
        from gradcheck_harness.sources.files import resolve
        from gradcheck_harness.workloads.stack.training import torch_layers
        from gradcheck_harness.workloads.stack.training.setup import Setup

        return (
            lambda case: torch_layers.build(Setup.of(case, "cpu")),
            CpuEngine().graph_function(resolve("installed")),
        )
    os.environ.update(DETERMINISM)
    import transformer_engine.pytorch as te

    options = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True}
    return (
        lambda case: te.TransformerLayer(
            case.hidden_size,
            4 * case.hidden_size,
            case.heads,
            params_dtype=torch.bfloat16,
            **options,
        ),
        te.make_graphed_callables,
    )


def noise(case: StackCase, like: Tensor) -> Tensor:
    """Return a random input for the case, with the dtype and device of `like`."""
    return like.new_empty(case.seq_len, case.batch_size, case.hidden_size).normal_()


def train(
    case: StackCase, stack: nn.Module, calls: Sequence[Callable[..., Tensor]], keep: bool
) -> list[Tensor]:
    """Train a stack through `calls`. With `keep`, return copies of its outputs and gradients."""
    torch.manual_seed(case.seed)
    parameters = [parameter for parameter in stack.parameters() if parameter.numel()]
    optimizer = torch.optim.SGD(parameters, lr=1e-3)
    seen: list[Tensor] = []

    def note(tensor: Any) -> None:
        if keep:
            seen.append(tensor.detach().clone())

    for _ in range(case.steps):
        optimizer.zero_grad()
        inputs: dict[tuple[int, int], Any] = {}
        outputs: dict[tuple[int, int], Any] = {}
        for action, chunk, microbatch in passes(case.pass_order()):
            if action == "forward":
                x = outputs[chunk - 1, microbatch] if chunk else noise(case, parameters[0])
                x = inputs[chunk, microbatch] = x.detach().clone().requires_grad_()
                first = (chunk * case.microbatches + microbatch) * case.layers[0]
                for call in calls[first : first + case.layers[0]]:
                    x = call(x)
                    note(x)
                outputs[chunk, microbatch] = x
            else:
                last = chunk + 1 == case.chunks
                gradient = (
                    noise(case, parameters[0]) if last else inputs[chunk + 1, microbatch].grad
                )
                outputs[chunk, microbatch].backward(gradient)
                note(inputs[chunk, microbatch].grad)
        for parameter in parameters:
            note(parameter.grad)
        optimizer.step()
    return seen


def check(
    case: StackCase,
    build: Callable[[StackCase], nn.Module],
    graph: Callable[..., Any],
    keep: bool = True,
) -> bool:
    """Return whether eager and graphed training agree. Without `keep`, nothing is compared."""
    stacks = []
    for _ in range(2):
        torch.manual_seed(case.seed)
        stacks.append(nn.ModuleList(build(case) for _ in range(case.total_layers)))
    eager, graphed = stacks
    slots = [
        chunk * case.layers[0] + layer
        for chunk in range(case.chunks)
        for _ in range(case.microbatches)
        for layer in range(case.layers[0])
    ]
    samples = tuple((noise(case, next(eager.parameters())).requires_grad_(),) for _ in slots)
    order = list(case.pass_order())
    graphs = graph(
        tuple(graphed), samples, num_warmup_iters=3, allow_unused_input=True, _order=order
    )
    expected, actual = (
        train(case, eager, [eager[slot] for slot in slots], keep),
        train(case, graphed, graphs, keep),
    )
    return all(torch.equal(a, b) for a, b in zip(expected, actual, strict=True))


def main(device: str) -> None:
    """Check the 27-case grid for each seed, and print when the imports and each case finished."""
    build, graph = library(device)
    imported, finished = time.time(), []
    for item in load_plan(None, {"seed": list(range(SEEDS))}):
        assert isinstance(item.case, StackCase)
        if not check(item.case, build, graph):
            raise SystemExit(f"the plain loop found a difference in {item.case}")
        finished.append(time.time())
    print(json.dumps({"imported": imported, "finished": finished}))


if __name__ == "__main__":
    main(sys.argv[1])
