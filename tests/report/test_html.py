"""report.html in a real browser."""

import os
import shutil
from dataclasses import replace

import pytest

from gradcheck_harness import verify
from gradcheck_harness.cases.config import load_plan
from gradcheck_harness.cases.ids import case_id
from gradcheck_harness.report.files import write_reports
from gradcheck_harness.sweep.journal import Journal

from ..helpers import SMALL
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
    verify(graph_source=["1.13.0", "installed"], chunks=[1, 2], device="cpu", out=out, **SMALL)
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
    assert page.inner_text("h1") == "FAILED: 8 fail, 28 pass"
    assert "CPU engine" in page.inner_text("header")
    cells = page.locator("#heatmap button")
    assert cells.all_inner_texts()[3:6] == ["✓ pass 2/2", "✗ FAIL 1/2", "✗ FAIL 1/2"]

    page.select_option("select[name=graph_source]", "1.13.0")
    cells.nth(4).click()
    assert page.inner_text("#count") == "1 of 36 cases"
    assert "lost microbatch 2" in page.inner_text("#detail p")
    assert page.inner_text(".timeline").split() == ["chunk", "1", "F1", "F2", "B1", "B2"]
    row = page.locator(".errors tr", has_text="chunk1.layer2.weight").locator("td")
    assert row.all_inner_texts() == ["~1", "~1", "~1", "lost microbatch 1"]

    page.select_option("select[name=graph_source]", "installed")
    assert set(cells.all_inner_texts()) == {"✓ pass"}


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
    page.fill("input[type=search]", "seed:370")
    assert page.inner_text("#count") == "27 of 10017 cases"
