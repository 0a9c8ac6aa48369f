"""Telling the differences that only uninitialized memory causes, and that do no harm.

A pipeline, for example, learns its shapes by running the model on a tensor from `torch.empty`.
"""

from .pairing import Pairing, input_pairs, unequal


def harmless_differences(pairing: Pairing) -> set[int]:
    """Return the eager events that differ only through uninitialized memory, to no effect.

    A kernel from outside torch fills its tensors unseen, so they look uninitialized too. Therefore
    a chain of such differences is harmless only if it reaches no gradient and no parameter.
    """
    unwritten: dict[int, range] = {}
    """The memory of each allocation that no operation has filled yet, by its storage."""
    chain_of_storage: dict[int, int] = {}
    chains: dict[int, int] = {}
    """For each event in a chain: the chain's first event."""
    harmful = set[int]()
    for index, ours in enumerate(pairing.eager):
        if ours.kind == "view":
            continue
        is_different, chain = pairing.differs(index), None
        if is_different and (theirs := pairing.counterpart(index)):
            wrong = [own for own, other in input_pairs(ours, theirs) if unequal(own, other)]
            sources = [
                chain_of_storage.get(own.storage, index if own.storage in unwritten else None)
                for own in (ours.outputs if ours.kind == "gradient" else wrong)
            ] or [chains.get(-1 if ours.forward_event is None else ours.forward_event)]
            if None not in sources:
                chain = chains[index] = min(source for source in sources if source is not None)
                if ours.kind == "gradient" or any(own.name for own in ours.outputs):
                    harmful.update(source for source in sources if source is not None)
        for own in ours.outputs:
            chain_of_storage.pop(own.storage, None)
            if chain is not None:
                chain_of_storage[own.storage] = chain
            if "empty" in ours.name:
                unwritten[own.storage] = own.memory
            elif len(own.memory) >= len(unwritten.get(own.storage, ())):
                unwritten.pop(own.storage, None)
    return {index for index, chain in chains.items() if chain not in harmful}
