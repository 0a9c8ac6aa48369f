"""Input as people type it, and input that is wrong."""

import json
import sys

import pytest

from gradcheck_harness.core.config import load_plan

from ..helpers import COMMAND, LAYERS, ONE_CASE, SMALL_FLAGS, environment, run

CLEAN = """[[grid]]
microbatches = [1, 2, 4]
layers = [1, 2, 3, 4]
chunks = [2]
dtype = ["bf16"]
reuse_buffers = [true]
graph_source = ["1.13.0", "2.10.0"]
"""


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        f"# café\n{CLEAN}".encode("cp1252"),
        *(
            CLEAN.replace(clean, messy).encode()
            for clean, messy in [
                ("[2]", "2"),
                (" = ", " =\u00a0"),
                ("[2]", '"2"'),
                ("[2]", "2.0"),
                ('["bf16"]', '"BF16"'),
                ("bf16", "bfloat16"),
                ("bf16", "torch.bfloat16"),
                ("reuse_buffers", "reuse-buffers"),
                ("[true]", '"Yes"'),
                ("[1, 2, 4]", '"1, 2, 4"'),
                ("[1, 2, 4]", "[1, 2, 2, 4]"),
                ("[1, 2, 3, 4]", '"1-4"'),
                ("1.13.0", "v1.13"),
                ('"2.10.0"', "2.10"),
                ("[[grid]]", "[grid]"),
            ]
        ),
    ],
)
def test_a_messy_config_gives_the_clean_result(cli, tmp_path, typed):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "typed.toml").write_bytes(typed)
    clean = cli("list", "clean.toml", "--json")
    assert len(json.loads(clean.out)) == 24
    assert cli("list", "typed.toml", "--json") == clean


@pytest.mark.parametrize(
    "text", ["é", "Größe ≥ 2", "層", "a “quoted” € word", "ä" * 300, "羔辰枷诲" * 9]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_survives_its_encoding(tmp_path, text, encoding):
    saved = f'[[grid]]\nexpect = "fail"\nreason = "{text}"\n'.encode(encoding, "replace")
    (config := tmp_path / "c.toml").write_bytes(saved)
    assert f'"{load_plan(config, {})[0].expected.reason}"' in saved.decode(encoding)


def test_flags_as_people_type_them(cli):
    clean = cli("list", "--reuse-buffers", "true", "--layers", "1,2")
    assert cli("list", "--reuse_buffers", "--layers=1-2") == clean
    assert cli("list", "--layers", "1", "--layers", "[2]", "--reuse-buffers") == clean


def test_paths_in_a_config_are_relative_to_it(cli, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.toml").write_text('[[grid]]\nmodel = "m.py:f"\ngraph_source = "../g.py"')
    assert cli("list", "sub/c.toml").out == "c2-m2-l2-graph_source:g.py-model:sub/m.py:f\n"


def test_list_gives_each_axis_and_the_order(cli):
    [row] = json.loads(cli("list", "--json", *ONE_CASE).out)
    assert (row["case"], row["order"], row["group_size"]) == ("c1-m2-l2", [1, 1, -1, -1], 2)


BILLION = '[[grid]]\nseed = "1-1000"\nsteps = "1-1000"\nseq_len = "1-1000"'


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "c.toml has no grid"),
        ("[[grid]]\nchunks = []", "c.toml, grid 1: chunks: no values, so the grid is empty"),
        (
            "[[grid]]\n[[grid]]\nlayer = 2",
            "c.toml, grid 2: unknown key 'layer'. Did you mean 'layers'",
        ),
        (
            '[[grid]]\ndtype = "bf61"',
            "c.toml, grid 1: dtype: unknown value 'bf61'. Did you mean 'bf16'",
        ),
        ("chunks = 2", "Put it under a [[grid]] line"),
        ("[[grid]]\ndtype = bf16", "not valid TOML: Invalid value (at line 2"),
        ("[[grid]]\nchunks = true", "'True' is not a whole number"),
        ("[[grid]]\nchunks = {a = 1}", "neither a value nor a list"),
        ("[[grid]]\nchunks = " + "[" * 5000, "not valid TOML"),
        ("[[grid]]\ndropout = nan", "out of range"),
        ("[[grid]]\npp_rank = [0, 2]", "impossible schedule: pp_rank 2"),
        ("[[grid]]\norder = [1, -1, -1]", "entry 3 (-1) needs an earlier 1"),
        ("[[grid]]\norder = [1, 1, -1]", "Every microbatch must make every pass"),
        ("[[grid]]\norder = [1, 1, -1, -1, -1.5, -1.5]", "Move the weight gradient earlier"),
        ("[[grid]]\norder = [1, -1]\nchunks = 2", "the order implies chunks = 1"),
        ('[[grid]]\nchunks = 2\nlayers = [1, "1+2+3"]', "describes 3 chunks"),
        ('[[grid]]\nexpect = "fail"', "needs a reason"),
        ('[[grid]]\ncause = "lost"', 'cause needs expect = "fail"'),
        ('[[grid]]\nexpect = "fail"\nreason = "x"\ncause = "lsot"', "Did you mean 'lost'"),
        ('[[grid]]\n[[grid]]\nexpect = "fail"\nreason = "x"', "to pass in another"),
        ("[[grid]]\nexclude = [{chunks = 2}]", "the grid is empty"),
        ("[[grid]]\npp_size = 2\npp-size = 4", "given twice"),
        (BILLION, "1,000,000,000 cases are over the limit"),
        (BILLION + '\ncoverage = "pairwise"', "combinations to cover are over the limit"),
        ('[[grid]]\nseed = "0-1000000000"', "over the limit"),
        ("[[grid]]\nchunks = 999\nmicrobatches = 999", "graphs (chunks × layers × microbatches)"),
        ("[[grid]]\nhidden_size = 65536", "numbers is over the limit"),
        ("#" * 1_000_001, "bytes for a config"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_exits_2_with_its_cause(cli, tmp_path, config, message):
    (tmp_path / "c.toml").write_text(config)
    finished = cli("verify", "c.toml")
    assert finished.code == 2
    assert message in finished.err
    assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "absent.toml"], "cannot read the config absent.toml"),
        (["verify", "--chunk", "2"], "--chunks"),
        (["verify", "--chunks", ""], "--chunks: no values"),
        (["verify", "--chunks", "0"], "--chunks: 0 is out of range"),
        (["verify", "--heads", "3"], "does not divide into 3 heads"),
        (["verify", "--device", "gpu"], "unknown device 'gpu'. Choose from auto, cuda, cpu."),
        (["verify", "--jobs", "0"], "jobs is 0"),
        (["verify", "--timeout", "nan"], "timeout is nan"),
        (["verify", "--shard", "0/3"], "I from 1 to N"),
        (["verify", "--shard", "1/28"], "leave some empty"),
        (["verify", "--case", "oops"], "not a case id"),
        (["verify", "--case", "c1-m1-l1-sed:1"], "Did you mean 'seed'"),
        (["verify", "--graph-source", "instaled"], "Did you mean 'installed'"),
        (["verify", "--graph-source", "1.7.0"], "none exists before 1.9.0.post1. Use a checkout"),
        (["verify", "--graph-source", "."], "there is no file"),
        (["verify", "--graph-source", LAYERS], "has no make_graphed_callables"),
        (["verify", "--graph-source", "/bin/sh"], "not valid Python"),
        (["verify", "--model", "transfomer"], "Did you mean 'transformer'"),
        (["verify", *SMALL_FLAGS[:2], "--model", "absent.py:f"], "absent.py does not exist"),
        (["verify", *SMALL_FLAGS[:2], "--model", "absent:f"], "No module named 'absent'"),
        (["verify", *SMALL_FLAGS[:2], "--model", f"{LAYERS}:Helthy"], "Did you mean 'Healthy'"),
        (["verify", "--out", LAYERS], "cannot write to"),
        (["report", "absent"], "holds neither journal.jsonl nor run.json"),
        (["shrink", "--case", "c1-m1-l1", "--seed", "1,2"], "make 2 cases"),
        (["bisect", "--case", "c1-m1-l1", "--checkout", "."], "git log failed"),
        (["hunt", "--seconds", "0"], "above 0"),
        (["hunt", "--schedule", "shared", "--reuse-buffers"], "no legal case"),
    ],
)
def test_bad_flags_exit_2_with_their_cause(cli, arguments, message):
    finished = cli(*arguments)
    assert finished.code == 2
    assert message in finished.err


def test_comparing_nothing_never_exits_0(cli, tmp_path):
    finished = cli("verify", *SMALL_FLAGS, "--recipe", "delayed")
    assert finished.code == 3
    assert "27 skipped; nothing was compared" in finished.out
    assert 'errors="1"' in (tmp_path / "reports/latest/junit.xml").read_text()


def test_a_release_that_cannot_be_fetched_says_where_to_put_it(tmp_path):
    offline = environment(PIP_NO_INDEX="1", GRADCHECK_CACHE=str(tmp_path / "wheels"))
    finished = run(*COMMAND, "verify", "--graph-source", "1.13", cwd=tmp_path, env=offline)
    assert finished.code == 2
    assert f"put its wheel in {tmp_path / 'wheels'}" in finished.err


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["verify", "--help"]])
def test_quick_commands_import_nothing_heavy(arguments):
    finished = run(sys.executable, "-X", "importtime", *COMMAND[1:], *arguments)
    imported = {line.rpartition("|")[2].strip() for line in finished.err.splitlines()}
    assert finished.code == 0
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "jinja2", "pytest"}
