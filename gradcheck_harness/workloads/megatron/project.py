"""Megatron-LM, as `diff` and `bisect` see its versions."""

from collections.abc import Sequence
from pathlib import Path

from ...core.case import Case
from ...core.config import load_plan, shipped_config
from ...core.errors import UsageError
from ...core.wording import tree_name
from ...process.pool import Pool
from ...search.projects import Project, Version
from ...sources.trees import holds, sha256_of
from .trees import MARKER, PARTS, SCRIPT


class MegatronLM(Project):
    """The axis `entry` chooses a folder or a commit, all of which runs."""

    title, axis, marker = "Megatron-LM", "entry", MARKER
    usual_config, known_defects_config = "megatron-diff", "megatron-known"
    needs_gpu = True

    def read_name(self, text: str) -> str:
        if not holds(text, Path(), MARKER):
            raise UsageError(
                f"{text} is no folder or commit of Megatron-LM, since it has no {MARKER}. Give the "
                "root of a checkout or CHECKOUT@REVISION, such as Megatron-LM@core_v0.21.0."
            )
        return super().read_name(text)

    def version(self, pool: Pool, case: Case) -> Version:
        root, files = pool.snapshot_of(case)
        script = "its own" if SCRIPT in files else "the built-in"
        return Version(
            case.tree,
            files,
            files,
            {path: str(root / path) for path in files},
            f"the Megatron of {tree_name(case.tree)}, with {script} training script",
            reference_code=self.fingerprint(pool, case),
        )

    def fingerprint(self, pool: Pool, case: Case) -> str:
        return sha256_of(pool.snapshot_of(case).files)

    def history_paths(self, pool: Pool) -> Sequence[str]:
        return [part if "*" not in part else f":(glob){part}" for part in PARTS]

    def is_tested_by(self, case: Case) -> bool:
        return bool(case.tree)

    def known_defect_cases(self, name: str) -> list[Case]:
        """Return one failing job for each defect, since all jobs would take many minutes."""
        first: dict[str, Case] = {}
        for item in load_plan(shipped_config(self.known_defects_config), {self.axis: [name]}):
            if item.expected and item.case.source in (None, "installed"):
                first.setdefault(item.expected.reason.partition(":")[0], item.case)
        return list(first.values())
