"""Sentences for failures. Nothing in the program reads them. Imports no torch."""

import signal
from dataclasses import replace

from ..core.failure import Failure
from ..core.results import AT_END, LOGGED, CaseResult, Status, TensorRow
from ..workloads.megatron import wording as job_wording
from ..workloads.script import wording as script_wording

OVERWRITTEN = "overwritten after it was returned"
_STATUSES: dict[str, Status] = {"wrong numbers": "fail", "unstable": "unstable"}


def failed(result: CaseResult, failure: Failure) -> CaseResult:
    """Return the result with the failure, and the status and reason that follow from it."""
    status = _STATUSES.get(failure.kind, "error")
    reason = _sentence(failure, result)
    if result.is_job:
        tensor = on_rank(failure.tensor, failure.rank, result.ranks)
        reason = job_wording.sentence(failure, tensor) or reason
        if failure.kind in ("raised", "crash", "time-out") and not failure.concerns_graphs:
            reason = f"{reason.rstrip('. ')}. {job_wording.without_graphs(failure)}"
    return replace(result, status=status, failure=failure, reason=reason)


def on_rank(name: str, rank: int, ranks: int) -> str:
    return f"{name} on rank {rank}" if ranks > 1 else name


def tensor_name(row: TensorRow, ranks: int = 1) -> str:
    name = on_rank(row.tensor.removesuffix(AT_END), row.rank, ranks)
    if row.tensor.startswith(LOGGED):
        return f"the value {name}"
    if row.tensor.endswith(AT_END):
        return f"the final {name}"
    if row.kind == "weight":
        return f"the updated {name}"
    return f"the gradient of {name}" if row.kind.endswith("_grad") else name


def _sentence(failure: Failure, result: CaseResult) -> str:
    place = f" at {failure.place}" if failure.place else ""
    match failure.kind:
        case "wrong numbers" if result.is_job and failure.subject == job_wording.TRACKER:
            return _wrong_numbers(failure, result) + job_wording.TRACKER_REDRAWS
        case "wrong numbers":
            return _wrong_numbers(failure, result) + script_wording.cause_sentence(failure)
        case "unstable" if result.command:
            name = on_rank(failure.tensor, failure.rank, result.ranks)
            return script_wording.unstable_sentence(failure, name)
        case "no replay" if result.command:
            return script_wording.no_replay(failure)
        case "no step":
            return script_wording.no_step(failure)
        case "other start":
            name = on_rank(failure.tensor, failure.rank, result.ranks)
            return script_wording.other_start(failure, name)
        case "other steps":
            return script_wording.other_steps(
                failure, on_rank("The script", failure.rank, result.ranks)
            )
        case "other training":
            row = TensorRow(0, failure.tensor, failure.tensor_kind or "state", rank=failure.rank)
            return script_wording.other_training(failure, tensor_name(row, result.ranks))
        case "unstable":
            return _unstable(failure, result)
        case "no reference":
            name = on_rank(failure.tensor, failure.rank, result.ranks)
            why = f"the eager run itself is not finite, from {name}"
            why = why if failure.tensor else "every eager gradient is zero or None"
            why += ", or its step was skipped," * bool(result.is_program and not failure.tensor)
            return f"This case proves nothing: {why} at step {failure.step}."
        case "no replay":
            part = on_rank(failure.tensor, failure.rank, result.ranks)
            what = (
                f"{part} ran without a graph in {failure.amount:.0f} calls"
                if failure.tensor
                else "nothing was replayed"
            )
            return f"This case proves nothing: {what}, so eager was compared with eager."
        case "emulation gap":
            return (
                f"The CPU engine cannot emulate {failure.text}{place}. That is a gap in "
                "gradcheck-harness, and no fault of the code under test: run this case on a GPU."
            )
        case "freed memory":
            if result.is_program:
                return script_wording.freed_memory(failure)
            what = "a tensor from before the capture"
            if failure.amount is not None:
                what = f"a tensor of {failure.amount:.0f} bytes that capture freed{place}"
            return (
                f"A graph writes to freed memory: {what}. The numbers agree here, but replay "
                "damages whatever gets that memory next."
            )
        case "raised":
            who = on_rank(f"The {failure.run} run", failure.rank, result.ranks)
            return f"{who} raised {failure.exception}{place}: {failure.text}"
        case "host read":
            return (
                f"Host read during capture{place} (`{failure.text}`): a graph cannot wait for "
                "the device, as .item(), `if tensor:`, a copy from the host and some operations "
                "do. Keep the value on the device."
            )
        case "usage":
            return failure.text
        case "time-out" if result.is_program:
            who = on_rank(f"The {failure.run} run", failure.rank, result.ranks)
            return (
                f"{who} hangs{place}: it took no optimizer step for {failure.amount:g} s, after "
                f"{script_wording.counted(failure.step, 'step')}. --timeout sets the limit."
            )
        case "time-out":
            return f"Timed out after {failure.amount:g} s{place}; --timeout sets the limit."
        case "crash":
            who = f"The {failure.run} run" if result.is_program else "The worker"
            return _crash(on_rank(who, failure.rank, result.ranks), failure, place)


def _wrong_numbers(failure: Failure, result: CaseResult) -> str:
    wrong, ranks = result.wrong, result.ranks
    first = wrong[0]
    error = f"; relative error {first.rel_error:.2g}" if first.rel_error is not None else ""
    text = (
        f"First wrong at step {first.step}: {tensor_name(first, ranks)} ({first.diagnosis}{error})"
    )
    if (failure.tensor, failure.rank) != (first.tensor, first.rank):
        culprit = on_rank(failure.tensor, failure.rank, ranks)
        text += f", while the gradient of {culprit} was {OVERWRITTEN}"
    if others := len(wrong) - 1:
        text += f"; {others} more differ{' in the steps listed' * bool(result.listed_steps)}"
        text += f", {failure.amount:.0f} as knock-on effects" if failure.amount else ""
    if bad := next((row for row in wrong if row.status == "nan"), None):
        which = "it" if bad is first else f"{tensor_name(bad, ranks)} at step {bad.step}"
        text += f"; {which} is the first to turn non-finite"
    if failure.only_state:
        within = " within the tolerance" if result.settings.get("tolerance") else ""
        text += f". The gradients and the trained weights are equal{within}"
    return text + "."


def _unstable(failure: Failure, result: CaseResult) -> str:
    kinds = {tensor.name: tensor.kind for tensor in result.tensors}
    first = TensorRow(
        failure.step, failure.tensor, kinds.get(failure.tensor, "state"), rank=failure.rank
    )
    drift = failure.amount
    if drift is not None and drift < 0.01:
        advice = f"Make the layer deterministic, or accept that with --tolerance {10 * drift:.0e}."
    else:
        advice = (
            "That is more than rounding, so look for an unseeded generator or for state outside "
            "the module before you try --tolerance."
        )
    size = "beyond measure" if drift is None else f"by up to {drift:.2g}"
    return (
        f"The layer is not repeatable, so the graphs are not to blame: two eager runs differ "
        f"{size}, first in {tensor_name(first, result.ranks)} at step {first.step}. {advice}"
    )


def _crash(who: str, failure: Failure, place: str) -> str:
    if failure.amount is None:
        return f"{who} died without a word{place}, as by a signal."
    code = int(failure.amount)
    if code >= 0:
        return f"{who} exited with status {code}{place}."
    memory = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"{who} crashed with {name} ({signal.strsignal(-code)}){place}{memory}."
