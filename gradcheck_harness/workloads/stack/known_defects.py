"""How to recognise each defect of docs/findings.md that a stack's axes can trigger."""

from ...core.failure import Exceptional, UseAfterFree, WrongNumbers
from ...core.workload import KnownDefect
from . import schedules
from .case import StackCase

_MAY_BE_NONE = ("set_to_none", "zeroed")
_NO_REUSE = {"reuse_buffers": False}
_NO_CHECKPOINT = {"recompute": False}
_NO_DELAY = "run each weight gradient right after its backward, or reuse no buffers"
_ALIASED = "a .grad that was None becomes the graph's own buffer, which the next replay overwrites"
_KEEP_GRADIENTS = "give each parameter a .grad of zeros before training, and zero it in place"


def _comes_before_wgrad(case: StackCase, action: schedules.Action) -> bool:
    """Return whether such a pass lies between a backward and its delayed weight gradient."""
    waiting = 0
    for step in schedules.passes(case.pass_order()):
        if waiting and step.action == action:
            return case.delayed and case.reuse_buffers
        waiting += {"forward": 0, "backward": 1, "wgrad": -1}[step.action]
    return False


KNOWN_DEFECTS = (
    KnownDefect(
        "graphs-swap-parameters",
        "a graph is given another layer's parameters, so their gradients are lost",
        "one layer per chunk",
        WrongNumbers,
        lambda c, f: not c.shared and c.microbatches > 1 < max(c.layers),
        [{"layers": (1,)}, {"microbatches": 1}],
        fixed_in="2.1.0",
        seen_in="1.13.0",
    ),
    KnownDefect(
        "grad-aliases-buffer",
        _ALIASED,
        _KEEP_GRADIENTS,
        WrongNumbers,
        lambda c, f: c.grads in _MAY_BE_NONE and c.clone_grads and c.graph_source != "torch",
        [{"grads": "preallocated"}],
        fixed_in="2.19.0",
        seen_in="2.18.0",
    ),
    KnownDefect(
        "grad-aliases-buffer",
        _ALIASED,
        _KEEP_GRADIENTS,
        WrongNumbers,
        lambda c, f: (
            c.grads in _MAY_BE_NONE
            and (not c.clone_grads or c.graph_source == "torch")
            and f.symptom in ("overwritten", "scaled", "miscounted")
        ),
        [{"grads": "preallocated"}],
    ),
    KnownDefect(
        "reuse-drops-requires-grad",
        "a reused input buffer that needs no gradient keeps a later chunk from passing one back",
        "let the first chunk's input require a gradient, or reuse no buffers",
        WrongNumbers,
        lambda c, f: c.reuse_buffers and not c.input_grad and f.symptom == "lost",
        [_NO_REUSE, {"input_grad": True}],
    ),
    KnownDefect(
        "reuse-overwrites-keyword",
        "chunks share one buffer for a keyword tensor, and overwrite each other's",
        "pass copies as the samples, or reuse no buffers",
        WrongNumbers,
        lambda c, f: c.reuse_buffers and c.rotary == "per_chunk" and f.tensor_kind == "output",
        [_NO_REUSE, {"rotary": "shared"}],
    ),
    KnownDefect(
        "reuse-overwrites-keyword-gradient",
        "a reused buffer overwrites the gradient of a keyword tensor",
        "reuse no buffers",
        WrongNumbers,
        lambda c, f: (
            c.reuse_buffers
            and max(c.layers) > 2
            and f.tensor_kind == "input_grad"
            and ".layer" in f.tensor  # The gradient of a keyword argument, not a chunk's input.
        ),
        [_NO_REUSE, {"layers": (2,)}],
    ),
    KnownDefect(
        "reuse-overwrites-wgrad-input",
        "a forward overwrites the input that a delayed weight gradient still needs",
        _NO_DELAY,
        WrongNumbers,
        lambda c, f: f.tensor_kind == "param_grad" and _comes_before_wgrad(c, "forward"),
        [_NO_REUSE, {"delay_wgrad": "immediate"}],
    ),
    KnownDefect(
        "reuse-overwrites-wgrad-gradient",
        "a backward overwrites the gradient that a delayed weight gradient still needs",
        _NO_DELAY,
        WrongNumbers,
        lambda c, f: f.tensor_kind == "param_grad" and _comes_before_wgrad(c, "backward"),
        [_NO_REUSE, {"delay_wgrad": "immediate"}],
    ),
    KnownDefect(
        "delayed-gradient-lost",
        "a gradient that is computed in a delayed pass never reaches its parameter",
        "accumulate into main_grad with fusion, and use no bias",
        WrongNumbers,
        lambda c, f: c.delayed and f.tensor_kind != "output",
        [{"bias": False, "grads": "main_grad", "fuse_wgrad": True}, {"delay_wgrad": "none"}],
    ),
    KnownDefect(
        "weight-cache-flag-leaks",
        "an earlier capture's flag keeps the graph from quantizing its weights again",
        "give all captures of a process the same weight cache setting",
        WrongNumbers,
        lambda c, f: c.earlier_capture == "weight_cache" and not c.weight_cache,
        [{"earlier_capture": "same"}],
    ),
    KnownDefect(
        "checkpoint-redraws-dropout",
        "recomputation inside the graph draws other dropout masks than the forward",
        "keep dropout out of the checkpoint",
        WrongNumbers,
        lambda c, f: c.recompute and c.dropout and f.tensor_kind != "output",
        [_NO_CHECKPOINT, {"dropout": 0.0}],
    ),
    KnownDefect(
        "checkpoint-requantizes-weight",
        "recomputation inside the graph quantizes the cached weight again",
        "no weight cache, or a graph for each microbatch",
        WrongNumbers,
        lambda c, f: c.recompute and c.weight_cache and c.shared,
        [_NO_CHECKPOINT, {"weight_cache": False}],
    ),
    KnownDefect(
        "checkpoint-frees-cached-weight",
        "the capture frees a cached FP8 weight that the graph still writes to",
        "no weight cache, or block scaling",
        UseAfterFree,
        lambda c, f: c.recompute and c.weight_cache,
        [_NO_CHECKPOINT, {"weight_cache": False}],
    ),
    KnownDefect(
        "backward-under-autocast",
        "the backward pass is captured under autocast, so it uses other types",
        "open torch.autocast inside the layer's forward, and capture outside it",
        WrongNumbers,
        lambda c, f: c.torch_autocast and f.tensor_kind != "output",
        [{"torch_autocast": False}],
    ),
    KnownDefect(
        "no-warmup-raises",
        "a capture without warm-up iterations raises",
        "one warm-up iteration",
        Exceptional,
        lambda c, f: f.exception == "KeyError" and not c.warmups,
        [{"warmups": 1}],
    ),
    KnownDefect(
        "evaluation-order-raises",
        "a capture in evaluation mode raises if it is given an order",
        "capture in evaluation mode without an _order",
        Exceptional,
        lambda c, f: f.exception == "KeyError" and c.evaluation == "graphed",
        [{"evaluation": "eager"}, {"schedule": "shared"}],
    ),
    KnownDefect(
        "functions-refused",
        "a plain function is refused as the callable",
        "wrap the function in a module",
        Exceptional,
        lambda c, f: f.exception in ("TypeError", "AssertionError") and c.call_form == "functions",
        [{"call_form": "lists"}],
    ),
    KnownDefect(
        "checkpoint-drops-ops-fp8",
        "te.ops in FP8 raises under a checkpoint inside the graph",
        "no te.checkpoint around te.ops",
        Exceptional,
        lambda c, f: c.model == "ops" and c.recompute and c.quantized,
        [_NO_CHECKPOINT, {"recipe": "none", "weight_cache": False}],
    ),
    KnownDefect(
        "delayed-mlp-bias-raises",
        "a LayerNormMLP with a bias and delayed weight gradients raises",
        "no bias",
        Exceptional,
        lambda c, f: f.exception == "AttributeError" and c.model == "mlp" and c.delayed,
        [{"bias": False, "grads": "main_grad"}, {"delay_wgrad": "none"}],
    ),
)
