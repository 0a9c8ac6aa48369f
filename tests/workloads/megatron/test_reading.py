"""One job in every form, and the answers of `gradcheck megatron --plan` to launch files."""

import json
import re
import sys

import pytest

from gradcheck_harness.workloads.megatron.jobs.dropped import own_flags
from gradcheck_harness.workloads.megatron.jobs.job import parse_flags

from ...helpers import LAUNCH_FILES, run

FORMS = ["arrays.sh", "strings.sh", "model_args.yaml", "args.yaml", "bridge.yaml", "run.txt"]
FITTED = """
    --num-layers 8 --hidden-size 256 --num-attention-heads 4 --kv-channels 128 --seq-length 128
    --max-position-embeddings 128 --swiglu --bf16 --num-experts 4 --moe-router-topk 2
    --moe-layer-freq [0,1,1,1,1,1,1,1] --moe-router-load-balancing-type seq_aux_loss
    --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2
    --expert-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 12
    --cuda-graph-impl transformer_engine --cuda-graph-modules attn moe_router
    --cuda-graph-warmup-steps 2 --eval-iters 0 --eval-interval 5
"""
OF_THE_HARNESS = re.compile(r".*\b(lr|weight-decay|check)\b.*")
LAUNCH = "python pretrain_gpt.py --num-layers 4"


def plan(cli, *arguments):
    finished = cli("megatron", "--plan", "--json", *arguments)
    assert finished.code == 0, finished
    return json.loads(finished.out)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_job(cli, tmp_path, name):
    made = plan(cli, LAUNCH_FILES / name)
    own = own_flags(parse_flags(made["flags"]))
    own.remove(*filter(OF_THE_HARNESS.fullmatch, list(own)))
    assert own == parse_flags(FITTED.split())
    assert (made["ranks"], made["unchecked"]) == (4, {})
    assert made["changed"]["--num-layers"] == ["32", "8"]
    has_variables = name not in ("bridge.yaml", "run.txt")
    assert made["environment"].get("NVTE_FUSED_ATTN") == ("1" if has_variables else None)
    assert "WANDB_MODE" not in made["environment"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMS)
def test_a_file_from_windows_gives_the_same_plan(cli, tmp_path, name, encoding):
    text = (LAUNCH_FILES / name).read_text(encoding="utf-8").replace("\n", "\r\n")
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert plan(cli, name) == plan(cli, LAUNCH_FILES / name)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"\nTP=$1\n{LAUNCH} --tensor-model-parallel-size $TP", "line 2: --tensor-model-parallel"),
        (f"{LAUNCH} --hidden-size $WIDTH_OF_IT", "Set WIDTH_OF_IT in the environment"),
        (f"{LAUNCH} --hidden-size $(touch ran.txt)", "`-- --hidden-size VALUE`"),
        (f"[ -f x ] && A=--swiglu\n{LAUNCH} $A", "line 1: --swiglu depends on `[ -f x ]`"),
        (f"{LAUNCH} $(cat flags)", "the list of flags depends on `cat flags`"),
        (f"export NVTE_FUSED_ATTN=$(cat x)\n{LAUNCH}", "`-- NVTE_FUSED_ATTN=VALUE`"),
        (f"{LAUNCH} \\ \n --swiglu", "line 2: --swiglu begins a command of its own"),
        (f'{LAUNCH} --split "9,1', "cannot be read as bash"),
        (f"{LAUNCH} \u2013swiglu", "two plain hyphens"),
        (f"{LAUNCH}\n{LAUNCH} --swiglu", "Check one job at a time"),
        (f"f() {{ f; }}; f; {LAUNCH}", "calls itself"),
        (f"for n in {{1..99999999}}; do :; done; {LAUNCH}", "limit of 50,000 steps"),
        (f"{LAUNCH} --hidden-size wide", "takes a whole number"),
        (f"{LAUNCH} --pipeline-model-parallel-size 3", "Megatron would refuse this job too"),
        ("echo hello", "has no command with Megatron's flags"),
        ("MODEL_ARGS:\n\t--num-layers: 4", "line 2: this is not valid YAML"),
        ("ARGS:\n  num_layers: !!python/object/apply:os.system [touch ran.txt]", "num-layers"),
    ],
)
def test_what_cannot_be_known_is_named_with_its_fix(cli, tmp_path, script, words):
    (tmp_path / "job").write_text(script, encoding="utf-8")
    finished = cli("megatron", "job", "--plan")
    assert (finished.code, words in finished.err) == (2, True), finished.err
    assert [path.name for path in tmp_path.iterdir()] == ["job"]


def test_flags_and_variables_after_the_file_supply_what_it_lacks(cli, tmp_path):
    lines = "DATA=<your path>", "OUT=${DATA:$N+1}", f"{LAUNCH} --hidden-size $1 --seq-length $SEQ"
    (tmp_path / "a.sh").write_text("\n".join(lines) + " --data-path $DATA --enable-cuda-graph")
    given = "--hidden-size", "64", "SEQ=16", "--cuda-graph-impl", "full_iteration"
    flags = parse_flags(plan(cli, "a.sh", "--", *given)["flags"])
    assert (flags["--hidden-size"], flags["--seq-length"]) == (("64",), ("16",))
    assert flags.keys().isdisjoint(("--data-path", "--enable-cuda-graph"))


def test_a_pasted_command_and_bare_flags_are_jobs_too(cli):
    flags = "--num-layers", "32", "--swiglu"
    command = "torchrun", "--nproc_per_node=1", "pretrain_gpt.py"
    assert plan(cli, "--", *command, *flags) == plan(cli, "--", *flags)


def test_a_plan_imports_neither_torch_nor_megatron():
    code = (
        "import sys; sys.modules.update(torch=None, megatron=None, transformer_engine=None)\n"
        "from gradcheck_harness.cli import main; main()"
    )
    finished = run(sys.executable, "-c", code, "megatron", LAUNCH_FILES / "arrays.sh", "--plan")
    assert finished.code == 0, finished
    assert "Fitted to 4 ranks (pipeline 2, expert 2, data 2), 8 layers" in finished.out


@pytest.mark.parametrize("variable", ["API_KEY", "HF_TOKEN", "CLIENT_SECRET", "DB_PASSWORD"])
@pytest.mark.parametrize(
    "text", [f"{LAUNCH} --normalization $NAME", "ARGS:\n  num_layers: 4\n  normalization: ${NAME}"]
)
def test_no_form_takes_a_secret_from_the_environment(cli, tmp_path, monkeypatch, text, variable):
    monkeypatch.setenv(variable, "hush")
    (tmp_path / "job").write_text(text.replace("NAME", variable))
    finished = cli("megatron", "job", "--plan")
    assert (finished.code, "hush" in finished.out + finished.err) == (2, False), finished
    assert "in the environment" not in finished.err  # which would not help


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("overrides_only.yaml", "holds no model"),
        ("recipe.py", "config.to_yaml('job.yaml')"),
        ("growing_argument.sh", "line 1: a value grows over the limit"),
        ("nested_anchors.yaml", "with its aliases written out, this is over the limit"),
        ("positional.sh", "depends on `$1`, which was not given. Give each of the script's"),
    ],
)
def test_a_file_that_holds_no_whole_job_is_refused(cli, name, words):
    finished = cli("megatron", LAUNCH_FILES / name, "--plan")
    assert (finished.code, words in " ".join(finished.err.split())) == (2, True), finished.err


def test_arg_gives_a_script_its_arguments(cli):
    made = plan(cli, LAUNCH_FILES / "positional.sh", "--arg", "8", "--arg", "fp8")
    assert parse_flags(made["flags"])["--fp8-format"] == ("hybrid",)
    assert made["changed"]["--num-layers"][0] == "8"
    finished = cli("megatron", LAUNCH_FILES / "args.yaml", "--plan", "--arg", "8")
    assert (finished.code, "Remove --arg" in finished.err) == (2, True), finished.err
