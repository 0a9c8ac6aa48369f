"""The sentences for failures. A workload overrides those that would mislead its users."""

import signal
import zlib
from collections.abc import Sequence

from . import failure as kinds
from .explanation import Explanation
from .failure import Failure, TensorKind
from .origin import COMPILED, Origin, Phase, SourceLine
from .results import AT_END, LOGGED, OVERWRITTEN, CaseResult, RunInfo

ROUNDING_DRIFT = 0.01
"""Two runs that differ by less may only round differently."""
UNEXPLAINED = "unexplained"
"""The diagnosis of a tensor whose values alone do not show how it is wrong."""
_PHASES: dict[Phase, str] = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "recomputation": "the recomputed forward pass",
    "update": "the update",
    "": "",
}
_LIFETIME_OR_RACE = "That points to a race, or to the use of freed or uninitialized memory."
_NO_ORIGIN: dict[kinds.NoOrigin, str] = {
    "changed": (
        "No origin is claimed, because the wrong values are different when the run is repeated "
        f"with probes, which log each operation. {_LIFETIME_OR_RACE}"
    ),
    "vanished": (
        f"No origin is claimed, because the probes make the failure vanish. {_LIFETIME_OR_RACE}"
    ),
    "unprobed": (
        "No origin was found, because the probes cannot follow this training without disturbing it."
    ),
    "no difference": (
        "No origin was found: every module and operation that was probed gave equal results."
    ),
}
_TOLERATED = "That is the first difference of any size, and it is still within the tolerance."


class Wording:
    """Explains failures. Each kind of failure has a method named after the kind.

    A method returns an `Explanation`, or a string if it has only one part.
    """

    call_noun = "microbatch"
    """What one of a step's several calls of a module is called."""

    def explanation(self, failure: Failure, result: CaseResult) -> Explanation:
        """Return the explanation of a result with this failure."""
        describe = getattr(self, failure.kind.replace(" ", "_").replace("-", "_"), None)
        found = describe(failure, result) if describe else f"No verdict: {failure.cause}."
        return found if isinstance(found, Explanation) else Explanation(found)

    def wrong_numbers(self, failure: kinds.WrongNumbers, result: CaseResult) -> Explanation:
        """Name the first wrong tensor, and say where the difference begins."""
        what = _first_wrong(failure, result)
        if not (origin := failure.origin):
            return Explanation(what, _NO_ORIGIN[failure.no_origin] if failure.no_origin else "")
        where = self._where(origin, result.ranks)
        where += f" {_TOLERATED}" if failure.is_origin_tolerated else ""
        return Explanation(what, where, origin.lines, origin.evidence)

    def _where(self, origin: Origin, ranks: int) -> str:
        module = f"the module {origin.module}" if origin.module[:1].isdigit() else origin.module
        if origin.module_class not in ("", module):
            module += f" ({origin.module_class})"
        part = " of ".join(filter(None, (_PHASES[origin.phase], module)))
        parts = [f"in {part}"] if part else []
        if origin.operation == COMPILED:
            parts.append(f"in {COMPILED}")
        elif origin.operation:
            parts.append(f"at `{origin.operation}`")
        if origin.call and origin.calls > 1:
            parts.append(f"in {self.call_noun} {origin.call} of {origin.calls}")
        text = f"The runs first differ {', '.join(parts)}"
        text += f", on rank {origin.rank}." if ranks > 1 else "."
        if origin.is_forward_right:
            text += " That module's forward pass is right, and its backward pass is not."
        if origin.also_on:
            text += f" They also differ by themselves on {_ranks(origin.also_on)}."
        if origin.receivers:
            text += f" The wrong values then reach {_ranks(origin.receivers)}."
        return text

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
        took = (
            f"{on_rank('The training', failure.rank, result.ranks)} took "
            f"{counted(failure.reference_steps, 'optimizer step')}"
        )
        if failure.setting:
            return f"{took} in the plain job, and {failure.graphed_steps} in this job."
        return (
            f"{took} eagerly and "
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

    def host_read(self, failure: kinds.HostRead, result: CaseResult) -> Explanation:
        """Quote the captured line that waits for the device."""
        why = (
            "A graph cannot wait for the device, as .item(), `if tensor:`, a copy from the host "
            "and some operations do."
        )
        what = f"Host read during capture{at(failure.place)}."
        return Explanation(what, "", line_of(failure), (why,), "Keep the value on the device.")

    def emulation_gap(self, failure: kinds.NotEmulated, result: CaseResult) -> str:
        """Name what the CPU engine lacks."""
        return (
            f"The CPU engine cannot emulate {failure.feature}{at(failure.place)}, so it cannot "
            "tell whether that code is right. Run this case on a GPU."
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


def _first_wrong(failure: kinds.WrongNumbers, result: CaseResult) -> str:
    """Name the first wrong tensor, and say how far the damage goes."""
    wrong, ranks = result.wrong, result.ranks
    first = wrong[0]
    details = [first.diagnosis] if first.diagnosis not in ("", UNEXPLAINED) else []
    details += ["not finite"] if first.status == "nan" else []
    details += [] if first.rel_error is None else [f"relative error {first.rel_error:.2g}"]
    name = tensor_name(first.tensor, first.kind, first.rank, ranks)
    text = f"First wrong at step {first.step}: {name}"
    text += f" ({'; '.join(details)})" if details else ""
    if (failure.tensor, failure.rank) != (first.tensor, first.rank):
        culprit = on_rank(failure.tensor, failure.rank, ranks)
        text += f", while the gradient of {culprit} was {OVERWRITTEN}"
    if others := len({(row.tensor.removesuffix(AT_END), row.kind, row.rank) for row in wrong}) - 1:
        text += f". {counted(others, 'more tensor')} {'goes' if others == 1 else 'go'} wrong"
    if (bad := next((row for row in wrong if row.status == "nan"), first)) is not first:
        later = f"{tensor_name(bad.tensor, bad.kind, bad.rank, ranks)} at step {bad.step}"
        text += f"; {later} is the first to turn non-finite"
    if failure.only_state:
        within = " within the tolerance" if result.settings.get("tolerance") else ""
        text += f". The gradients and the trained weights are equal{within}"
    return text + "."


def _ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if numbers[1:] else ''} {some_of(list(map(str, numbers)), 8)}"


def line_of(failure: Failure) -> tuple[SourceLine, ...]:
    """Return the failure's own source line, or nothing if its place is not known."""
    text = getattr(failure, "source_line", "")
    return (SourceLine(failure.place, text),) if failure.place else ()


def told_apart(left: float, right: float) -> tuple[str, str]:
    """Return two numbers with as few digits as show that they differ, and at least three."""
    for digits in range(3, 18):
        texts = f"{left:.{digits}g}", f"{right:.{digits}g}"
        # "1" for 0.99999998 would be taken for the exact value.
        looks_exact = (
            t.isdigit() and float(t) != x for t, x in zip(texts, (left, right), strict=True)
        )
        if texts[0] != texts[1] and not any(looks_exact):
            break
    return texts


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


def some_files(paths: Sequence[str]) -> str:
    """Return the first dozen paths of a tree, without the folder that all of TE's begin with."""
    return some_of([path.removeprefix("transformer_engine/") for path in paths], 12)


def tree_name(name: str) -> str:
    """Return the name of a folder or a commit as a sentence shows it."""
    return "the working directory" if name == "." else name


def rerun_flags(info: RunInfo) -> str:
    """Return the flags for rerunning a case without overwriting the current reports."""
    run = zlib.crc32(info.provenance.encode(errors="replace"))
    return f"--out reports/rerun-{run:08x} --device {info.engine}"


def verify_command(info: RunInfo) -> str:
    """Return a `gradcheck verify` command that lacks only a case's id at its end."""
    return f"gradcheck verify {rerun_flags(info)} --case "
