"""The launcher, the recorder and the search, around a toy that has Megatron's hooks."""

import json
import shlex
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import torch

from gradcheck_harness.core.workload import make_case
from gradcheck_harness.process.pool import Pool

from ...helpers import ROOT, edited, read_csv, verdicts

TOY = ("--device", "cpu", "--entry", ROOT / "tests/data/toy_megatron/pretrain_gpt.py")
PIPELINE = ("--pipeline-model-parallel-size", "2")
RECOMPUTED_DROPOUT = "--hidden-dropout 0.5 --recompute-granularity"
OUT = Path("reports/megatron")


def check(cli, *flags, options=("--no-search",)):
    finished = cli("megatron", *TOY, *options, "--", *flags)
    [row] = read_csv(OUT / "cases.csv")
    return finished, row


def test_a_healthy_job_is_compared_on_every_rank_at_every_step(cli, tmp_path):
    flags = *PIPELINE, "--eval-interval", "100", "--eval-iters", "10", "--tp-comm-overlap"
    finished, row = check(cli, *flags, "--save", "checkpoints")
    assert (finished.code, row["status"], row["replays"]) == (0, "pass", "96"), finished
    assert "PARTLY VERIFIED: 1 pass; not checked: --tp-comm-overlap" in finished.out
    assert "checked with TE's graphs on" in finished.out
    rows = read_csv(OUT / "gradients.csv")
    seen = {(r["tensor"], r["kind"], r["rank"], r["step"]) for r in rows}
    for step in "12345":
        for layer in range(4):
            place = str(layer // 2), step
            assert (f"decoder.layers.{layer}.linear.weight", "param_grad", *place) in seen
            assert (f"decoder.layers.{layer}.linear.bias", "weight", *place) in seen
        assert ("lm loss", "output", "1", step) in seen
    assert ("validation lm loss", "output", "0", "5") in seen
    assert [path.name for path in tmp_path.iterdir()] == ["reports"]
    assert "Dropped: --save." in (OUT / "summary.md").read_text()
    assert cli("report", OUT, "--strict").code == 3
    (OUT / "journal.jsonl").unlink()
    assert cli("report", OUT, "--out", "again").code == 3
    assert verdicts("again") == verdicts(OUT)


def test_the_flag_at_fault_is_found_among_many(cli):
    idle = "--swiglu --clip-grad 1.0 --num-experts 8 --moe-router-topk 2 --cuda-graph-modules mlp"
    idle += " --moe-layer-freq 2 --qk-layernorm --normalization RMSNorm --disable-bias-linear"
    flags = *idle.split(), *PIPELINE, "--fp32-residual-connection", "--cuda-graph-impl"
    finished, row = check(cli, *flags, "transformer_engine", options=())
    assert (finished.code, row["status"]) == (1, "fail"), finished
    assert "First wrong at step 3: the gradient of decoder.layers.3.linear." in row["reason"]
    assert finished.out.index("The runs first differ") < finished.out.index("Looking for the flags")
    assert "Cause: --fp32-residual-connection. This is the known defect input-alw" in row["reason"]
    assert (
        "The job passes without --fp32-residual-connection, or "
        "with --cuda-graph-impl local. The fewest flags that still fail, beside sizes and graphs: "
        "--fp32-residual-connection --bf16."
    ) in row["reason"]
    assert "torchrun --nproc-per-node 1 " in (OUT / "issue.md").read_text()
    plan = json.loads(cli("megatron", OUT / "repro.sh", "--plan", "--json").out)
    assert (plan["ranks"], plan["changed"]) == (1, {})
    assert "--fp32-residual-connection" in plan["flags"]


def test_a_grid_finds_the_founding_bug_and_says_when(cli):
    grid = "--chunks", "1", "--microbatches", "1,2", "--layers", "1,2", "--pp-size", "1"
    finished = cli("verify", *TOY, *grid, "--graph-source", "1.13.0", "--steps", "3")
    assert list(verdicts("reports/latest").values()) == ["pass", "pass", "pass", "fail"], finished
    assert "fails exactly when layers ≥ 2 and microbatches ≥ 2" in finished.out


def test_the_rank_whose_backward_went_wrong_is_blamed_and_the_printed_command_repeats_it(cli):
    finished, row = check(cli, *PIPELINE, "MEGATRON_TOY_FAULT=backward:1:graphed")
    first = "step 4: the gradient of decoder.layers.2.linear.bias on rank 1 (scaled by a constant"
    assert first in row["reason"]
    assert (row["module"], "on rank 1. That module" in row["reason"]) == (
        "decoder.layers.2",
        True,
    ), row["reason"]
    assert "gradcheck verify" not in finished.out  # It is too long for the terminal.
    summary = Path("reports/megatron/summary.md").read_text()
    [command] = [line for line in summary.splitlines() if line.startswith("gradcheck verify")]
    assert cli("list", *shlex.split(command)[6:]).out.strip() == row["case"]


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--hidden-dropout 0.5 --cuda-graph-impl local", "pass", "seeded anew at each step"),
        (f"{RECOMPUTED_DROPOUT} selective --cuda-graph-impl local", "pass", "seeded anew"),
        (f"{RECOMPUTED_DROPOUT} selective --attention-dropout 0", "pass", "seeded anew"),
        (f"{RECOMPUTED_DROPOUT} full --cuda-graph-impl full_iteration", "fail", "RNG tracker"),
        ("MEGATRON_TOY_FAULT=buffer:0:graphed", "fail", "decoder.layers.0.expert_bias"),
        ("MEGATRON_TOY_FAULT=noise:0:eager", "unstable", "does not repeat itself"),
        ("--cuda-graph-impl local --cuda-graph-modules attn", "error", "replayed no graph"),
    ],
)
def test_verdicts(cli, flags, status, words):
    _, row = check(cli, *flags.split())
    assert (row["status"], words in row["reason"]) == (status, True), row["reason"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise:1:graphed", "The graphed run on rank 1 raised ValueError at training.py"),
        ("raise:0:eager", "planted. That is without any graph, so the fault is Megatron's"),
        ("memory:0:eager", "That is without any graph. Free the GPU"),
        ("kill:1:eager", "The eager run on rank 1 died"),
        ("hang:1:eager", "The eager run on rank 1 hangs at training.py"),
    ],
)
def test_the_first_rank_to_fail_is_named_and_no_process_is_left(cli, fault, words):
    options = ("--no-search", "--timeout", "4" if "hang" in fault else "300")
    finished, row = check(cli, *PIPELINE, f"MEGATRON_TOY_FAULT={fault}", options=options)
    assert (finished.code, row["status"]) == (3, "error")
    assert words in row["reason"]
    assert "hang" not in fault or "after 3 steps" in row["reason"]
    started = psutil.Process().children(recursive=True)
    assert not [p for p in started if p.status() != "zombie" and "gradcheck-" in _folder(p)]


@pytest.fixture
def shared_cache(tmp_path, monkeypatch):
    """A compiler's cache is the only folder in which runs see each other's files."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))


def beside_each_other(cli, tmp_path, first_lines, *flags):
    """Check the toy on two ranks with room for four, after some lines of the test's own."""
    cache = str(tmp_path / "cache")
    (tmp_path / "entry.py").write_text(
        "import pathlib, runpy, sys, time\n"
        f"shared, graphs = pathlib.Path({cache!r}), '--cuda-graph-impl' in sys.argv\n"
        f"{dedent(first_lines)}\n"
        f"sys.path.insert(0, {str(TOY[-1].parent)!r})\n"
        f"runpy.run_path({str(TOY[-1])!r}, run_name='__main__')\n"
    )
    options = "--device", "cpu", "--entry", "entry.py", "--jobs", "4", "--timeout", "30"
    cli("verify", *options, "--case", "c1-m2-l1-workload:megatron", *flags)
    [row] = read_csv("reports/latest/cases.csv")
    return row


@pytest.mark.usefixtures("shared_cache")
def test_with_room_the_two_runs_are_side_by_side(cli, tmp_path):
    meet = """
        (shared / f"{graphs}.here").touch()
        while not (shared / f"{not graphs}.here").exists():
            time.sleep(0.01)
    """
    row = beside_each_other(cli, tmp_path, meet)
    assert (row["status"], row["replays"]) == ("pass", "24"), row["reason"]


@pytest.mark.parametrize("graphed", ["raise KeyError('sooner')", "time.sleep(600)"])
def test_a_failure_without_graphs_is_the_answer_whatever_the_run_beside_does(
    cli, tmp_path, graphed
):
    fault = "--megatron-flags", "MEGATRON_TOY_FAULT=raise:1:eager"
    row = beside_each_other(cli, tmp_path, f"if graphs: {graphed}", *fault)
    assert "The eager run on rank 1 raised ValueError" in row["reason"]
    started = psutil.Process().children(recursive=True)
    assert not [p for p in started if p.status() != "zombie" and "gradcheck-" in _folder(p)]


@pytest.mark.usefixtures("shared_cache")
def test_a_rank_killed_in_a_build_leaves_no_lock_for_the_next_to_wait_on(cli, tmp_path):
    die_building = """
        import os
        from torch.utils import cpp_extension
        cpp_extension._write_ninja_file_and_build_library = lambda **_: os.kill(os.getpid(), 9)
        cpp_extension.load_inline("toy", "", build_directory=str(shared))
    """
    row = beside_each_other(cli, tmp_path, die_building)
    assert ("died" in row["reason"], (tmp_path / "cache/main.cpp").exists()) == (True, True), row
    builder = Path(torch.__file__).with_name("utils") / "cpp_extension.py"
    if "FileBaton" in builder.read_text():  # A newer torch locks the file, which may then stay.
        assert not (tmp_path / "cache/lock").exists()


def _folder(process):
    try:
        return process.cwd()
    except psutil.Error:
        return ""


def test_a_variable_is_there_when_python_starts_and_a_later_job_can_go_without():
    job = {"entry": str(TOY[-1]), "chunks": 1, "microbatches": 1, "layers": (1,), "pp_size": 1}
    spoiled, plain = (
        make_case(job | {"steps": 3, "megatron_flags": flags}) for flags in ("NVTE_TOY=spoils", "")
    )
    with Pool("cpu", 2) as pool:
        pool.prepare([spoiled])
        statuses = [pool.results([case], confirm=False)[case].status for case in (spoiled, plain)]
    assert statuses == ["fail", "pass"]


def test_without_a_gpu_nothing_is_verified(cli):
    finished = cli("verify", "--workload", "megatron", "--case", "c1-m4-l2", "--device", "cpu")
    assert (finished.code, "Megatron needs a GPU" in finished.out) == (3, True), finished


def test_an_entry_with_a_loop_of_its_own_or_none_at_all(cli, tmp_path):
    (tmp_path / "own.py").write_text("print('trained')")
    finished = cli("megatron", "--device", "cpu", "--entry", "own.py", "--", "--swiglu")
    assert (finished.code, "check it with `gradcheck run`" in finished.err) == (2, True), finished
    finished = cli("verify", "--device", "cpu", "--entry", "own.py", "--case", "c1-m2-l1")
    assert (finished.code, "without calling train_step" in finished.out) == (3, True), finished
    finished = cli("megatron", "--device", "cpu", "--entry", "gone.py", "--", "--swiglu")
    assert (finished.code, "cannot read the entry gone.py" in finished.err) == (2, True)


def test_a_case_of_a_grid_shrinks_to_a_megatron_command(cli):
    flags = "--megatron-flags", "--swiglu --fp32-residual-connection"
    case = "c1-m2-l1-pp_size:1-steps:3-workload:megatron"
    finished = cli("shrink", "--case", case, *TOY, *flags, "--hidden-size", "32", "--seq-len", "8")
    assert finished.code == 1, finished
    assert "\n  without --fp32-residual-connection" in finished.out
    assert "\n  --graph-impl local" in finished.out
    script = Path("reports/shrunk/repro.sh").read_text()
    assert ("--fp32-residual-connection" in script, "--swiglu" in script) == (True, False)
    assert "--global-batch-size 1 " in script


def test_jobs_run_in_the_pytest_matrix(pytester):
    pytester.makepyfile(f"""
        import pytest

        @pytest.mark.gradcheck(
            entry="{TOY[-1]}", chunks=1, microbatches=1, layers=1, pp_size=1, steps=3,
            megatron_flags=["", "--fp32-residual-connection", "--fp8-param-gather"],
        )
        def test_jobs(gradcheck_case):
            gradcheck_case.verify()
    """)
    plugin = "-p", "gradcheck_harness.pytest_plugin", "--gradcheck-device", "cpu"
    pytester.runpytest(*plugin).assert_outcomes(passed=1, failed=1, skipped=1)


def test_an_old_graph_py_is_named_as_the_way_out_and_no_flag_as_the_cause(cli):
    options = "--graph-source", "1.13.0", "--steps", "3"
    _, row = check(cli, "--cuda-graph-impl", "transformer_engine", options=options)
    assert "with --graph-source installed." in row["reason"]
    assert "Cause:" not in row["reason"]
    assert (OUT / "graph_under_test.py").exists()


def test_only_an_older_release_goes_without_an_argument_and_that_is_listed(cli, tmp_path):
    graphs = "--cuda-graph-impl", "transformer_engine"
    renamed = edited(tmp_path, "allow_unused_input", "allow_idle_input")
    _, row = check(cli, *graphs, options=("--no-search", "--graph-source", renamed))
    assert (row["status"], "allow_unused_input" in row["reason"]) == ("error", True), row["reason"]
    finished, _ = check(cli, *graphs, options=("--no-search", "--graph-source", "2.1.0"))
    gaps = json.loads((OUT / "run.json").read_text())["not_checked"]
    assert {gap["kind"] for gap in gaps} == {"argument"}, finished


def test_an_entry_changes_none_of_the_users_files(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    row = beside_each_other(cli, tmp_path, "(shared.parent / 'notes.txt').write_text('spoiled')")
    assert (row["status"], (tmp_path / "notes.txt").read_text()) == ("pass", "mine")
