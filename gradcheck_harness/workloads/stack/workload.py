"""The `stack` workload: our own training loop over a small stack of layers."""

from ...core.case import Case
from ...core.reference import Reference
from ...core.workload import Workload
from ...devices.machine import TE
from .case import StackCase
from .known_defects import KNOWN_DEFECTS


class EagerTwin(Reference):
    """The reference for a stack: the same stack without graphs.

    Cases that differ only in how they are graphed share one reference run.
    """

    def case_for(self, case: Case) -> Case:
        assert isinstance(case, StackCase)
        return case.eager_twin()


class StackWorkload(Workload):
    """Checks Transformer Engine's `make_graphed_callables`, on built-in layers or the user's."""

    case_type = StackCase
    trainer = f"{__package__}.trainer:StackTrainer"
    commands = (f"{__package__}.hunt.cli:hunt",)
    investigation = f"{__package__}.investigation:StackInvestigation"
    project = f"{__package__}.project:TransformerEngine"
    references = (EagerTwin(),)
    known_defects = KNOWN_DEFECTS

    def preloaded_modules(self, has_function: bool) -> tuple[str, ...]:
        return (TE,)
