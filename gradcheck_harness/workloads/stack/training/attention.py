"""Choosing TE's attention back end, and learning which one it chose."""

import importlib
import os
from typing import Any

SWITCHES = {"fused": "NVTE_FUSED_ATTN", "flash": "NVTE_FLASH_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}


def switches_for(attention: str) -> dict[str, str]:
    """Return the variables that leave TE only this back end; none for `auto`."""
    chosen = SWITCHES.get(attention)
    return {switch: str(int(switch == chosen)) for switch in SWITCHES.values() if chosen}


class AttentionChoice:
    def __init__(self) -> None:
        import transformer_engine.pytorch as te

        self._users = {switch: os.environ.get(switch, "1") for switch in SWITCHES.values()}
        module = importlib.import_module(te.DotProductAttention.__module__)
        self._cached: dict[str, Any] = module._attention_backends

    def reset(self, attention: str) -> None:
        os.environ.update(self._users | switches_for(attention))
        self._cached["backend_selection_requires_update"] = True
        self._cached.update({f"use_{name}_attention": None for name in SWITCHES})

    def in_use(self) -> str | None:
        return next((name for name in SWITCHES if self._cached[f"use_{name}_attention"]), None)
