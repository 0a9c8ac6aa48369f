"""Rough sizes of a case, for limits and for sharing out work."""

from ..workloads.megatron.of_case import ranks_for
from .case import Case

_START_OF_A_RANK = 10_000  # in layer passes


def processes(case: Case) -> int:
    """Return how many train at once, as far as the case tells."""
    return ranks_for(case) if case.is_job else 1


def cost(case: Case) -> int:
    """Estimate the time, in layer passes."""
    if case.is_job:
        return _START_OF_A_RANK * ranks_for(case)
    weight = {"linear": 1, "grouped": 2, "mlp": 2, "ops": 2}.get(case.model, 4)
    return weight * case.total_layers * case.microbatches * (case.steps + 3)


def elements_per_step(case: Case) -> int:
    """Estimate the numbers that one step records, as for a transformer."""
    activations = 4 * case.microbatches * case.seq_len * case.batch_size * case.hidden_size
    return case.total_layers * (12 * case.hidden_size**2 + activations)
