"""The pytest plugin's options and hooks. The harness is imported only if a test uses it."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .pytest_matrix import CaseUnderTest

FIXTURE = "gradcheck_case"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the `--gradcheck-*` options."""
    add = parser.getgroup("gradcheck", "eager against graphed gradients").addoption
    add("--gradcheck-config", metavar="FILE", help="a config to run in place of each test's own")
    add(
        "--gradcheck-set",
        metavar="AXIS=V1,V2",
        action="append",
        default=[],
        help="override an axis in every grid; may be repeated",
    )
    add("--gradcheck-device", metavar="DEVICE", default="auto", help="auto, cuda or cpu")
    add("--gradcheck-timeout", metavar="SECONDS", type=float, help="time limit for one case")
    add("--gradcheck-strict", action="store_true", help="exit 3 if anything was not checked")
    add("--gradcheck-out", metavar="DIR", help="write the CSV files and other reports here")
    parser.addini("gradcheck_out", "the default of --gradcheck-out, relative to the root folder")


def pytest_configure(config: pytest.Config) -> None:
    """Register the `gradcheck` mark and, in the controller, the plugin that collects results."""
    config.addinivalue_line(
        "markers", f"gradcheck(config=None, **axes): the grid for the {FIXTURE} fixture"
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_LazyReporter(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize each test that has the `gradcheck` mark or takes the fixture."""
    if FIXTURE in metafunc.fixturenames or metafunc.definition.get_closest_marker("gradcheck"):
        from .pytest_matrix import parametrize

        parametrize(metafunc)


@pytest.fixture
def gradcheck_case(request: pytest.FixtureRequest) -> "CaseUnderTest":
    """One case of the test's `gradcheck` mark. Call its `verify()`."""
    from .pytest_matrix import CaseUnderTest

    return CaseUnderTest(request)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Any:
    """Attach a case's result to the report of its test."""
    report = yield
    if FIXTURE in getattr(getattr(item, "callspec", None), "params", ()):
        from .pytest_matrix import annotate

        annotate(item, report)
    return report


class _LazyReporter:
    """Starts the reporter when the first result arrives.

    Under xdist the controller collects no tests, so it cannot know earlier that one is needed.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reporter: Any = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if payload := vars(report).pop("gradcheck", None):
            if self._reporter is None:
                from .pytest_matrix import Reporter

                self._reporter = Reporter(self._config)
                self._config.pluginmanager.register(self._reporter)
            self._reporter.add(payload)
