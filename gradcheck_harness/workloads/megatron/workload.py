"""The `megatron` workload: a job that Megatron itself trains, fitted to one GPU."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.case import Case, flag_name
from ...core.failure import WrongNumbers
from ...core.reference import Reference
from ...core.results import CaseResult, RunInfo
from ...core.wording import rerun_flags
from ...core.workload import TreeCopy, Workload
from ...devices.machine import TE
from .case import MegatronCase
from .jobs.dropped import may_be_read_at_import
from .known_defects import KNOWN_DEFECTS
from .references import EagerThenPlain, NeutralFlags, PlainJob
from .trees import snapshot_of
from .wording import MegatronWording

_SET_FOR_EVERY_WORKER = "NVTE_ALLOW_NONDETERMINISTIC_ALGO"


class MegatronWorkload(Workload):
    """Compares a Megatron job with the plain job, which has no graphs and no neutral flags."""

    case_type = MegatronCase
    trainer = f"{__package__}.trainer:MegatronTrainer"
    commands = (f"{__package__}.cli:megatron",)
    investigation = f"{__package__}.investigation:MegatronInvestigation"
    project = f"{__package__}.project:MegatronLM"
    wording = MegatronWording()
    references = (EagerThenPlain(), PlainJob(), Reference())
    other_runs = (NeutralFlags().subject, NeutralFlags().repeat)
    known_defects = KNOWN_DEFECTS
    trains_in_worker = False

    def preloaded_modules(self, has_function: bool) -> tuple[str, ...]:
        return (TE,)

    def import_variables(self, cases: Sequence[Case]) -> dict[str, str]:
        """Return the import-time variables that have the same value in all the jobs.

        A job that sets any other such variable has to import TE again in its ranks.
        """
        jobs = (case.job for case in cases if isinstance(case, MegatronCase))
        common = set.intersection(*({*job.environment.items()} for job in jobs))
        return {
            name: value
            for name, value in sorted(common)
            if may_be_read_at_import(name) and name != _SET_FOR_EVERY_WORKER
        }

    def snapshot(self, tree: str, folder: Path) -> TreeCopy:
        return snapshot_of(tree, folder)

    def title(self, case_id: str, settings: Mapping[str, object]) -> str:
        """Return the case's id, or a short name for a whole job, whose id holds all its flags."""
        return "the Megatron job" if settings["megatron_job"] else case_id

    def rerun_command(self, result: CaseResult, info: RunInfo) -> str:
        if not result.settings["megatron_job"]:
            return super().rerun_command(result, info)
        given = [
            f"{flag_name(name)}={value}"
            for name, axis in MegatronCase.axes().items()
            if (value := result.settings[name]) not in (None, axis.default) and name != "workload"
        ]
        return f"gradcheck verify {rerun_flags(info)} {shlex.join(given)}"

    def fails_alike(self, one: CaseResult, other: CaseResult) -> bool:
        """Return whether two jobs fail in the same way. Any two with wrong numbers do.

        A search runs jobs only briefly, which shows that numbers are wrong but gives no diagnosis.
        """
        if isinstance(one.failure, WrongNumbers):
            return isinstance(other.failure, WrongNumbers)
        # The same line may fail in another run, since removing a flag can change the reference.
        ends = {f and (replace(f, run=None), f.place) for f in (one.failure, other.failure)}
        return len(ends) == 1

    shows_same_defect = fails_alike
