"""What a Megatron job is compared with, and the flags that each of its runs gets."""

from typing import Any

from ...core.case import Case
from ...core.reference import Reference, Run
from .case import MegatronCase
from .jobs.graphs import without_graphs
from .jobs.job import Flags
from .jobs.plain import is_compared_in_two_stages, neutral_flags, plain_flags, without_neutral


class _WithoutNeutralFlags(Reference):
    """The plain job, as the reference of a job that has neutral flags."""

    name = "plain"

    def applies_to(self, case: Any) -> bool:
        return bool(neutral_flags(case.job.flags))

    def without_each_setting(self, case: Any) -> dict[str, Case]:
        return {flag: _without(case, flag) for flag in neutral_flags(case.job.flags)}


class NeutralFlags(_WithoutNeutralFlags):
    """Compares the job without graphs with the plain job, which tests its neutral flags alone."""

    subject = Reference().run


class PlainJob(_WithoutNeutralFlags):
    """Compares the graphed job with the plain job."""

    of_settings = NeutralFlags()

    @property
    def repeat(self) -> Run:
        """The job without graphs. If it repeats the plain job, its neutral flags are cleared."""
        return Reference().repeat


class EagerThenPlain(Reference):
    """Compares the graphed job with the job without graphs, and then that with the plain job."""

    of_kept_settings = NeutralFlags()

    def applies_to(self, case: Any) -> bool:
        return is_compared_in_two_stages(case.job.flags)


_PLAIN_RUNS = (NeutralFlags().run, NeutralFlags().repeat)


def flags_of(run: Run, graphed: Flags) -> Flags:
    """Return the flags of one run of the job that has these flags."""
    if run.graphs:
        return graphed
    return plain_flags(graphed) if run in _PLAIN_RUNS else without_graphs(graphed)


def _without(case: MegatronCase, flag: str) -> MegatronCase:
    job = case.written_job()
    job.flags = without_neutral(job.flags, flag)
    return case.with_written_job(job)
