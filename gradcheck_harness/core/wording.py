"""The sentences for failures. A workload overrides those that would mislead its users."""

import signal
import zlib
from collections.abc import Sequence

from . import failure as kinds
from .failure import Failure, TensorKind
from .results import AT_END, LOGGED, CaseResult, RunInfo

OVERWRITTEN = "overwritten after it was returned"
ROUNDING_DRIFT = 0.01
"""Two runs that differ by less may only round differently."""


class Wording:
    """Turns failures into sentences. Each kind of failure has a method named after the kind."""

    def sentence(self, failure: Failure, result: CaseResult) -> str:
        """Return the reason of a result with this failure."""
        describe = getattr(self, failure.kind.replace(" ", "_").replace("-", "_"), None)
        return describe(failure, result) if describe else f"No verdict: {failure.cause}."

    def wrong_numbers(self, failure: kinds.WrongNumbers, result: CaseResult) -> str:
        """Name the first wrong tensor, and say how far the damage goes."""
        wrong, ranks = result.wrong, result.ranks
        first = wrong[0]
        name = tensor_name(first.tensor, first.kind, first.rank, ranks)
        error = "" if first.rel_error is None else f"; relative error {first.rel_error:.2g}"
        text = f"First wrong at step {first.step}: {name} ({first.diagnosis}{error})"
        if (failure.tensor, failure.rank) != (first.tensor, first.rank):
            culprit = on_rank(failure.tensor, failure.rank, ranks)
            text += f", while the gradient of {culprit} was {OVERWRITTEN}"
        if others := len(wrong) - 1:
            scope = " in the steps listed" if result.listed_steps else ""
            effects = failure.knock_on_effects
            text += f"; {others} more differ{scope}"
            text += f", {effects:.0f} as knock-on effects" if effects else ""
        if bad := next((row for row in wrong if row.status == "nan"), None):
            later = f"{tensor_name(bad.tensor, bad.kind, bad.rank, ranks)} at step {bad.step}"
            text += f"; {'it' if bad is first else later} is the first to turn non-finite"
        if failure.only_state:
            within = " within the tolerance" if result.settings.get("tolerance") else ""
            text += f". The gradients and the trained weights are equal{within}"
        return text + "."

    def unstable(self, failure: kinds.Unstable, result: CaseResult) -> str:
        """Say how far two eager runs differ, and whether a tolerance could be the answer."""
        drift = failure.largest_drift
        advice = (
            f"Make the layer deterministic, or accept that with --tolerance {10 * drift:.0e}."
            if drift is not None and drift < ROUNDING_DRIFT
            else "That is more than rounding, so look for an unseeded generator or for state "
            "outside the module before you try --tolerance."
        )
        size = (
            "by an amount that could not be measured" if drift is None else f"by up to {drift:.2g}"
        )
        name = tensor_name(failure.tensor, failure.tensor_kind, failure.rank, result.ranks)
        return (
            "The layer is not repeatable, so the graphs are not to blame: two eager runs differ "
            f"{size}, first in {name} at step {failure.step}. {advice}"
        )

    def no_reference(self, failure: kinds.NoReference, result: CaseResult) -> str:
        """Say what is wrong with the eager run."""
        name = on_rank(failure.not_finite, failure.rank, result.ranks)
        why = (
            f"the eager run itself is not finite, starting with {name}"
            if failure.not_finite
            else "every eager gradient is zero or None, or the update was skipped,"
        )
        return f"This case proves nothing: {why} at step {failure.step}."

    def no_replay(self, failure: kinds.NoReplay, result: CaseResult) -> str:
        """Name the part that ran without a graph."""
        part = on_rank(failure.part, failure.rank, result.ranks)
        calls = f"{part} ran without a graph in {failure.eager_calls:.0f} calls"
        what = calls if failure.part else "nothing was replayed"
        return f"This case proves nothing: {what}, so eager was compared with eager."

    def other_steps(self, failure: kinds.OtherSteps, result: CaseResult) -> str:
        """Say how many steps each run took."""
        return (
            f"{on_rank('The training', failure.rank, result.ranks)} took "
            f"{counted(failure.reference_steps, 'optimizer step')} eagerly and "
            f"{failure.graphed_steps} with graphs, and the steps that both runs took are equal. "
            "Give both runs the same length, as with --steps. A capture does not execute its "
            "step, so the batch that was captured must also be replayed."
        )

    def freed_memory(self, failure: kinds.UseAfterFree, result: CaseResult) -> str:
        """Describe the freed tensor that a graph writes to."""
        known = f"a tensor of {failure.size} bytes that capture freed{at(failure.place)}"
        what = "a tensor from before the capture" if failure.size is None else known
        return (
            f"A graph writes to freed memory: {what}. The numbers agree here, but replay "
            "damages whatever gets that memory next."
        )

    def raised(self, failure: kinds.Exceptional, result: CaseResult) -> str:
        """Quote the exception."""
        run = the_run(failure, result)
        return f"{run} raised {failure.exception}{at(failure.place)}: {failure.message}"

    def host_read(self, failure: kinds.HostRead, result: CaseResult) -> str:
        """Quote the captured line that waits for the device."""
        return (
            f"Host read during capture{at(failure.place)} (`{failure.source_line}`): a graph "
            "cannot wait for the device, as .item(), `if tensor:`, a copy from the host and some "
            "operations do. Keep the value on the device."
        )

    def emulation_gap(self, failure: kinds.NotEmulated, result: CaseResult) -> str:
        """Name what the CPU engine lacks."""
        return (
            f"The CPU engine cannot emulate {failure.feature}{at(failure.place)}. That is a gap in "
            "gradcheck-harness, not a fault in the code under test: run this case on a GPU."
        )

    def usage(self, failure: kinds.Unusable, result: CaseResult) -> str:
        """Return the failure's own message, which is already complete."""
        return failure.message

    def time_out(self, failure: kinds.TimeOut, result: CaseResult) -> str:
        """Say where the case stood when its time was up."""
        return (
            f"Timed out after {failure.seconds:g} s{at(failure.place)}; --timeout sets the limit."
        )

    def crash(self, failure: kinds.Crash, result: CaseResult, who: str = "The worker") -> str:
        """Say how the process ended."""
        code, place = failure.exit_code, at(failure.place)
        if code is None:
            return f"{who} died{place} with no error message, perhaps from a signal."
        if code >= 0:
            return f"{who} exited with status {code}{place}."
        memory = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        return f"{who} crashed with {name} ({signal.strsignal(-code)}){place}{memory}."


def at(place: str) -> str:
    """Return " at FILE:LINE", or nothing if the place is not known."""
    return f" at {place}" if place else ""


def on_rank(name: str, rank: int, ranks: int) -> str:
    """Return the name, followed by its rank if the case has several."""
    return f"{name} on rank {rank}" if ranks > 1 else name


def the_run(failure: Failure, result: CaseResult) -> str:
    """Return the subject of a sentence about one run, such as "The graphed run on rank 1"."""
    return on_rank(f"The {failure.run} run", failure.rank, result.ranks)


def tensor_name(tensor: str, kind: TensorKind | None, rank: int = 0, ranks: int = 1) -> str:
    """Return a tensor as a sentence names it, such as "the gradient of 0.weight"."""
    name = on_rank(tensor.removesuffix(AT_END), rank, ranks)
    if tensor.startswith(LOGGED):
        return f"the value {name}"
    if tensor.endswith(AT_END) or kind == "weight":
        return f"the {'final' if tensor.endswith(AT_END) else 'updated'} {name}"
    return f"the gradient of {name}" if kind in ("param_grad", "input_grad") else name


def counted(count: float, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "2,000 steps"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def rerun_flags(info: RunInfo) -> str:
    """Return the flags for rerunning a case without overwriting the current reports."""
    run = zlib.crc32(info.provenance.encode(errors="replace"))
    return f"--out reports/rerun-{run:08x} --device {info.engine}"


def verify_command(info: RunInfo) -> str:
    """Return a `gradcheck verify` command that lacks only a case's id at its end."""
    return f"gradcheck verify {rerun_flags(info)} --case "
