"""Refusing to shrink or bisect a script."""

from ...core.errors import UsageError
from ...search.investigation import Investigation


class ScriptInvestigation(Investigation):
    """Raises `UsageError`, because a command has nothing that the harness could simplify."""

    def __init__(self) -> None:
        raise UsageError("a script has no axes to search. Check it with `gradcheck run`.")
