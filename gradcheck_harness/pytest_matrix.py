"""Running a grid as pytest tests. Cases run in workers, and pytest's controller writes reports."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from .core.case import Planned
from .core.config import load_plan, read_axes
from .core.errors import UsageError
from .core.failure import Unusable
from .core.ids import case_id
from .core.interrupts import termination_as_interrupt, uninterrupted
from .core.limits import DEFAULT_TIMEOUT
from .core.redaction import redacted
from .core.results import TROUBLE, CaseResult, ExitCode, RunInfo, Status
from .core.workload import failed
from .process.pool import Pool
from .report.folder import OutputFolder
from .report.summary import Summary
from .report.text import failure_message
from .run import describe_run

FIXTURE = "gradcheck_case"
"""The name of the fixture that `pytest_plugin` defines."""


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Give a test one parameter for each case of its grid, or fail it if the grid is invalid."""
    try:
        planned = _plan(metafunc)
    except UsageError as error:
        raise pytest.fail.Exception(f"gradcheck: {error}", pytrace=False) from None
    metafunc.parametrize(FIXTURE, planned, indirect=True, ids=[case_id(p.case) for p in planned])


def _plan(metafunc: pytest.Metafunc) -> list[Planned]:
    if FIXTURE not in metafunc.fixturenames:
        raise UsageError(f"a test with this mark must take `{FIXTURE}` and call its verify().")
    mark = metafunc.definition.get_closest_marker("gradcheck") or pytest.mark.gradcheck.mark
    folder, started_in = metafunc.definition.path.parent, metafunc.config.invocation_params.dir
    axes = dict(mark.kwargs)
    config = axes.pop("config", mark.args[0] if mark.args else None)
    config = folder / config if config else None
    if chosen := metafunc.config.getoption("gradcheck_config"):
        config = started_in / chosen
    settings = [text.partition("=") for text in metafunc.config.getoption("gradcheck_set")]
    if not all(equals for _, equals, _ in settings):
        raise UsageError("--gradcheck-set takes AXIS=V1,V2, as in --gradcheck-set layers=1,2.")
    overrides = read_axes({name: values for name, _, values in settings}, started_in)
    return load_plan(config, read_axes(axes, folder) | overrides)


class _Session:
    """The state of one pytest process: its worker pool, and the position of each selected case."""

    def __init__(self, session: pytest.Session) -> None:
        config = session.config
        chosen = (getattr(item, "callspec", None) for item in session.items)
        planned = [spec.params[FIXTURE] for spec in chosen if spec and FIXTURE in spec.params]
        self.positions = {case: i for i, case in enumerate(dict.fromkeys(p.case for p in planned))}
        timeout = config.getoption("gradcheck_timeout")
        self.pool = Pool(
            config.getoption("gradcheck_device"),
            1,
            DEFAULT_TIMEOUT if timeout is None else timeout,
            folder=config.invocation_params.dir,
        )
        worker = getattr(config, "workerinput", {}).get("workerid", "")
        self.pool.first_gpu = int(re.sub(r"\D", "", worker) or 0)
        self.ids = [case_id(case) for case in self.positions]
        config.add_cleanup(self.pool.close)


_SESSION = pytest.StashKey[_Session]()
_OUTCOME = pytest.StashKey[tuple[RunInfo, CaseResult]]()


class CaseUnderTest:
    """The value of the `gradcheck_case` fixture."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._planned: Planned = request.param
        self._session, self._item = request.session, request.node
        self.id = case_id(self._planned.case)

    def __repr__(self) -> str:
        return f"<case {self.id}>"

    def verify(self) -> None:
        """Run the case, and pass, fail, skip or xfail the test with it."""
        __tracebackhide__ = True
        try:
            info, result = self._run()
        except UsageError as error:
            raise pytest.fail.Exception(f"gradcheck: {error}", pytrace=False) from None
        self._item.stash[_OUTCOME] = info, result
        if result.status in TROUBLE:
            message = f"{info.engine_note}\n{result.traceback}{failure_message(result, info)}"
            pytest.fail(message, pytrace=False)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "xfail":
            pytest.xfail(result.expected)

    def _run(self) -> tuple[RunInfo, CaseResult]:
        if _SESSION not in self._session.stash:
            self._session.stash[_SESSION] = _Session(self._session)
        session, case = self._session.stash[_SESSION], self._planned.case
        strict = self._session.config.getoption("gradcheck_strict")
        info = describe_run(session.pool, [self._planned], strict)
        result = session.pool.results([case])[case]
        placed = result.placed(replace(self._planned, position=session.positions[case]))
        return info, redacted(placed)


def annotate(item: pytest.Item, report: pytest.TestReport) -> None:
    """Attach the case's result to the test's report, which xdist carries to the controller.

    A test that never calls `verify()` fails. A test that fails outside its case gives the case an
    error.
    """
    info, result = item.stash.get(_OUTCOME, (None, None))
    if report.when == "call" and report.passed and result is None:
        report.outcome = "failed"
        report.longrepr = f"gradcheck: nothing was checked. Call {FIXTURE}.verify() in the test."
    if report.failed and not (result and result.status in TROUBLE):
        case = vars(item)["callspec"].params[FIXTURE].case
        text = f"The test {item.nodeid} failed outside its case, in its {report.when}."
        result = result or CaseResult(case_id(case), "error", settings=case.settings())
        result = failed(result, Unusable(message=text))
    elif report.when != "call" or result is None:
        return
    if info:  # Each process sends the planned ids only once, since there may be very many.
        session = item.session.stash[_SESSION]
        info, session.ids = info.planning(session.ids), []
    vars(report)["gradcheck"] = json.dumps([info and info.to_json(), result.to_json()])


class Reporter:
    """Collects the results in pytest's controller, and writes the reports and the summary."""

    def __init__(self, config: pytest.Config) -> None:
        chosen, default = config.getoption("gradcheck_out"), config.getini("gradcheck_out")
        self._out: Path | None = config.rootpath / default if default else None
        if chosen:
            self._out = config.invocation_params.dir / chosen
        self._config = config
        self._waiting: list[CaseResult] = []  # Held until a `RunInfo` has arrived.
        self._folder: OutputFolder | None = None
        self._summary: Summary | None = None
        self._seen: set[tuple[str, Status]] = set()

    def add(self, payload: str) -> None:
        """Record a result that `annotate` attached to a test's report."""
        about, data = json.loads(payload)
        self._waiting.append(CaseResult.from_json(data))
        try:
            if about:
                self._describe(RunInfo.from_json(about))
        except UsageError as error:
            pytest.exit(f"gradcheck: {error}", ExitCode.USAGE)
        while self._summary and self._waiting:
            result = self._waiting.pop(0)
            if (result.case, result.status) not in self._seen:  # two tests may share a case
                self._seen.add((result.case, result.status))
                self._summary.add(result)
                if self._folder:
                    self._folder.journal.append(result)

    def _describe(self, info: RunInfo) -> None:
        if self._summary is None:
            if self._out:
                self._folder = OutputFolder(self._out)
                self._folder.start(info)
                handlers = ExitStack()
                handlers.enter_context(termination_as_interrupt())
                self._config.add_cleanup(handlers.close)
            self._summary = Summary(info)
        before = self._summary.info
        if changed := replace(before, device=info.device).differences(info):
            raise UsageError(f"the xdist workers differ in {', '.join(changed)}. Make them alike.")
        self._summary.info = before.joined(info)
        if self._folder and self._summary.info != before:
            self._folder.journal.resume(self._summary.info)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Write the reports. Exit with 3 if every case was skipped, or a strict run has gaps."""
        if self._folder:
            with self._folder, uninterrupted(discard=True):
                self._folder.finish()
        summary = self._summary
        if session.exitstatus == 0 and summary:
            nothing = summary.counts.total() == summary.counts["skipped"]
            if nothing or (summary.info.strict and (summary.not_checked or not summary.complete)):
                session.exitstatus = int(ExitCode.INCONCLUSIVE)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Print the verdict and the gaps at the end of pytest's output."""
        if summary := self._summary:
            terminalreporter.section("gradcheck")
            where = f"Reports: {self._out}" if self._out else None
            lines = summary.condition, summary.incompleteness, summary.info.engine_note, where
            for line in filter(
                None, (*summary.info.remarks, *lines, summary.verdict, *summary.not_checked)
            ):
                terminalreporter.line(line)
