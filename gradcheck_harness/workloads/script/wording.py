"""The messages that explain the failures of a user's script. This module imports no torch."""

from dataclasses import replace

from ...core import failure as kinds
from ...core.explanation import Explanation
from ...core.results import CaseResult
from ...core.wording import ROUNDING_DRIFT, at, line_of, on_rank, tensor_name
from ...process.command.wording import CommandWording
from .advice import ADVICE

_FRESH_START = (
    "Each run must start afresh. Leave out --in-place, so that no run sees another's files. If the "
    "checkpoint is kept on a server, turn off resuming."
)


class ScriptWording(CommandWording):
    """Points to lines of the user's script, and says what to change there."""

    call_noun = "call"

    def wrong_numbers(self, failure: kinds.WrongNumbers, result: CaseResult) -> Explanation:
        found = super().wrong_numbers(failure, result)
        if not failure.mistake:
            return found
        words = {"subject": failure.subject, "at": at(failure.place)}
        why, fix = (template.format(**words) for template in ADVICE[failure.mistake])
        lines = found.lines
        if failure.place and failure.place not in (line.place for line in lines[:1]):
            rest = (replace(line, caption=line.caption or "the first difference") for line in lines)
            own = (
                replace(line, caption="the mistake" if lines else "") for line in line_of(failure)
            )
            lines = (*own, *(line for line in rest if line.place != failure.place))
        return replace(found, lines=lines, why=tuple(filter(None, (*found.why, why))), fix=fix)

    def unstable(self, failure: kinds.Unstable, result: CaseResult) -> str:
        first, drift = on_rank(failure.tensor, failure.rank, result.ranks), failure.first_drift
        advice = (
            f"Seed what is drawn at {failure.unseeded_lines}."
            if failure.unseeded_lines
            else "torch, numpy and `random` are seeded for you. Seed every other source: your own "
            "generators, a data loader's order, and anything taken from the clock or from files."
        )
        if not failure.step:
            return (
                f"Two eager runs start from different weights, first in {first}, so the graphs are "
                f"not to blame. {advice} If the script loads what an earlier run saved, turn that "
                "off."
            )
        size = "" if drift is None else f" by {drift:.2g}"
        if drift is not None and drift < ROUNDING_DRIFT and not failure.unseeded_lines:
            advice = (
                "That may be a kernel that is not deterministic: avoid it, or accept the noise "
                f"with --tolerance {10 * drift:.0e} and few --steps. Otherwise: {advice}"
            )
        return (
            "The script does not repeat itself, so the graphs are not to blame: two eager runs "
            f"differ{size}, first in {first} at step {failure.step}. {advice}"
        )

    def no_replay(self, failure: kinds.NoReplay, result: CaseResult) -> str:
        if failure.unrelated_site:
            return (
                f"Nothing was proved. When the graphs captured at {failure.unrelated_site} are not "
                "replayed, all that was compared stays the same. Graph the training too."
            )
        advice = (
            "Turn its graphs on, and let it run past its warm-up. torch.compile makes graphs only "
            "on a GPU, and prints why if it skips them."
        )
        if failure.gpu_queries:
            advice = (
                f"It calls `torch.cuda.is_available()` at {failure.gpu_queries}, which is False on "
                "the CPU engine. If that turns its graphs off, run the check on a GPU, or let the "
                f"graphs depend on something else. Otherwise: {advice}"
            )
        return (
            "The script replayed no graph before its last optimizer step, so eager was compared "
            f"with eager. {advice}"
        )

    def rerun_raised(self, failure: kinds.RerunRaised, result: CaseResult) -> str:
        """Quote the exception, and say what it usually means."""
        return (
            f"The code captured at {failure.capture} raised {failure.exception}{at(failure.place)} "
            f"when it was run again without its graph: {failure.message.rstrip('.')}. A replay "
            "runs no Python, so the graph may be skipping a change of Python state that this code "
            "depends on. If the script is right as it is, give the same training without graphs as "
            '--eager "COMMAND".'
        )

    def no_gradient(self, failure: kinds.NoGradient, result: CaseResult) -> Explanation:
        """Name the parameters that do not learn, and both ways to put that right."""
        what = (
            f"The graph captured at {failure.place} computes with "
            f"{on_rank(failure.parameters, failure.rank, result.ranks)}. An optimizer holds them, "
            "but they never get a gradient."
        )
        why = "The graph holds a forward pass, and no backward pass goes through it."
        return Explanation(what, "", line_of(failure), (why,), ADVICE["no gradient"].fix)

    def no_step(self, failure: kinds.NoStep, result: CaseResult) -> str:
        """Say what counts as a step, or that a later run may have resumed."""
        if failure.reference_steps:
            return (
                f"The {failure.run} run took no optimizer step, and the eager run before it took "
                f"{failure.reference_steps}. It may have resumed from that run's checkpoint. "
                f"{_FRESH_START}"
            )
        return (
            "The script took no optimizer step, so nothing was compared. A step is a call of a "
            "torch.optim optimizer, or a change of the weights after a backward pass. Steps are "
            "seen in every Python that keeps the PYTHONPATH it is given: a wrapper must add to "
            "that variable and not replace it, and must not pass -I, -E or -S."
        )

    def other_start(self, failure: kinds.OtherStart, result: CaseResult) -> str:
        """Say whether a run resumed, or was built in another way."""
        if failure.resumed_after:
            return (
                f"The runs start from different weights: the {failure.run} run begins where the "
                f"eager run stood after step {failure.resumed_after}, so it resumed from that "
                f"run's checkpoint. The graphs are not to blame. {_FRESH_START}"
            )
        return (
            "The runs start from different weights, first in "
            f"{on_rank(failure.tensor, failure.rank, result.ranks)}, so the graphs are not to "
            "blame. Two eager runs start alike: build, seed and load the model in the same way "
            "with graphs, and undo what their warm-up does to it."
        )

    def other_training(self, failure: kinds.OtherTraining, result: CaseResult) -> str:
        """Name the first tensor that differs, and the line that sets the two runs apart."""
        first = tensor_name(failure.tensor, failure.tensor_kind, failure.rank, result.ranks)
        text = f"The two runs are not the same training: {first} differs at step {failure.step}"
        line = _at_line(failure.place, failure.source_line)
        if failure.is_changed_later:
            scheduler = f" Its scheduler is the {failure.scheduler}." if failure.scheduler else ""
            return (
                f"{text}. After the change{line}, the optimizer differs: "
                f"{failure.optimizer_settings}.{scheduler} Give both runs the same schedule, and "
                "advance it equally often."
            )
        if failure.is_counter:
            return (
                f"{text}. Only the {failure.run} run advances {failure.drawn_from}{line}, and the "
                "runs agree when that is undone. Advance it in both, or set it back afterwards."
            )
        if failure.optimizer_settings:
            return (
                f"{text}. The optimizer that is built{line} differs: "
                f"{failure.optimizer_settings}. Give it the same settings in both."
            )
        if failure.drawn_from:
            return (
                f"{text}. Only the {failure.run} run draws from {failure.drawn_from}{line}, so the "
                "runs get different batches or random numbers afterwards. Make that draw in both."
            )
        return (
            f"{text}, before any graph was captured. Give both the same data and settings. Take "
            "warm-up steps in both, or undo them by restoring the weights and the optimizer."
        )


def _at_line(place: str, source_line: str) -> str:
    return at(place) + (f" (`{source_line}`)" if source_line else "")
