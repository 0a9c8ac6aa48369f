"""No secret is printed or stored."""

import sys
from pathlib import Path

import pytest

from gradcheck_harness.core import redaction
from gradcheck_harness.core.redaction import HIDDEN, redact

from .helpers import LAUNCH_FILES, ONE_CASE, ROOT, SMALL_FLAGS


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


def all_text(*runs):
    """Return what the commands printed, with the name and the content of each report."""
    files = [path for path in Path("reports").rglob("*") if path.is_file()]
    stored = [f"{path} {path.read_text()}" for path in files]
    return "\n".join([*(run.out + run.err for run in runs), *stored])


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=@@ python train.py",
        "train.py --wandb-api-key @@ --lr 1",
        "train.py --hub_token=@@",
        "AWS_SECRET_ACCESS_KEY='@@'",
        "+trainer.logger.apiKey=@@",
        "postgres://ada:@@@example.com/runs",
        '{"db_password": "@@"}',
        "Authorization: Bearer @@",
        "  wandb_api_key ............ @@",
    ],
)
def test_a_named_secret_is_hidden(text):
    assert redact(text.replace("@@", "s3cr3t-value", 1)) == text.replace("@@", HIDDEN, 1)


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer-type GPT2BPETokenizer --max-tokens 409600 --eos-token </s>",
        "--json-key content --token-file /etc/hf --calculate-per-token-loss",
        "1 pass: Compared the gradients",
        "sorted(names, key=len)",
        "https://example.com:8080/a@b",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_a_scripts_secrets_are_in_no_report_and_still_reach_the_script(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter-one")
    monkeypatch.setenv("NVTE_MY_TOKEN", "hunter-two")
    script = ROOT / "tests/data/scripts/overwrite_and_secrets.py"
    command = "DB=mysql://ada:hunter-three@example.com", sys.executable, script
    passed = cli("run", "--device=cpu", "--steps=3", "--", *command, "--hf-token", "hunter-four")
    assert passed.code == 0, passed
    assert f"logging in with {HIDDEN}" in all_text()

    Path("raises.py").write_text(
        "import os, sys\n"
        "assert sys.argv[2] == 'hunter' + '-five'\n"
        "os.environ['LATE_KEY'] = 'hunter' + '-six'\n"
        "raise ValueError(sys.argv[2] + ' ' + os.environ['LATE_KEY'])"
    )
    command = sys.executable, "raises.py", "--password", "hunter-five"
    failed = cli("run", "--device=cpu", "--out=reports/failed", "--", *command)
    assert f"ValueError: {HIDDEN} {HIDDEN}" in failed.out
    assert "hunter-" not in all_text(passed, failed)


def test_a_variable_of_tes_is_hidden_and_the_run_still_resumes(cli, monkeypatch):
    monkeypatch.setenv("NVTE_MY_TOKEN", "hunter-one")
    runs = [cli("verify", *SMALL_FLAGS, *ONE_CASE, *more) for more in ([], ["--resume"])]
    assert [run.code for run in runs] == [0, 0]
    assert "hunter-" not in all_text(*runs)


def test_a_launch_files_secrets_are_in_no_plan(cli):
    launch = LAUNCH_FILES / "secrets.sh"
    runs = [cli("megatron", launch, "--plan", *more) for more in ([], ["--json"])]
    assert [run.code for run in runs] == [0, 0]
    assert (HIDDEN in all_text(*runs), "placeholder" in all_text(*runs)) == (True, False)


def test_a_complaint_about_the_command_hides_its_secret(cli):
    finished = cli("run", "--hf-token=hunter-one", "--steps", "hunter-one", "true")
    assert (finished.code, "hunter-" in finished.err) == (2, False)
