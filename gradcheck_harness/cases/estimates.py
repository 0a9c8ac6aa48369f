"""Rough sizes of a case, for limits and for sharing out work."""

from .case import Case


def cost(case: Case) -> int:
    """Estimate the time, in layer passes."""
    weight = {"linear": 1, "grouped": 2, "mlp": 2, "ops": 2}.get(case.model, 4)
    return weight * case.total_layers * case.microbatches * (case.steps + 3)


def elements_per_step(case: Case) -> int:
    """Estimate the numbers that one step records, as for a transformer."""
    activations = 4 * case.microbatches * case.seq_len * case.batch_size * case.hidden_size
    return case.total_layers * (12 * case.hidden_size**2 + activations)
