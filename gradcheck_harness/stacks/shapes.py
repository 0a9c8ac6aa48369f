"""Sizes that both engines and the reproducer scripts agree on. Imports no torch."""


def expert_splits(tokens: int) -> list[int]:
    """Return the tokens of the grouped model's two experts: uneven, in sizes that FP8 takes."""
    first = tokens // 64 * 16 or tokens // 2
    return [first, tokens - first]
