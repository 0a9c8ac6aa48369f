"""junit.xml, in which each case is one JUnit test case."""

import shutil
from collections import Counter
from typing import IO
from xml.etree.ElementTree import Element, SubElement, tostring

from ..core.results import TROUBLE, CaseResult, ExitCode, RunInfo
from .summary import Summary
from .text import failure_message, printable

_TAGS = {
    "fail": "failure",
    "xpass": "failure",
    "error": "error",
    "unstable": "error",
    "skipped": "skipped",
    "xfail": "skipped",
}


def case_element(result: CaseResult, info: RunInfo) -> str:
    """Return the `testcase` element of one result."""
    element = _test_case(result.case, info.engine, result.seconds)
    if tag := _TAGS.get(result.status):
        detail = SubElement(element, tag, type=result.status, message=printable(result.reason))
        if result.status in TROUBLE:
            detail.text = f"{printable(result.traceback)}\n{failure_message(result, info)}".lstrip()
    return tostring(element, encoding="unicode") + "\n"


def write(file: IO[str], summary: Summary, case_elements: IO[str]) -> None:
    """Write junit.xml, copying the cases' elements from the file `case_elements`."""
    totals = Counter(_TAGS.get(status) for status in summary.counts.elements())
    # A CI page that reads only this file must not show green for a run that proved nothing.
    unexplained = summary.exit_code == ExitCode.INCONCLUSIVE and not totals["error"]
    problem = summary.incompleteness or (summary.verdict if unexplained else None)
    file.write(
        '<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n'
        f'<testsuite name="gradcheck" tests="{totals.total() + bool(problem)}" '
        f'failures="{totals["failure"]}" errors="{totals["error"] + bool(problem)}" '
        f'skipped="{totals["skipped"]}">\n'
    )
    properties = Element("properties")
    info = summary.info
    for name, value in (
        ("engine", info.engine_note),
        ("started", info.started),
        ("command", info.command),
        ("verdict", summary.verdict),
        *(("not checked", text) for text in summary.not_checked),
    ):
        SubElement(properties, "property", name=name, value=printable(value))
    file.write(tostring(properties, encoding="unicode") + "\n")
    shutil.copyfileobj(case_elements, file)
    if problem:
        element = _test_case("the run as a whole", summary.info.engine, 0)
        SubElement(element, "error", message=problem)
        file.write(tostring(element, encoding="unicode") + "\n")
    file.write("</testsuite>\n</testsuites>\n")


def _test_case(name: str, engine: str, seconds: float) -> Element:
    return Element(
        "testcase", classname=f"gradcheck.{engine}", name=printable(name), time=f"{seconds:.3f}"
    )
