"""`gradcheck diff`, as a reviewer sees it."""

import json
import shlex
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradcheck_harness.cli.diff import _cases
from gradcheck_harness.core.failure import WrongNumbers
from gradcheck_harness.core.results import OVERWRITTEN, CaseResult, TensorRow
from gradcheck_harness.core.workload import workload_named
from gradcheck_harness.report.changes import classify
from gradcheck_harness.report.comment import _inline
from gradcheck_harness.report.journal import Journal
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.statements import changed, statements
from gradcheck_harness.workloads.stack.case import StackCase
from gradcheck_harness.workloads.stack.project import TransformerEngine

from .. import helpers
from ..helpers import ONE_CASE, SMALL_FLAGS, edited, read_csv, verdicts

OUT = Path("reports/diff")
GRID = ("--chunks", "1", "--microbatches", "2", "--layers", "1,2", *SMALL_FLAGS)
TINY = ("--chunks", "1", "--microbatches", "1", "--layers", "1", "--steps", "1", *SMALL_FLAGS)
OLD_DEFECT = ("--order", "1,2,-2,-1,1,2,-2,-1", "--layers", "1", "--input-grad", "false")


def changes():
    return [(row["base"], row["head"], row["change"]) for row in read_csv(OUT / "diff.csv")]


def comment():
    return (OUT / "comment.md").read_text()


def test_the_founding_bug_is_fixed_one_way_and_new_the_other(cli):
    forwards = cli("diff", "1.13.0", "2.21.0", *GRID)
    assert (forwards.code, changes()) == (0, [("pass", "pass", "same"), ("fail", "pass", "fixed")])
    assert "known defect graphs-swap-parameters" in comment().partition("#### Fixed")[2]
    assert list(verdicts(OUT / "base").values()) == ["pass", "fail"]

    backwards = cli("diff", "2.21.0", "1.13.0", *GRID, "--microbatches", "3")
    assert (backwards.code, changes()[-1]) == (1, ("pass", "fail", "new"))
    assert comment().startswith("### FAILED: 2 new, 2 same")
    assert "the change brings in an old fault. This is the known defect" in comment()
    [command] = [line for line in comment().splitlines() if line.startswith("gradcheck verify")]
    assert ("c1-m2-l2-" in command, "steps:1" in command) == (True, True)
    assert cli(*shlex.split(command)[1:]).code == 1


def test_a_comment_changes_nothing_although_an_old_defect_is_in_the_grid(cli, tmp_path):
    head = edited(tmp_path, "# Warmup\n", "# Warming up\n\n")
    finished = cli("diff", "2.21.0", head, *OLD_DEFECT, "--reuse-buffers", "0,1", *SMALL_FLAGS)
    assert (finished.code, changes()) == (0, [("pass", "pass", "same"), ("fail", "fail", "same")])
    assert "\nVERIFIED: 2 same; 1 case failed on both sides\n" in finished.out
    assert "failed in the same way on both sides: `" in comment()


def test_the_known_defects_are_those_that_the_engine_can_run(cli, tmp_path, monkeypatch):
    (config := tmp_path / "known.toml").write_text(
        '[[grid]]\nmodel = "linear"\nwarmups = 0\nrecipe = ["none", "delayed"]'
    )
    monkeypatch.setattr("gradcheck_harness.search.projects.shipped_config", lambda _: config)
    finished = cli("diff", "2.9.0", "2.21.0", *ONE_CASE, *SMALL_FLAGS, "--known-defects")
    assert (finished.code, changes()) == (1, [("pass", "pass", "same"), ("pass", "error", "new")])


@pytest.mark.parametrize(("has_gpu", "has_fp8"), [(False, False), (True, True)])
def test_the_default_cases_include_the_known_defects(has_gpu, has_fp8):
    pool = SimpleNamespace(sources=SimpleNamespace(has_gpu=has_gpu))
    cases, optional = _cases(pool, TransformerEngine(), "tree", None, {}, None)
    assert set(cases) - optional == {item.case for item in helpers.shipped("default")}
    assert any(case.warmups == 0 for case in optional)
    assert any(case.recipe == "block" for case in optional) == has_fp8


ALIASING = "--chunks", "2", "--microbatches", "2", "--layers", "2", "--clone-grads", "false"
PASSES, BREAKS = ("pass", "pass", "same"), ("pass", "fail", "new")


def with_another_layout(folder):
    captured = "grad_inputs = tuple(input.grad for input in inputs)"
    keep_one_buffer = "globals().setdefault('kept', []).append(grad_inputs[-1])"
    return edited(folder, captured, f"{captured}; {keep_one_buffer}")


def test_the_aliasing_defect_is_named_in_another_layout(cli, tmp_path):
    source = "--graph-source", with_another_layout(tmp_path)
    finished = cli("verify", *source, *ALIASING, "--reuse-buffers", *SMALL_FLAGS)
    [row] = read_csv("reports/latest/cases.csv")
    assert (finished.code, "grad-aliases-buffer" in row["reason"]) == (1, True)


def test_a_layout_that_overwrites_other_tensors_is_the_same(cli, tmp_path):
    base = with_another_layout(tmp_path)
    finished = cli("diff", base, "2.21.0", *ALIASING, "--reuse-buffers", *SMALL_FLAGS)
    before, after = (
        next(iter(Journal(OUT / side / "journal.jsonl").results())) for side in ("base", "head")
    )
    assert after.first_wrong - before.first_wrong
    assert (finished.code, changes()) == (0, [("fail", "fail", "same"), PASSES, PASSES])


@pytest.mark.parametrize(
    ("condition", "controls"),
    [
        ("module_params[-1].grad is None", [PASSES, BREAKS]),
        ("len(fwd_graphs) > 1", [BREAKS, PASSES]),
    ],
)
def test_a_new_wrong_gradient_is_not_hidden_among_overwritten_ones(
    cli, tmp_path, condition, controls
):
    is_last = f"idx == len(static_grad_inputs) - 1 and {condition}"
    returned = "grad_inputs.append(grad_input.detach())"
    spoiled = f"grad_inputs.append(grad_input.relu() if {is_last} else grad_input.detach())"
    head = edited(tmp_path, returned, spoiled)
    finished = cli("diff", "2.21.0", head, *ALIASING, "--reuse-buffers", *SMALL_FLAGS)
    assert (finished.code, changes()) == (1, [("fail", "fail", "changed"), *controls])
    assert "among the first to go wrong on HEAD, but not on BASE" in comment()


def test_a_new_fault_in_gradients_that_are_already_overwritten_is_found(cli, tmp_path):
    head = edited(
        tmp_path, "consumed_sample_q[sample_keys].pop(0)", "consumed_sample_q[sample_keys][0]"
    )
    case = "--chunks", "2", "--microbatches", "4", "--layers", "2", "--clone-grads", "false"
    finished = cli("diff", "2.21.0", head, *case, "--reuse-buffers", *SMALL_FLAGS)
    assert (finished.code, changes()) == (1, [("fail", "fail", "same"), BREAKS, PASSES])


def test_an_old_defect_that_fails_in_another_way_shows_both_failures(cli, tmp_path):
    head = edited(tmp_path, "fwd_sample_qs = {}", "fwd_sample_qs = None")
    finished = cli("diff", "2.21.0", head, *OLD_DEFECT, "--reuse-buffers", *SMALL_FLAGS)
    assert (finished.code, changes()) == (3, [("fail", "error", "changed")])
    assert comment().startswith("### INCONCLUSIVE: 1 changed")
    before, after = comment().partition("On BASE:")[2].split("On HEAD:")
    assert ("First wrong at step 1" in before, "raised TypeError" in after) == (True, True)


def test_a_new_error_fails_the_change(cli, tmp_path):
    head = helpers.wrapped(tmp_path, before="raise ValueError('<b>@all</b>')")
    finished = cli("diff", "2.21.0", head, *TINY)
    assert (finished.code, changes()) == (1, [("pass", "error", "new")])
    assert ("ValueError" in comment(), "<b>" in comment()) == (True, False)
    assert "@all" not in comment()
    assert f"origin in a changed line: {GRAPH_PY}:" in comment()


def test_changed_lines_that_never_ran_make_it_partly_verified(cli, tmp_path):
    head = edited(
        tmp_path,
        "if ctx.is_first_module:\n",
        f"if bool(ctx.is_first_module):\n{' ' * 20}len('unreached')\n",
    )
    head.write_text(head.read_text().replace("gc.enable()", "pass"))
    finished = cli("diff", "2.21.0", head, *ONE_CASE, *SMALL_FLAGS, "--strict")
    assert finished.code == 3
    assert "PARTLY VERIFIED: 1 same; 2 changed lines never ran" in finished.out
    assert "+ 1136 len('unreached')" in comment()
    assert "Of 3 changed statements, 1 ran." in comment()


def test_a_change_to_fp8_is_not_verified_by_cases_without_it(cli, tmp_path):
    head = edited(tmp_path, "skip_fp8_weight_update = None", "skip_fp8_weight_update = False")
    finished = cli("diff", "2.21.0", head, *ONE_CASE, *SMALL_FLAGS)
    assert ("PARTLY VERIFIED: 1 same\n" in finished.out, "with FP8" in comment()) == (
        True,
        True,
    )


def test_a_removed_line_that_never_ran_counts_too(cli, tmp_path):
    head = edited(tmp_path, "        fwd_sample_qs = {}\n", "")
    finished = cli("diff", "2.21.0", head, *ONE_CASE, *SMALL_FLAGS)
    assert (finished.code, "PARTLY VERIFIED" in finished.out) == (0, True)
    assert "-  336 fwd_sample_qs = {}" in comment()


def test_a_feature_that_head_lost_or_that_only_head_has_is_no_pass(cli):
    flags = *OLD_DEFECT, "--reuse-buffers", *SMALL_FLAGS
    gained = cli("diff", "2.5.0", "2.6.0", *flags)
    assert (gained.code, changes()) == (0, [("skipped", "fail", "unchecked")])
    assert "PARTLY VERIFIED" in gained.out
    assert "Failing on HEAD, with no verdict on the change" in comment()
    assert cli("diff", "2.6.0", "2.5.0", *flags).code == 3


def test_a_gap_in_the_emulation_is_neither_a_break_nor_a_pass(cli, tmp_path):
    head = helpers.wrapped(tmp_path, before="if layers > 1: torch.cuda.memory_stats()")
    finished = cli("diff", "2.21.0", head, *GRID)
    assert (finished.code, changes()[1]) == (3, ("pass", "error", "unchecked"))


def test_two_commits_of_a_checkout_with_the_other_files_that_changed(cli, tmp_path, monkeypatch):
    git = partial(helpers.git, tmp_path / "te")
    (file := tmp_path / "te" / GRAPH_PY).parent.mkdir(parents=True)
    git("init", "--quiet")
    for release in ("1.13.0", "2.1.0"):
        file.write_bytes(resolve(release).content)
        file.with_name("utils.py").write_text(f"VERSION = {release!r}")
        file.with_name("same.py").write_text("")
        git("add", ".")
        git("commit", "--quiet", "-m", release)
    file.write_text("unsaved work")
    finished = cli("diff", "--checkout", "te", "HEAD~1", "HEAD", *ONE_CASE, *SMALL_FLAGS)
    assert (finished.code, changes()) == (0, [("fail", "pass", "fixed")])
    assert "These changed files did not run: pytorch/utils.py." in finished.out
    monkeypatch.chdir("te")
    git("tag", "v2.19", "HEAD~1")
    git("branch", "a,b")
    assert cli("diff", "v2.19", "a,b", *ONE_CASE, *SMALL_FLAGS).code == 0
    assert changes() == [("fail", "pass", "fixed")]
    assert f"graph.py of .@<!-- -->{git('rev-parse', '--short=10', 'HEAD')}." in comment()
    assert "has no revision 'nope'" in cli("diff", "HEAD", "nope").err
    assert file.read_text() == "unsaved work"


def test_trees_that_differ_only_in_compiled_sources_are_partly_verified(cli, tmp_path):
    for side in ("base", "head"):
        (file := tmp_path / side / GRAPH_PY).parent.mkdir(parents=True)
        file.write_bytes(resolve("2.21.0").content)
        (folder := file.parents[1] / "common").mkdir()
        for name in ("gemm.cu", "util.cpp"):
            (folder / name).write_text(f"// {side}")
    finished = cli("diff", "base", "head", *ONE_CASE, *SMALL_FLAGS, "--strict")
    assert (finished.code, "PARTLY VERIFIED" in comment()) == (3, True), finished
    [gap] = json.loads((OUT / "run.json").read_text())["not_checked"]
    assert gap["kind"] == "changed files"
    assert "common/gemm.cu, common/util.cpp" in gap["text"]


@pytest.mark.parametrize(
    ("other_file", "raised", "code", "change"),
    [
        ("def save_scales(): ...", "AttributeError", 3, "unchecked"),
        ("def save_scales(): ...", "ValueError", 1, "new"),
        ("", "AttributeError", 1, "new"),
    ],
)
def test_a_missing_name_is_no_break_while_a_changed_file_does_not_run(
    cli, tmp_path, other_file, raised, code, change
):
    for side, text, action in ("base", "", "pass"), ("head", other_file, f"raise {raised}"):
        (file := tmp_path / side / GRAPH_PY).parent.mkdir(parents=True)
        file.with_name("utils.py").write_text(text)
        helpers.wrapped(file.parent, before=action)
    finished = cli("diff", "base", "head", *TINY)
    assert (finished.code, changes()) == (code, [("pass", "error", change)])
    assert f"raised {raised} at graph.py" in comment()
    assert ("did not run: pytorch/utils.py" in comment()) == bool(other_file)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["2.21.0", "renamed.py"], "has no make_graphed_callables"),
        (["2.21.0", "head", "--out", "."], "would be written into the folder head"),
        (["2.21.0", ""], "HEAD is empty"),
        (["2.21.0", "gone.py"], "there is no file"),
        (["2.21.0", "2.19.0,2.18.0"], "names several sources"),
        (["2.21.0", "2.19.0", "--graph-source", "2.18.0"], "Remove --graph-source"),
        (["2.21.0", "2.19.0", "--command", "true"], "no case here runs Transformer Engine"),
        (["2.21.0", "2.19.0", "--out", "."], "comment.md is not from gradcheck"),
    ],
)
def test_bad_input(cli, arguments, words):
    Path("comment.md").write_text("mine")
    Path("head").mkdir()
    Path("renamed.py").write_text("__all__ = ['make_graphed_callables']")
    finished = cli("diff", *arguments, *ONE_CASE, *SMALL_FLAGS)
    assert (finished.code, words in finished.err) == (2, True), finished
    assert Path("comment.md").read_text() == "mine"


def failing(tensors, diagnosis=""):
    rows = [TensorRow(1, name, "param_grad", "mismatch", diagnosis=diagnosis) for name in tensors]
    return CaseResult("", "fail", failure=WrongNumbers(), differences=rows)


def test_the_same_failure_in_fewer_tensors_is_the_same_and_in_more_is_changed():
    few, many = failing("a"), failing("ab")
    assert [classify(*pair, True, False) for pair in ((many, few), (few, many))] == [
        "same",
        "changed",
    ]


@pytest.mark.parametrize(
    ("before", "after", "reuse", "has_controls"),
    [
        (OVERWRITTEN, f"{OVERWRITTEN}: all zeros", True, True),
        (OVERWRITTEN, OVERWRITTEN, False, False),
        (OVERWRITTEN, "unexplained", True, False),
        ("unexplained", OVERWRITTEN, True, False),
    ],
)
def test_layout_matters_only_if_both_sides_overwrite_gradients_in_reused_buffers(
    before, after, reuse, has_controls
):
    case, results = StackCase(reuse_buffers=reuse), (failing("ab", before), failing("bc", after))
    assert bool(workload_named("stack").layout_controls(case, *results)) == has_controls


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("`x[0]` of <b> @all", "`x[0]` of &lt;b&gt; @<!-- -->all"),
        ("`a``<b>` \\`<i>`", "`a`\\`&lt;b&gt;\\` \\\\`<i>`"),
        ("one ` <b>\n# two", "one \\` &lt;b&gt; \\# two"),
    ],
)
def test_only_code_in_backticks_is_markup_in_the_comment(text, shown):
    assert _inline(text) == shown


BEFORE = "def f(a):\n    if a:\n        g(a, 1)\n    h()\n"


@pytest.mark.parametrize(
    ("after", "removed", "added"),
    [
        ('def f(a):\r\n "Text."\r\n if (a):  # why\r\n  g(\r\n  a, 1,\r\n)\r\n h()\r\n', [], []),
        ("def f(a):\n    if a:\n        g(a,\n          2)\n    h()\n", [], [[3, 4]]),
        ("def f(a):\n    if a:\n        g(a, 1)\n        h()\n", [], [[4]]),
        ("def f(a):\n    if a:\n        g(a, 1)\n    else:\n        h()\n", [], [[5]]),
        ("def f(a):\n    if not a:\n        g(a, 1)\n    h()\n", [], [[2]]),
        ("def f(a):\n    h()\n", [[2], [3]], []),
        ("def f(a):\n    h(2)\n", [[2], [3], [4]], [[2]]),
        (f"{BEFORE}    global b\n", [], [[1]]),
    ],
)
def test_a_statement_has_changed_if_its_code_or_its_block_has(after, removed, added):
    found = changed(*(list(statements(text.encode())) for text in (BEFORE, after)))
    assert [[list(statement.lines) for statement in side] for side in found] == [removed, added]
