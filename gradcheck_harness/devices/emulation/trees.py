"""Walking nested lists and tuples, which is all that operators nest.

torch's pytree does the same, but is several times slower.
"""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the same nesting of lists and tuples, with the function applied to each leaf."""
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(mapped(function, item) for item in value)
    return function(value)


def leaves(value: Any) -> list[Any]:
    """Return the leaves of nested lists and tuples, in order."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]
