"""Telling the worker of the secrets that a checked process holds. Imports no torch."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...core.patches import patch
from ...core.redaction import remember, secrets_in


def announce_secrets(folder: Path) -> None:
    """Tell the worker of this process's secrets, and of those that it puts into variables later."""
    known: set[str] = set()

    def announce(secrets: set[str]) -> None:
        if new := secrets - known:
            from ...record.live.channel import Secrets, tell

            known.update(new)
            remember(new)
            tell(folder, Secrets(new))

    def putenv(real_putenv: Callable[..., None], name: str | bytes, value: str | bytes) -> None:
        real_putenv(name, value)
        announce(secrets_in((), {os.fsdecode(name): os.fsdecode(value)}))

    announce(secrets_in(sys.orig_argv, os.environ))
    patch("new secrets", lambda real: partial(putenv, real))  # `os.environ` calls `putenv`.
