"""The `stack` workload: our own training loop over a small stack of layers."""

from collections.abc import Sequence

from ...core.case import Case, Change
from ...core.reference import Reference
from ...core.results import CaseResult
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

    def layout_controls(self, case: Case, *results: CaseResult) -> Sequence[Change]:
        """Return the controls of a `.grad` that aliases a reused buffer.

        Adding to such a `.grad` damages whichever tensor has the memory by then. In the first
        control, no `.grad` adopts a buffer. In the second, it does, but no later graph reuses it.
        """
        assert isinstance(case, StackCase)
        if not (case.reuse_buffers and all(result.overwrites_gradients for result in results)):
            return ()
        one_graph = {"chunks": 1, "microbatches": 1, "layers": (1,), "grads": "set_to_none"}
        return {"grads": "preallocated"}, one_graph
