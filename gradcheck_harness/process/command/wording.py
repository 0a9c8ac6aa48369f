"""The sentences for runs that are processes of their own. Imports no torch."""

from dataclasses import replace

from ...core import failure as kinds
from ...core.explanation import Explanation
from ...core.results import CaseResult
from ...core.wording import Wording, at, counted, the_run

NO_PROGRAM = (
    "The command makes Python read the script from standard input, but the command runs several "
    "times and gets no input. Save the script to a file, and name that file."
)


class CommandWording(Wording):
    """Messages that name the run and the rank that failed, where the default names the worker."""

    def freed_memory(self, failure: kinds.UseAfterFree, result: CaseResult) -> str:
        freed = f"{failure.tensor}, which was freed{at(failure.place)}"
        what = freed if failure.tensor else "a tensor from before its capture that has been freed"
        return (
            f"The captured code{at(failure.used_at)} uses {what}. What was compared is equal, but "
            "on a GPU it depends on what gets that memory next. Keep every tensor that a graph "
            "uses, and change it only in place."
        )

    def wrong_numbers(self, failure: kinds.WrongNumbers, result: CaseResult) -> Explanation:
        found = super().wrong_numbers(failure, result)
        if not failure.other_draws or failure.mistake:
            return found
        draws = (
            "By then the runs had drawn different random numbers, even when seeded anew at each "
            "step: look for a draw on the host inside the graph, or a draw that only one run makes."
        )
        return replace(found, why=(*found.why, draws))

    def time_out(self, failure: kinds.TimeOut, result: CaseResult) -> str:
        return (
            f"{the_run(failure, result)} hangs{at(failure.place)}: it took no optimizer step for "
            f"{failure.seconds:g} s, after {counted(failure.steps_taken, 'step')}. --timeout sets "
            "the limit."
        )

    def crash(self, failure: kinds.Crash, result: CaseResult, who: str = "The worker") -> str:
        return super().crash(failure, result, the_run(failure, result) if failure.run else who)
