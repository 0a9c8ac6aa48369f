"""The pytest plugin, in someone else's suite."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gradcheck_harness import verify

from .helpers import ROOT, SMALL, environment, read_csv, verdicts, wait_for_lines, wrapped

SUITE = """
import pytest

@pytest.mark.gradcheck(model="linear", hidden_size=32, seq_len=8, chunks=1, {})
def test_graphs(gradcheck_case):
    gradcheck_case.verify()
"""
OPTIONS = (
    "-p",
    "gradcheck_harness.pytest_plugin",
    "--gradcheck-device=cpu",
    "-p",
    "no:hypothesispytest",
)


@pytest.fixture
def suite(pytester, monkeypatch, real_cache):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("GRADCHECK_CACHE", real_cache)

    def run(text, *arguments):
        pytester.makepyfile(test_theirs=text)
        return pytester.runpytest_subprocess(*OPTIONS, *arguments)

    return run


@pytest.fixture(scope="module")
def real_cache():
    from gradcheck_harness.sources.releases import cache_folder

    return str(cache_folder())  # pytester moves the home folder


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    out = tmp_path_factory.mktemp("serial")
    verify(graph_source="1.13.0", chunks=1, device="cpu", jobs=1, out=out, **SMALL)
    return out


def assert_same_reports(folder, serial):
    assert list(verdicts(folder).items()) == list(verdicts(serial).items())
    assert read_csv(folder / "gradients.csv") == read_csv(serial / "gradients.csv")


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_a_grid_becomes_tests_and_one_set_of_reports(suite, pytester, serial, workers):
    outcome = suite(SUITE.format('graph_source="1.13"'), "--gradcheck-out=out", *workers)
    outcome.assert_outcomes(passed=5, failed=4)
    outcome.stdout.fnmatch_lines(
        ["*lost microbatch*", "*gradcheck verify --out * --device cpu --case c1-*"]
    )
    outcome.stdout.fnmatch_lines(["*fails exactly when*", "CPU engine*"])
    assert_same_reports(pytester.path / "out", serial)


def test_socket_workers_on_loopback(suite, pytester, serial):
    options = []
    with ExitStack() as stack:
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.kill)
            assert b"Accept loop" in server.stdout.readline()
            options += ["--tx", f"socket={address}//chdir={pytester.path}"]
        outcome = suite(
            SUITE.format('graph_source="1.13"'), "--dist=load", *options, "--gradcheck-out=out"
        )
    outcome.assert_outcomes(passed=5, failed=4)
    assert_same_reports(pytester.path / "out", serial)


def test_a_crash_fails_only_its_test_and_k_selects_by_id(suite, pytester):
    wrapped(pytester.path, before="if layers == 2: ctypes.string_at(0)")
    selection = "c1-m2 and graph_source:graph.py"
    outcome = suite(SUITE.format('graph_source="graph.py"'), "-k", selection, "--gradcheck-out=out")
    outcome.assert_outcomes(passed=2, failed=1, deselected=6)
    outcome.stdout.fnmatch_lines(["*SIGSEGV*"])
    outcome.stdout.no_fnmatch_line("*incomplete*")


def test_a_config_with_expectations(suite, pytester):
    pytester.makefile(
        ".toml", c='[[grid]]\nexpect = "fail"\nreason = "old"\ngraph_source = ["1.13", "2.1"]'
    )
    outcome = suite(SUITE.format('config="c.toml"'), "--gradcheck-set", "steps=1")
    outcome.assert_outcomes(xfailed=1, failed=1)


def test_nothing_checked_is_never_green(suite):
    assert suite(SUITE.format('recipe="delayed"')).ret == 3
    forgot = suite(SUITE.format("").replace("gradcheck_case.verify()", "pass"))
    forgot.assert_outcomes(failed=9)
    unused = suite(SUITE.format("").replace("(gradcheck_case)", "()"))
    unused.stdout.fnmatch_lines(["*must take `gradcheck_case`*"])


def test_the_banner_agrees_with_a_test_that_fails_outside_its_case(suite):
    text = SUITE.format("microbatches=1") + "    assert 'l2' not in gradcheck_case.id\n"
    outcome = suite(text, "--gradcheck-out=out")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["INCONCLUSIVE: 1 error, 2 pass"])


@pytest.mark.usefixtures("suite")
def test_sigterm_leaves_incomplete_reports_that_no_merge_completes(pytester, cli, serial):
    wrapped(pytester.path, before="if layers == 3: time.sleep(99)")
    pytester.makepyfile(test_theirs=SUITE.format('graph_source="graph.py", microbatches=1'))
    out = pytester.path / "out"
    command = [sys.executable, "-m", "pytest", *OPTIONS, "-n", "1", f"--gradcheck-out={out}"]
    with subprocess.Popen(command, cwd=pytester.path, stdout=subprocess.DEVNULL) as process:
        wait_for_lines(out / "journal.jsonl", 3, process)
        process.terminate()
    assert "1 of 3 cases did not run" in (out / "summary.md").read_text()
    assert "1 of 12 cases did not run" in cli("report", out, serial, "--out", "merged").out


def test_a_bad_grid_is_one_plain_error(suite):
    outcome = suite(SUITE.format("layer=2"))
    assert outcome.ret == 2
    outcome.stdout.fnmatch_lines(["gradcheck: unknown key 'layer'. Did you mean 'layers'?"])
    outcome.stdout.no_fnmatch_line("*config.py*")


def test_it_costs_nothing_where_it_is_unused(suite, pytester):
    text = """
    import sys
    def test_light():
        ours = sorted(name for name in sys.modules if name.startswith("gradcheck_harness"))
        assert ours == ["gradcheck_harness", "gradcheck_harness.pytest_plugin"]
        assert not {"torch", "pandas"} & set(sys.modules)
    """
    suite(text).assert_outcomes(passed=1)
    assert not (pytester.path / "reports").exists()


def test_the_example_suite_passes(suite):
    suite("", ROOT / "examples/test_own_suite.py", "-o", "gradcheck_out=").assert_outcomes(passed=4)
