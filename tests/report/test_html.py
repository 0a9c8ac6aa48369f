"""report.html in a real browser."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from gradcheck_harness import verify, verify_case
from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.ids import case_id
from gradcheck_harness.report.files import write_reports
from gradcheck_harness.report.journal import Journal

from ..helpers import SMALL, planted
from ..workloads.script.scripts import alone, written
from .test_reports import HOSTILE


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        assert not os.environ.get("CI"), ".ci/run should have installed Chromium"
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("html")
    verify(graph_source=["1.13.0", "installed"], chunks=1, device="cpu", out=out, **SMALL)
    return out


@pytest.fixture
def show(browser):
    page, problems = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))

    def show(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def test_the_page_leads_from_verdict_to_parameter(show, run):
    page = show(run)
    assert page.inner_text("h1") == "FAILED: 4 fail, 14 pass"
    assert "CPU engine" in page.inner_text("header")
    cells = page.locator("#heatmap button")
    assert cells.all_inner_texts()[3:6] == ["✓ pass 2/2", "✗ FAIL 1/2", "✗ FAIL 1/2"]

    page.select_option("select[name=graph_source]", "1.13.0")
    cells.nth(4).click()
    assert page.inner_text("#count") == "1 of 18 cases"
    assert "lost microbatch 2" in page.inner_text("#detail p")
    assert page.inner_text(".timeline").split() == ["chunk", "1", "F1", "F2", "B1", "B2"]
    row = page.locator("#errors tr", has_text="chunk1.layer2.weight")
    errors, diagnosis = row.locator("td").all_inner_texts(), row.locator(".why").inner_text()
    assert (len(errors), 0.5 < float(errors[0]) < 1, diagnosis) == (3, True, "lost microbatch 1")

    page.select_option("select[name=graph_source]", "installed")
    assert set(cells.all_inner_texts()) == {"✓ pass"}


def test_the_cause_comes_first_on_the_page_and_in_a_case(show, run):
    page = show(run)
    assert page.inner_text("#causes li").startswith("4 fail: param_grad lost First wrong at step 1")
    page.click("#cases a:has-text('c1-m4-l3-graph_source:1.13.0')")
    page.wait_for_selector("#detail h2:has-text('c1-m4-l3')")
    reasons = page.locator("#errors .why")
    assert reasons.first.inner_text().startswith("lost microbatches")
    assert not any(text.startswith("knock-on") for text in reasons.all_inner_texts())
    shown, more = reasons.count(), page.locator("#detail button", has_text="more tensors")
    hidden = int(more.inner_text().split()[1])
    more.click()
    assert reasons.count() == shown + hidden
    assert reasons.nth(shown).inner_text().startswith("knock-on")


def test_a_cell_that_a_filter_hides_filters_no_more(show, run):
    page = show(run)
    page.click("#heatmap button >> nth=0")
    page.select_option("select[name=status]", "fail")
    assert page.inner_text("#count") == "4 of 18 cases"
    assert page.locator("#chosen button").all_inner_texts() == ["status: fail ✕"]


def test_the_address_holds_the_view(show, run):
    def view():
        texts = map(page.inner_text, ("#count", "#detail h2"))
        return *texts, *map(page.input_value, ("select[name=status]", "input[name=q]"))

    page, views = show(run), []
    for choose in (
        lambda: page.select_option("select[name=status]", "fail"),
        lambda: page.fill("input[name=q]", "C1-M4"),
        lambda: (page.click("#cases a >> nth=1"), page.wait_for_selector("h2:has-text('m4-l3')")),
    ):
        views.append(view())
        choose()
    last, link = view(), page.url
    assert last[0] == "2 of 18 cases"  # the search ignores letter case
    for earlier in reversed(views):
        page.go_back()
        page.wait_for_selector(f"#count:text-is('{earlier[0]}')")
        page.wait_for_selector(f"#detail h2:text-is('{earlier[1]}')")
        assert view() == earlier
    page.goto("about:blank")
    page.goto(link)
    assert view() == last


def test_the_keyboard_is_enough(show, run):
    page = show(run)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    def choose(selector):
        control = page.locator(selector)
        for _ in range(99):
            page.keyboard.press("Tab")
            if control.and_(page.locator(":focus")).count():
                break
        page.keyboard.press("Enter")
        return control.and_(page.locator(":focus"))

    assert choose("#heatmap button >> nth=4").get_attribute("aria-pressed") == "true"
    choose("#cases a >> nth=1")
    page.wait_for_selector("#detail:focus")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("button:text-is('Copied')")
    command = page.evaluate("navigator.clipboard.readText()")
    assert command == page.inner_text("#command")
    assert command.endswith("--case c1-m2-l2-model:linear-hidden_size:32-seq_len:8")


def test_going_back_from_a_second_search_returns_to_the_case(show, run):
    page = show(run)
    page.fill("input[name=q]", "c1-m4")
    page.click("#cases a >> nth=1")
    page.wait_for_selector("#detail h2:has-text('m4-l3')")
    page.fill("input[name=q]", "c1-m2")
    page.fill("input[name=q]", "c1-m2-l1")
    page.go_back()
    page.wait_for_selector("#detail h2:has-text('m4-l3')")
    assert page.input_value("input[name=q]") == "c1-m4"


def test_a_mistyped_search_keeps_the_chosen_cell(show, run):
    page = show(run)
    page.click("#heatmap button >> nth=4")
    page.fill("input[name=q]", "1.13x")
    assert page.inner_text("#count") == "0 of 18 cases"
    page.fill("input[name=q]", "1.13")
    assert page.inner_text("#count") == "1 of 18 cases"
    assert page.inner_text("#chosen button >> nth=0") == "chunks 1, microbatches 2, layers 2 ✕"


def test_a_few_keys_copy_the_first_cases_command(show, run):
    page = show(run)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("button:text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#command")


def is_in_view(page, selector, sides=("x", "width")):
    box, (start, size) = page.locator(selector).first.bounding_box(), sides
    return box[start] >= -1 and box[start] + box[size] <= page.viewport_size[size]


def test_a_link_shows_its_case_and_the_diagnoses_in_a_narrow_window(show, run):
    page = show(run)
    page.click("#cases a >> nth=3")
    link = page.url
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto("about:blank")
    page.goto(link)
    assert is_in_view(page, "#detail h2", ("y", "height"))
    assert is_in_view(page, "#errors .why")


@pytest.fixture(scope="module")
def late_failure(tmp_path_factory):
    """The report of a script of 300 steps that goes wrong at step 151."""
    body = """
        class Scaled(nn.Module):
            def forward(self, x): return x * factor
        model, factor = mlp(Scaled()), 1.0
        def each(step):
            global factor
            factor = 1.0 if step < 150 else 1.5
        train(graphed(model), 300, torch.optim.SGD(model.parameters(), lr=0.001), each)
    """
    folder = tmp_path_factory.mktemp("late")
    alone(written(folder, body), out=folder / "out")
    return folder / "out"


def test_a_script_is_one_answer_with_its_line_and_its_modules(show, late_failure):
    page = show(late_failure)
    assert page.locator("#filters, #cases, #heatmap, #causes").count() == 0
    text = page.inner_text("body")
    assert (text.count("First wrong at step 151"), "`" in text, "cell" in text) == (1, False, False)
    assert "7 more tensors go wrong" in text
    assert page.inner_text(".source pre") == "def forward(self, x): return x * factor"
    assert page.inner_text("#fix code") == "factor"
    rows = [row.split() for row in page.locator("#modules tbody tr").all_inner_texts()]
    assert rows[1:] == [
        ["0", "Linear", "equal", "affected"],
        ["1", "Scaled", "origin", "affected"],
        ["2", "Linear", "affected", "affected"],
    ]


def test_a_late_failure_is_plotted_from_just_before_its_onset(show, late_failure):
    page = show(late_failure)
    page.set_viewport_size({"width": 1280, "height": 800})
    assert "all 300 steps were compared" in page.inner_text("#detail")
    for plot in ("#plot", "#loss"):
        assert page.text_content(f"{plot} text.onset") == "first wrong at step 151"
        onset = float(page.get_attribute(f"{plot} line.onset", "x1"))
        last = float(page.get_attribute(f"{plot} circle >> nth=-1", "cx"))
        assert last - onset > 660 / 2
    eager, graphed = (
        page.get_attribute(f"#loss polyline.{run}", "points").split()
        for run in ("eager", "graphed")
    )
    assert (eager[:3], eager[3] != graphed[3]) == (graphed[:3], True)
    assert is_in_view(page, "#errors tbody th")


def test_a_long_run_is_plotted_with_true_errors_even_in_a_narrow_window(show, tmp_path):
    source = planted(tmp_path, "if step >= 90 and last: p.grad *= 390625")
    verify_case("c1-m1-l1", steps=200, graph_source=source, device="cpu", out=tmp_path, **SMALL)
    page = show(tmp_path)
    assert "First at step 90: 390,624" in page.get_attribute("#plot", "aria-label")
    assert page.locator("#plot circle").count() > 8
    assert "390,624" in page.locator("#errors td").all_inner_texts()
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_script_is_shown_by_its_command(show, tmp_path):
    command = "echo '<b>last</b> words'; exit 3"
    verify_case(command=command, device="cpu", out=tmp_path)
    page = show(tmp_path)
    assert page.locator("#detail h2").inner_text().endswith(command)
    assert page.locator("#command").inner_text().startswith("gradcheck run --out")
    assert f"Run it again in {Path.cwd()}" in page.inner_text("#detail")
    assert page.locator("#detail pre").last.inner_text().strip() == "<b>last</b> words"
    assert page.locator("#heatmap table, .timeline").count() == 0


def test_the_reasons_for_xfail_and_for_skips_are_shown(show, tmp_path):
    (config := tmp_path / "c.toml").write_text(
        '[[grid]]\nrecipe = "delayed"\n'
        '[[grid]]\ngraph_source = "1.13"\nexpect = "fail"\nreason = "mended in 2.1"'
    )
    cases = verify(config, device="cpu", out=tmp_path, **SMALL).cases
    page = show(tmp_path)
    for status, reason in (("skipped", cases.reason[0]), ("xfail", "mended in 2.1")):
        page.select_option("select[name=status]", status)
        assert reason in page.inner_text("#detail")
        assert reason in page.inner_text("header")
    for part in (
        "graphs-swap-parameters: a graph is given",
        "Workaround: one layer",
        "2.1.0 fixes",
    ):
        assert part in page.inner_text("#detail")
    page.select_option("select[name=status]", index=0)
    page.fill("input[name=q]", "graphs-swap-parameters")
    assert page.inner_text("#count") == "1 of 2 cases"


def test_hostile_text_is_shown_and_not_run(show, run, tmp_path):
    journal = Journal(run / "journal.jsonl")
    result = replace(next(journal.results()), status="error", reason=HOSTILE, traceback=HOSTILE)
    write_reports(tmp_path, replace(journal.info(), versions={"x": HOSTILE}), [result])
    page = show(tmp_path)
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#detail p")
    assert page.locator("img").count() == 0


def test_ten_thousand_cases_make_a_small_page(show, run, tmp_path):
    journal = Journal(run / "journal.jsonl")
    failure = next(result for result in journal.results() if result.status == "fail")
    one = replace(failure, tensors=[t for t in failure.tensors if t[1] == "param_grad"][:1])
    one = replace(one, differences=[r for r in one.differences if r.tensor == one.tensors[0][0]])
    cases = [item.case for item in load_plan(None, {"seed": list(range(371))})]
    results = (replace(one, case=case_id(case), settings=case.settings()) for case in cases)
    write_reports(tmp_path, journal.info(), results)
    page = show(tmp_path)
    assert page.inner_text("#count") == "10017 of 10017 cases"
    assert page.locator("body *").count() < 2000
    assert page.inner_text("#more") == "Show 9817 more cases"
    page.fill("input[type=search]", "seed:370")
    assert page.inner_text("#count") == "27 of 10017 cases"
