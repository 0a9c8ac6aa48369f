"""The table of patches, and what a user sees on a version that lacks one of its names."""

import importlib
import re
import sys

import pytest
import torch

from gradcheck_harness import UsageError
from gradcheck_harness.core import patches
from gradcheck_harness.core.patches import PATCHES, always, patch
from gradcheck_harness.core.results import ExitCode
from gradcheck_harness.devices.emulation.loader import CUDA_GRAPHS

from ..helpers import COMMAND, ROOT, run
from ..workloads.script.scripts import verdict, written

PACKAGE = ROOT / "gradcheck_harness"
BY_HAND = re.compile(
    r"\b(setattr|patch\.object)\(\s*(torch|te|Tensor|Module|Optimizer|owner|home|module)\b"
    r"|\bvars\((torch|te)\b[\w.]*\)(\[.*\] = |\.update)"
    r"|^\s*(torch|te|Tensor|Module|Optimizer|os|argparse|multiprocessing)\.[\w.]+ = ",
    re.MULTILINE,
)
MAY_PATCH_BY_HAND = (
    "core/patches.py",
    "process/protection/",  # The redirects of file functions have their own table.
    "workloads/stack/training/standalone.py",  # A reproducer runs without this package.
)


@pytest.mark.parametrize("name", [n for n, p in PATCHES.items() if p.library is patches.TORCH])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Importing Inductor raises some.
def test_the_installed_torch_has_every_required_name(name):
    for needed in (*PATCHES[name].targets, *PATCHES[name].private):
        importlib.import_module(needed.partition(":")[0])
    patches.require(name)


def test_every_emulated_name_is_registered():
    registered = {target.partition(":")[2] for target in PATCHES["emulated graphs"].targets}
    assert registered == {*CUDA_GRAPHS, "make_graphed_callables"}


def test_no_library_is_patched_by_hand():
    files = {str(file.relative_to(PACKAGE)): file for file in PACKAGE.rglob("*.py")}
    found = [name for name, file in files.items() if BY_HAND.search(file.read_text())]
    assert [name for name in found if not name.startswith(MAY_PATCH_BY_HAND)] == []


def test_all_exports_get_one_replacement_and_a_with_statement_undoes_it():
    original = torch.cuda.make_graphed_callables
    with patch("torch's graphed callables", lambda real: [real]):
        assert torch.cuda.make_graphed_callables == [original]
        assert torch.cuda.make_graphed_callables is torch.cuda.graphs.make_graphed_callables
    assert torch.cuda.make_graphed_callables is torch.cuda.graphs.make_graphed_callables is original


def test_a_missing_target_is_a_usage_error(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_device_count_nvml")
    with pytest.raises(UsageError, match=r"is not supported.*torch\.cuda\._device_count_nvml"):
        patch("device count", always(None))


@pytest.mark.parametrize(
    "name", ["torch._C._current_graph_task_id", "torch.autograd._engine_run_backward"]
)
def test_a_script_on_an_unsupported_torch_is_not_blamed(tmp_path, name):
    # The script loads torch itself, so that the name is gone before the recorder starts.
    (tmp_path / "train.py").write_text(
        "import sys\n"
        "finders, sys.meta_path[:] = sys.meta_path[:], [\n"
        "    f for f in sys.meta_path if getattr(f, '_name', '') != 'torch']\n"
        "import torch\n"
        f"del {name}\n"
        "[watcher] = [f for f in finders if getattr(f, '_name', '') == 'torch']\n"
        "try:\n"
        "    watcher._action(torch)\n"
        "except BaseException:\n"
        "    pass\n"
    )
    command = ["run", "--device", "cpu", "--out", "out", "--", sys.executable, "train.py"]
    done = run(*COMMAND, *command, cwd=tmp_path)
    output = " ".join((done.out + done.err).split())
    assert f"torch {torch.__version__} is not supported: it has no `{name}`" in output
    assert "Traceback" not in output
    assert "raised" not in output
    assert done.code == ExitCode.INCONCLUSIVE  # The case's status is `error`.


def test_a_name_is_checked_when_its_module_is_imported(tmp_path):
    case = verdict(
        written(
            tmp_path,
            """
            import types
            from gradcheck_harness.record.live.imports import patch_on_import
            sys.modules["triton"] = types.SimpleNamespace(__version__="9.9")
            sys.modules["triton.runtime.autotuner"] = types.SimpleNamespace()
            train(graphed(mlp()), each=lambda step: patch_on_import("no autotuning", print))
            """,
        )
    )
    assert case.cause == "usage"
    assert case.reason.startswith("Triton 9.9 is not supported: it has no `triton.runtime.")
