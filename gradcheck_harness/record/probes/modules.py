"""The probes of modules: their calls, their backward passes, and their parameters' gradients.

TE's kernels do not pass through torch's dispatcher, so only these probes see what they compute.
"""

import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial, wraps
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ...core.patches import patch
from ..exceptions import is_framework
from ..live.compiler import is_tracing, skipped, uncompiled
from ..live.tensors import autocast_types
from .context import Context, next_node_number
from .events import AUTOCAST, FP8, MODE, Operand, ProbeEvent, Setting
from .log import ProbeLog
from .sites import caller

_ONLY_RESHAPES = re.compile(r"(Unsafe)?(View|T|Transpose|Permute|Unsqueeze|Squeeze|Clone)Backward")
_MOST_LEAVES = 32
_PLAIN = (bool, int, float, str, type(None))


class ModuleProbes:
    """Logs each call of a module, and the autograd nodes that the call makes."""

    def __init__(self, log: ProbeLog, context: Context, all_nodes: bool) -> None:
        """Without `all_nodes`, the nodes of torch's own operations are left to their probes."""
        self._log, self._context, self._all_nodes = log, context, all_nodes
        self._keys = WeakIdKeyDictionary()
        self.modules: dict[str, weakref.ref[Module]] = {}
        """Each module that was seen, by the key under which its events are logged."""
        self._hooked_nodes: set[int] = set()
        self._undo = ExitStack()
        self.logs_captured_gradients = True
        """False if a capture's gradients reach the parameters only after each replay."""

    def installed(self) -> ExitStack:
        """Start probing. Closing the result stops it."""
        self._undo.enter_context(patch("module probes", self._probing))
        return self._undo

    def _probing(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def probed(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (leave := self._enter(module, args, kwargs)):
                return call(module, *args, **kwargs)
            result = None
            try:
                return (result := call(module, *args, **kwargs))
            finally:
                leave(result)

        return wraps(call)(skipped(probed))

    @uncompiled
    def _enter(self, module: Module, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Log the call's arguments, and return the function that logs its result."""
        log = self._log
        if not log.is_on or is_tracing():
            return None
        site, scope = caller().site, ExitStack()
        with log.own_work():
            scope.enter_context(self._context.calling(self._key_of(module), site))
            given = (
                dict(zip(_argument_names(type(module).forward, len(args)), args, strict=True))
                | kwargs
            )
            leaves = [leaf for name, value in given.items() for leaf in _leaves(name, value)]
            plain = [(label, value) for label, value in leaves if type(value) in _PLAIN]
            entered = self._context.event("enter", "call", site)._replace(
                inputs=self._operands(leaves),
                settings=(*_modes(module), *plain),
                variables=_numbers_of(module),
            )
            log.add(entered)
        state = next_node_number(), random_position(log)
        return partial(self._leave, module, entered, scope, *state)

    @uncompiled
    def _leave(
        self,
        module: Module,
        entered: ProbeEvent,
        scope: ExitStack,
        first_node: int,
        random_before: int | None,
        result: Any,
    ) -> None:
        leaves = list(_leaves("the output", result))
        with scope, self._log.own_work():
            # The weights are read only now, because a hook may have gathered them from other ranks.
            weights = self._operands(list(module._parameters.items()))
            event = entered._replace(
                kind="exit",
                inputs=(*entered.inputs, *weights),
                outputs=self._operands(leaves),
                is_random=random_position(self._log) != random_before,
            )
            self._context.claim_nodes(event)
            self._log.add(event)
            self._hook_nodes([t.grad_fn for _, t in leaves if isinstance(t, Tensor)], first_node)

    def _operands(self, leaves: Sequence[tuple[str, Any]]) -> tuple[Operand, ...]:
        return tuple(self._log.operand(label, t) for label, t in leaves if isinstance(t, Tensor))

    def _key_of(self, module: Module) -> str:
        """Return a module's key. At its first call, note its parts and hook their parameters."""
        if module not in self._keys:
            for part in (part for part in Module.modules(module) if part not in self._keys):
                key = self._keys[part] = str(len(self.modules))
                self.modules[key] = weakref.ref(part)
                for name, parameter in part._parameters.items():
                    self._hook_parameter(key, name, parameter)
        return cast(str, self._keys[module])

    def _hook_parameter(self, module: str, name: str, parameter: Tensor | None) -> None:
        owners = self._context.parameter_owners
        if parameter is None or id(parameter) in owners or is_lazy(parameter):
            return
        if parameter.requires_grad and parameter.is_leaf:
            owners[id(parameter)] = module
            hook = partial(self._after_accumulation, module, name)
            self._undo.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def _hook_nodes(self, waiting: list[Any], first: int) -> None:
        """Hook the nodes that a call has made, and that lead to its outputs."""
        seen = set()
        while waiting:
            node = waiting.pop()
            if (
                node is None
                or node in seen
                or not first <= node._sequence_nr() < next_node_number()
            ):
                continue
            seen.add(node)
            parents = [parent for parent, _ in node.next_functions]
            waiting += parents
            is_custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
            is_wanted = is_custom or (self._all_nodes and not _ONLY_RESHAPES.match(node.name()))
            if is_wanted and node._sequence_nr() not in self._hooked_nodes:
                self._hooked_nodes.add(node._sequence_nr())
                # With fused accumulation, TE returns uninitialized memory as a weight's gradient.
                unused = [hasattr(getattr(p, "variable", None), "main_grad") for p in parents]
                node.register_hook(partial(self._after_node, node.name(), unused))

    @uncompiled
    def _after_node(self, name: str, unused: list[bool], returned: Any, given: Any) -> None:
        if not self._log.is_on:
            return
        results = zip(_numbered("the result", returned), unused, strict=False)
        with self._log.own_work():
            event = self._context.event("node", name, ())._replace(
                inputs=self._operands(_numbered("the incoming gradient", given)),
                outputs=self._operands([result for result, is_unused in results if not is_unused]),
            )
            self._log.add(event)

    @uncompiled
    def _after_accumulation(self, module: str, name: str, parameter: Tensor) -> None:
        log = self._log
        if not log.is_on or (log.capture and not self.logs_captured_gradients):
            return
        with log.own_work():
            gradient = vars(torch._C.TensorBase)["grad"].__get__(parameter)  # Reads are watched.
            is_real = not hasattr(parameter, "main_grad")
            outputs = self._operands([("the gradient", gradient if is_real else None)])
            log.add(ProbeEvent("gradient", name, "backward", module, outputs=outputs))


def random_position(log: ProbeLog) -> int | None:
    """Return how far the GPU's generator has advanced. A capture cannot tell."""
    if log.capture or log.emulated or not torch.cuda.is_initialized():
        return None
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset()


def _modes(module: Module) -> Iterator[tuple[str, Setting]]:
    yield MODE, "training" if module.training else "evaluation"
    types = (str(dtype).removeprefix("torch.") for dtype in autocast_types().values())
    yield AUTOCAST, next(types, "off")
    graph = sys.modules.get("transformer_engine.pytorch.graph")
    if manager := getattr(graph, "FP8GlobalStateManager", None):
        yield FP8, "on" if manager.is_fp8_enabled() else "off"


def _numbers_of(module: Module) -> tuple[tuple[str, Setting], ...]:
    """Return the numbers among the attributes of a module that the program itself defines."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or is_framework(code.co_filename):
        return ()
    own = ((name, value) for name, value in vars(module).items() if name != "training")
    return tuple((f"self.{name}", value) for name, value in own if isinstance(value, int | float))


@cache
def _argument_names(forward: Callable[..., Any], count: int) -> list[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount][:count] if code else ()
    return [*names, *(f"argument {number + 1}" for number in range(len(names), count))]


def _numbered(label: str, values: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(label if not index else f"{label} {index + 1}", v) for index, v in enumerate(values)]


def _leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds in lists, tuples and dictionaries, each with its label."""
    if isinstance(value, list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in islice(items, _MOST_LEAVES):
            yield from _leaves(f"{label}[{key!r}]", item)
    else:
        yield label, value
