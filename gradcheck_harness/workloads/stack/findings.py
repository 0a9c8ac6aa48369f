"""The defects of docs/findings.md that a case's axes can show."""

from ...core.case import Case
from ...core.failure import Failure
from ...core.known_defect import Finding
from . import schedules

_NO_REUSE = {"reuse_buffers": False}
_NO_CHECKPOINT = {"recompute": False}
_KEEP_GRADIENTS = "give each parameter a .grad of zeros before training, and zero it in place"


def _is_wrong(failure: Failure) -> bool:
    return failure.kind == "wrong numbers"


def _adopts_buffer(case: Case, failure: Failure) -> bool:
    return _is_wrong(failure) and case.grads in ("set_to_none", "zeroed")


def _comes_before_wgrad(case: Case, action: schedules.Action) -> bool:
    """Return whether such a pass lies between a backward and its delayed weight gradient."""
    waiting = 0
    for step in schedules.passes(case.full_order()):
        if waiting and step.action == action:
            return case.delayed and case.reuse_buffers
        waiting += {"forward": 0, "backward": 1, "wgrad": -1}[step.action]
    return False


OF_SCRIPTS = Finding(
    "grad-aliases-buffer",
    f"{_KEEP_GRADIENTS}, as torch's own function needs in any release",
    lambda _, failure: failure.mistake == "aliased gradient",  # seen at the graph's address
    [],
    fixed_in="2.19.0",
)
OF_STACKS = (
    Finding(
        "graphs-swap-parameters",
        "one layer per chunk",
        lambda c, f: _is_wrong(f) and not c.shared and c.microbatches > 1 < max(c.layers),
        [{"layers": (1,)}, {"microbatches": 1}],
        fixed_in="2.1.0",
        seen_in="1.13.0",
    ),
    Finding(
        "grad-aliases-buffer",
        _KEEP_GRADIENTS,
        lambda c, f: _adopts_buffer(c, f) and c.clone_grads and c.graph_source != "torch",
        [{"grads": "preallocated"}],
        fixed_in="2.19.0",
        seen_in="2.18.0",
    ),
    Finding(
        "grad-aliases-buffer",
        _KEEP_GRADIENTS,
        lambda c, f: (
            _adopts_buffer(c, f)
            and (not c.clone_grads or c.graph_source == "torch")
            and f.symptom in ("overwritten", "scaled", "miscounted")
        ),
        [{"grads": "preallocated"}],
    ),
    Finding(
        "reuse-drops-requires-grad",
        "let the first chunk's input require a gradient, or reuse no buffers",
        lambda c, f: c.reuse_buffers and not c.input_grad and f.symptom == "lost",
        [_NO_REUSE, {"input_grad": True}],
    ),
    Finding(
        "reuse-overwrites-keyword",
        "pass copies as the samples, or reuse no buffers",
        lambda c, f: c.reuse_buffers and c.rotary == "per_chunk" and f.tensor_kind == "output",
        [_NO_REUSE, {"rotary": "shared"}],
    ),
    Finding(
        "reuse-overwrites-keyword-gradient",
        "reuse no buffers",
        lambda c, f: (
            c.reuse_buffers
            and max(c.layers) > 2
            and f.tensor_kind == "input_grad"
            and ".layer" in f.tensor  # a keyword's, and not a chunk's input
        ),
        [_NO_REUSE, {"layers": (2,)}],
    ),
    Finding(
        "reuse-overwrites-wgrad-input",
        "run each weight gradient right after its backward, or reuse no buffers",
        lambda c, f: f.tensor_kind == "param_grad" and _comes_before_wgrad(c, "forward"),
        [_NO_REUSE, {"delay_wgrad": "immediate"}],
    ),
    Finding(
        "reuse-overwrites-wgrad-gradient",
        "run each weight gradient right after its backward, or reuse no buffers",
        lambda c, f: f.tensor_kind == "param_grad" and _comes_before_wgrad(c, "backward"),
        [_NO_REUSE, {"delay_wgrad": "immediate"}],
    ),
    Finding(
        "delayed-gradient-lost",
        "accumulate into main_grad with fusion, and use no bias",
        lambda c, f: _is_wrong(f) and c.delayed and f.tensor_kind != "output",
        [{"bias": False, "grads": "main_grad", "fuse_wgrad": True}, {"delay_wgrad": "none"}],
    ),
    Finding(
        "weight-cache-flag-leaks",
        "give all captures of a process the same weight cache setting",
        lambda c, f: _is_wrong(f) and c.earlier_capture == "weight_cache" and not c.weight_cache,
        [{"earlier_capture": "same"}],
    ),
    Finding(
        "checkpoint-redraws-dropout",
        "keep dropout out of the checkpoint",
        lambda c, f: _is_wrong(f) and c.recompute and c.dropout and f.tensor_kind != "output",
        [_NO_CHECKPOINT, {"dropout": 0.0}],
    ),
    Finding(
        "checkpoint-requantizes-weight",
        "no weight cache, or a graph for each microbatch",
        lambda c, f: _is_wrong(f) and c.recompute and c.weight_cache and c.shared,
        [_NO_CHECKPOINT, {"weight_cache": False}],
    ),
    Finding(
        "checkpoint-frees-cached-weight",
        "no weight cache, or block scaling",
        lambda c, f: f.kind == "freed memory" and c.recompute and c.weight_cache,
        [_NO_CHECKPOINT, {"weight_cache": False}],
    ),
    Finding(
        "backward-under-autocast",
        "open torch.autocast inside the layer's forward, and capture outside it",
        lambda c, f: _is_wrong(f) and c.torch_autocast and f.tensor_kind != "output",
        [{"torch_autocast": False}],
    ),
    Finding(
        "no-warmup-raises",
        "one warm-up iteration",
        lambda c, f: f.exception == "KeyError" and not c.warmups,
        [{"warmups": 1}],
    ),
    Finding(
        "evaluation-order-raises",
        "capture in evaluation mode without an _order",
        lambda c, f: f.exception == "KeyError" and c.evaluation == "graphed",
        [{"evaluation": "eager"}, {"schedule": "shared"}],
    ),
    Finding(
        "functions-refused",
        "wrap the function in a module",
        lambda c, f: f.exception in ("TypeError", "AssertionError") and c.call_form == "functions",
        [{"call_form": "lists"}],
    ),
    Finding(
        "checkpoint-drops-ops-fp8",
        "no te.checkpoint around te.ops",
        lambda c, f: f.kind == "raised" and c.model == "ops" and c.recompute and c.quantized,
        [_NO_CHECKPOINT, {"recipe": "none", "weight_cache": False}],
    ),
    Finding(
        "delayed-mlp-bias-raises",
        "no bias",
        lambda c, f: f.exception == "AttributeError" and c.model == "mlp" and c.delayed,
        [{"bias": False, "grads": "main_grad"}, {"delay_wgrad": "none"}],
    ),
)
