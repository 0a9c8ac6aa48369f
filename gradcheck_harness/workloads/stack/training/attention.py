"""Choosing TE's attention back end, and finding out which one TE used."""

import importlib
import os
from typing import Any

SWITCHES = {"fused": "NVTE_FUSED_ATTN", "flash": "NVTE_FLASH_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}


def switches_for(attention: str) -> dict[str, str]:
    """Return the environment variables that allow only this back end, or none for `auto`."""
    chosen = SWITCHES.get(attention)
    return {switch: str(int(switch == chosen)) for switch in SWITCHES.values() if chosen}


class AttentionChoice:
    """Controls TE's choice of attention back end, which TE caches for the whole process."""

    def __init__(self) -> None:
        import transformer_engine.pytorch as te

        self._users = {switch: os.environ.get(switch, "1") for switch in SWITCHES.values()}
        module = importlib.import_module(te.DotProductAttention.__module__)
        self._cached: dict[str, Any] = module._attention_backends

    def reset(self, attention: str) -> None:
        """Make TE choose again. With `auto`, the user's own environment variables apply."""
        os.environ.update(self._users | switches_for(attention))
        self._cached["backend_selection_requires_update"] = True
        self._cached.update({f"use_{name}_attention": None for name in SWITCHES})

    def in_use(self) -> str | None:
        """Return the back end that TE has chosen since the last reset, if any."""
        return next((name for name in SWITCHES if self._cached[f"use_{name}_attention"]), None)
