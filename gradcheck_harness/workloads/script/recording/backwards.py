"""Watching backward passes: which graphs they run through, and which weights they reach."""

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor

from ....core.patches import patch
from ....record.live.compiler import is_tracing, skipped, uncompiled
from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.tensors import unwrapped


class Backward:
    """One call of `backward` or of `torch.autograd.grad`."""

    def __init__(self, outputs: Sequence[Any], create_graph: bool, inputs: Sequence[Any]) -> None:
        self.outputs, self.create_graph = outputs, create_graph
        self._inputs = [unwrapped(given) for given in inputs if isinstance(given, Tensor)]
        self.returned: dict[int, Tensor | None] | None = None
        """The gradients by the id of their input, if the call returns them instead of accumulating
        them.
        """
        self.when_done: Callable[[], None] = lambda: None

    def set_result(self, result: Sequence[Tensor | None] | None) -> None:
        """Keep the gradients that `torch.autograd.grad` has returned."""
        if result:
            self.returned = dict(zip(map(id, self._inputs), result, strict=False))

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The tensors that get a gradient."""
        if self._inputs:
            return self._inputs
        waiting = [
            getattr(output, "grad_fn", None) or getattr(output, "node", None)
            for output in self.outputs
        ]
        seen, found = {None}, []
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]  # type: ignore[union-attr]
                if type(node).__name__ == "AccumulateGrad":
                    found.append(node.variable)  # type: ignore[union-attr]
        return found


def watch_backwards(link: Link, graphs: Graphs, on_start: Callable[[Backward], None]) -> None:
    """Call `on_start` before each backward pass, except nested ones and the compiler's own."""

    @uncompiled
    def start(outputs: Any, args: Any) -> Backward | None:
        if link.finished or is_tracing() or torch._C._current_graph_task_id() != -1:
            return None
        _, _, create_graph, inputs, *_ = args
        on_start(backward := Backward(outputs, create_graph, inputs))
        graphs.uses.begin_backward(graphs.current.use if graphs.current else None)
        return backward

    @uncompiled
    def end(backward: Backward, result: Any) -> None:
        graphs.uses.end_backward(lambda: backward.leaves)
        backward.set_result(result)
        # The callback refers to the pass, and that cycle would keep the script's tensors alive.
        when_done, backward.when_done = backward.when_done, lambda: None
        when_done()

    def watching(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def watched(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            backward = start(outputs, args)
            result = run_backward(outputs, *args, **kwargs)
            if backward:
                end(backward, result)
            return result

        return wraps(run_backward)(skipped(watched))

    patch("backward passes", watching)
