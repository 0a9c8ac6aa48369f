"""A whole workload. The tests copy it into `workloads/`, as docs/architecture.md describes."""

from dataclasses import dataclass

from gradcheck_harness.core.axis import axis
from gradcheck_harness.core.case import Case
from gradcheck_harness.core.values import whole
from gradcheck_harness.core.workload import Workload


@dataclass(frozen=True, slots=True)
class ToyCase(Case):
    factor: int = axis(1, whole(1, 9), "feature", "Scales the graphed gradient")


class ToyWorkload(Workload):
    case_type = ToyCase
    trainer = f"{__package__}.trainer:ToyTrainer"
