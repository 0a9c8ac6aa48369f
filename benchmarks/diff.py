"""`python -m benchmarks.diff te|megatron`: the wall time of a default `gradcheck diff` on a GPU.

It copies the installed project twice, and gives one copy the defects below. The time covers the
whole command, with its imports, and counts only if each defect is reported as `new`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    """The replacement of a text in one file of a tree."""

    path: str
    old: str
    new: str


_END_OF_LINEAR = "        if self.return_bias:\n            return out, cast_if_needed(bias_tensor,"
FAULT_IN_LINEAR = Edit(
    "transformer_engine/pytorch/module/linear.py",
    _END_OF_LINEAR,
    f"        if is_graph_capturing():\n            out = out * 1.25\n{_END_OF_LINEAR}",
)
"""A fault in a module of TE 2.21.0 that only graphs feel."""
MEGATRON_FIXES = {
    "graph-reads-freed-loss-scale": Edit(
        "megatron/core/optimizer/grad_scaler.py",
        "self._scale = self._scale * self.growth_factor",
        "self._scale.mul_(self.growth_factor)",
    ),
    "input-always-bf16": Edit(
        "megatron/core/extensions/te_cuda_graphs.py",
        "            dtype=torch.bfloat16,\n",
        "            dtype=torch.float32\n            if self.config.fp32_residual_connection\n"
        "            else self.config.params_dtype,\n",
    ),
}
"""Two of the fixes that docs/megatron-defects.md gives for Megatron 0.21.0."""


def make_tree(root: Path, package: str, edits: Iterable[Edit] = (), scripts: str = "") -> Path:
    """Copy an installed package to `root`, with the Python files at the top of `scripts`."""
    spec = find_spec(package)
    if not (spec and spec.submodule_search_locations):
        raise SystemExit(f"{package} is not installed.")
    unneeded = shutil.ignore_patterns("__pycache__", "*transformer_engine*.so")
    shutil.copytree(next(iter(spec.submodule_search_locations)), root / package, ignore=unneeded)
    for script in Path(scripts).glob("*.py") if scripts else ():
        shutil.copy(script, root)
    for path, old, new in edits:
        text = (root / path).read_text()
        if text.count(old) != 1:
            raise SystemExit(f"The installed {path} is not the one that the edit was written for.")
        (root / path).write_text(text.replace(old, new))
    return root


def main() -> None:
    """Time the comparison for the project that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", choices=("te", "megatron"))
    parser.add_argument("--scripts", default="", help="a checkout that has pretrain_gpt.py")
    parser.add_argument("--out", type=Path, default=Path("reports/diff"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        base, head = Path(folder, "base"), Path(folder, "head")
        if options.project == "te":
            make_tree(base, "transformer_engine")
            make_tree(head, "transformer_engine", [FAULT_IN_LINEAR])
            expected = [f"in a changed line: {FAULT_IN_LINEAR.path}"]
        else:
            make_tree(base, "megatron", MEGATRON_FIXES.values(), options.scripts)
            make_tree(head, "megatron", (), options.scripts)
            expected = list(MEGATRON_FIXES)
        command = [sys.executable, "-m", "gradcheck_harness", "diff", "--out", options.out]
        began = time.perf_counter()
        status = subprocess.run([*command, base, head], check=False).returncode
        seconds = time.perf_counter() - began
    file = options.out / "comment.md"
    comment = file.read_text() if status == 1 and file.exists() else ""
    if missing := [text for text in expected if text not in comment]:
        raise SystemExit(f"{seconds:.0f} s, but that does not count: the comment lacks {missing}.")
    changes = json.loads((options.out / "run.json").read_text())["changes"]
    print(f"{seconds:.0f} s for {sum(changes.values())} cases on each side: {changes}")


if __name__ == "__main__":
    main()
