"""All the probes of one process, as a workload installs them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from ...core.patches import patch, require
from ..live.compiler import watch_for_compiler
from ..live.tensors import address
from .context import Context
from .events import Probing, Site, Trace
from .log import Defer, ProbedGraph, ProbeLog
from .modules import ModuleProbes
from .operations import OperationProbes, probing_compiled_code
from .optimizers import probing_optimizers
from .sites import caller

COMPILED_CODE = "torch._inductor.output_code"
"""The module that must have been imported before `Probes.cover_compiled_code` is called."""


class Probes:
    """Installs the probes. The workload tells them of its graphs, and names its modules."""

    def __init__(
        self,
        probing: Probing,
        emulated: bool,
        current_step: Callable[[], int],
        unseen: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        require("probes")
        self.log = ProbeLog(probing, emulated, current_step, unseen)
        self._context = Context(self.log)
        self._has_operations = probing.depth == "operations"
        self._modules = ModuleProbes(self.log, self._context, not self._has_operations)
        self._undo, self._undo_after_capture = ExitStack(), ExitStack()
        self._names: dict[str, str] = {}
        self._classes: dict[str, str] = {}
        self._tensor_names: dict[int, str] = {}
        self._captures: dict[int, Site] = {}
        watch_for_compiler()
        self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        self._undo.enter_context(self._modules.installed())

    def close(self) -> None:
        """Remove the probes."""
        self._undo.close()

    def cover_operations(self) -> None:
        """Start probing the operations outside captures, if the depth includes them."""
        if self._has_operations:
            self._undo.enter_context(OperationProbes(self.log, self._context, in_captures=False))

    def cover_compiled_code(self) -> None:
        """Start probing the regions that Inductor has compiled."""
        probing = partial(probing_compiled_code, self.log, self._context)
        self._undo.enter_context(patch("compiled regions", probing))

    def cover_optimizers(self) -> None:
        """Start probing the steps of optimizers as a whole, since fused kernels go unseen."""
        self._undo.enter_context(probing_optimizers(self.log, self._context))

    def begin_capture(self, defer: Defer, is_of_a_callable: bool) -> None:
        """Make probes part of the capture that has just begun."""
        site = caller().site
        self._captures[self.log.begin_capture(defer, site if is_of_a_callable else ()).number] = (
            site
        )
        self._modules.logs_captured_gradients = not is_of_a_callable
        if self._has_operations:
            probes = OperationProbes(self.log, self._context, in_captures=True)
            self._undo_after_capture.enter_context(probes)

    def end_capture(self) -> ProbedGraph:
        """Finish the probes of a capture that is about to end."""
        self._undo_after_capture.close()
        return self.log.end_capture()

    def replayed(self, graph: ProbedGraph) -> None:
        """Note a replay. Call this before the actions that its capture has deferred."""
        self.log.replayed(graph, lambda: self._context.event("replay", "replay", caller().site))

    def name(self, modules: Iterable[tuple[str, Module]], parameters: Mapping[str, Tensor]) -> None:
        """Note the names of modules, which may be gone by the end of the run, and of parameters."""
        names = {id(module): name for name, module in reversed(list(modules))}
        for key, reference in self._modules.modules.items():
            if (module := reference()) is not None:
                # A module without a name, such as a loss or a whole model, is named by its class.
                name = self._names[key] = names.get(id(module)) or type(module).__name__
                self._classes[name] = type(module).__name__
        with self.log.own_work():
            self._tensor_names |= {address(tensor): name for name, tensor in parameters.items()}

    def trace(self, has_own_warm_up: bool = False) -> Trace:
        """Wait for the device, and return all that was logged."""
        self._tensor_names.pop(0, None)
        events = self.log.events(self._names, self._tensor_names)
        return Trace(events, self._classes, self._captures, has_own_warm_up, self.log.is_complete)
