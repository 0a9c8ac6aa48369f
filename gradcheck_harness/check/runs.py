"""The eager run and the graphed run of a case, each on a stack of its own."""

import inspect
import random
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from ..cases.case import Case
from ..engines.arguments import graph_arguments
from ..engines.engine import Engine
from ..engines.sources import GraphSource
from ..stacks.feed import SAMPLE_STEP
from .trace import Signature, Trace
from .train import Observer, Runner, Training


def run_eager(case: Case, engine: Engine, observer: Observer | None = None) -> Trace:
    engine.reset(case)
    training = _seeded_training(case.eager_twin(), engine, observer)
    layers = training.stack.layers
    return training.run(
        [[Runner(layer.module, layer.weight_gradients)] * case.microbatches for layer in layers]
    )


def run_graphed(
    case: Case,
    engine: Engine,
    source: GraphSource,
    eager: Trace,
    observer: Observer | None = None,
    trace_frees: bool = False,
) -> Trace:
    engine.reset(case)
    function = engine.graph_function(source)
    signature = inspect.signature(function)

    def run(case: Case, observer: Observer | None = None) -> Trace:
        arguments = graph_arguments(case, source, signature, engine.recipe(case), eager.has_kwargs)
        training = _seeded_training(case, engine, observer)
        watch = engine.memory_watch(trace_frees)
        with watch.capturing():
            runners = _capture(training, function, arguments, eager)
        return replace(training.run(runners), stray_write=watch.stray_write())

    if case.earlier_capture != "none":
        # No reset follows: what this leaves behind in the process is the point.
        cached = case.weight_cache or case.earlier_capture == "weight_cache"
        run(replace(case, steps=1, weight_cache=cached))
    return run(case, observer)


def _seeded_training(case: Case, engine: Engine, observer: Observer | None) -> Training:
    # Seeded only here, so that random state which capture fails to restore shows up.
    random.seed(case.seed)
    numpy.random.seed(case.seed)
    torch.default_generator.manual_seed(case.seed)
    if engine.device.type == "cuda":
        torch.cuda.manual_seed(case.seed)
    return Training(case, engine, observer)


def _capture(
    training: Training, function: Any, arguments: dict[str, Any], eager: Trace
) -> list[list[Runner]]:
    case, stack, feed = training.case, training.stack, training.feed
    graphs_per_layer = 1 if case.schedule == "shared" else case.microbatches
    slots = [
        (layer.spec, microbatch)
        for chunk in stack.chunks
        for microbatch in range(graphs_per_layer)
        for layer in chunk
    ]
    # Lists, which releases before 2.12 need for buffer reuse.
    samples = [
        tuple(
            _sample(training, signature, spec.index, microbatch, position)
            for position, signature in enumerate(eager.signatures[spec.index])
        )
        for spec, microbatch in slots
    ]
    if "sample_kwargs" in arguments:
        arguments["sample_kwargs"] = [feed.kwargs(spec, SAMPLE_STEP, mb) for spec, mb in slots]
    graphed = function(tuple(layer.module for layer in stack.layers), samples, **arguments)
    runners: list[list[Runner]] = [[] for _ in stack.layers]
    for (spec, _), callable_ in zip(slots, graphed, strict=True):
        runners[spec.index].append(Runner(callable_, getattr(callable_, "backward_dw", _no_graph)))
    return [row * (case.microbatches // graphs_per_layer) for row in runners]


def _no_graph() -> None:
    raise RuntimeError("the graphed callable has no backward_dw")


def _sample(training: Training, signature: Signature, *key: int) -> Tensor:
    """Return a new leaf with the layout of the real input, since a graph copies into it."""
    example = signature.example
    if signature.stride == example.stride() or 0 in signature.stride:
        sample = torch.empty_like(example)
    else:
        sample = example.new_empty_strided(example.shape, signature.stride)
    if example.is_floating_point():
        sample.copy_(training.feed.noise(example, "sample", *key))
    else:
        sample.copy_(example.flip(tuple(range(example.dim()))))  # indices must stay in range
    return sample.requires_grad_(signature.requires_grad)
