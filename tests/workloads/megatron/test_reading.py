"""One job in every form, and bash as bash reads it."""

import json
import shlex
import subprocess
import sys

import pytest

from gradcheck_harness.workloads.megatron.jobs.job import parse_flags
from gradcheck_harness.workloads.megatron.jobs.read import read_job

from ...helpers import ROOT, run

FILES = ROOT / "tests/data/launch"
FORMS = ["arrays.sh", "strings.sh", "model_args.yaml", "args.yaml", "bridge.yaml", "run.txt"]
FITTED = """
    --num-layers 8 --hidden-size 256 --num-attention-heads 4 --kv-channels 128 --seq-length 128
    --max-position-embeddings 128 --swiglu --bf16 --num-experts 4 --moe-router-topk 2
    --moe-layer-freq [0,1,1,1,1,1,1,1] --moe-router-load-balancing-type seq_aux_loss
    --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2
    --expert-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 12
    --cuda-graph-impl transformer_engine --cuda-graph-modules attn moe_router
    --cuda-graph-warmup-steps 2 --eval-iters 0 --eval-interval 5 --train-iters 5 --lr 1e-3
    --lr-decay-style constant --tokenizer-type NullTokenizer --vocab-size 1024 --num-workers 0
    --log-interval 1 --rerun-mode disabled --mock-data --no-one-logger
    --no-check-for-nan-in-loss-and-grad --te-rng-tracker
"""
LAUNCH = "python pretrain_gpt.py --num-layers 4"


def plan(cli, *arguments):
    finished = cli("megatron", "--plan", "--json", *arguments)
    assert finished.code == 0, finished
    return json.loads(finished.out)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_job(cli, tmp_path, name):
    made = plan(cli, FILES / name)
    assert parse_flags(made["flags"]) == parse_flags(FITTED.split())
    assert (made["ranks"], made["unchecked"]) == (4, {})
    assert made["changed"]["--num-layers"] == ["32", "8"]
    has_variables = name not in ("bridge.yaml", "run.txt")
    assert made["environment"].get("NVTE_FUSED_ATTN") == ("1" if has_variables else None)
    assert "WANDB_MODE" not in made["environment"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMS)
def test_a_file_from_windows_gives_the_same_plan(cli, tmp_path, name, encoding):
    text = (FILES / name).read_text(encoding="utf-8").replace("\n", "\r\n")
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert plan(cli, name) == plan(cli, FILES / name)


@pytest.mark.parametrize(
    "script",
    [
        'A="--seed 1"; A+=" --lr 2"; B=($A "--split" \'9,1\'); run "${B[@]}" --x${#B[@]}',
        "X=7; run --seed $((X > 5 ? X ** 2 % 10 : -1)) --lr $[X*2] --a $(expr $X + 1)",
        'N=abc.tar.gz; run --a ${N%%.*} --b ${N#*.} --c ${N/a/x} --d "${N^^}" --e ${N:1:2}',
        "E=; run --a ${E:-x} --b y${E-x} --c ${U:=z} $U --d ${U:+w} ${E:+--never}",
        'for n in 1 2 {3..4}; do A="$A --a$n"; [ $n = 3 ] && break; done; run $A',
        "n=0; while (( n < 3 )); do n=$((n+1)); A+=(--a$n $n); done; run ${A[@]:2}",
        "f() { local X=$1; shift; run --a $X \"$@\"; }; X=1; f 2 --b 'c d'",
        "declare -A T=([s]=1 [l]=2); K=l; V=K; run --a ${T[$K]} --b ${!V}",
        'M=h; if [[ $M == a* ]]; then X=1; elif [ -n "$M" -a 1 -lt 2 ]; then X=2; fi; run --a $X',
        "M=b; case $M in a) X=1;; b|c) X=2;; *) X=3;; esac; (X=9); run --a $X",
        "A=$(cat <<END\n--a 1\n--b $((1+1))\nEND\n); run $A",
        "C=\"run --a 'x y' --b\"; eval $C 2",
        "run --a 1 \\\n  `# a comment` \\\n  --b a\\ b 2>&1",
    ],
)
def test_bash_gives_the_same_words(tmp_path, script):
    (path := tmp_path / "train.sh").write_text(f'run() {{ {LAUNCH} "$@"; }}\n{script}\n')
    printer = f'python() {{ shift; printf "%s\\0" "$@"; }}; . {shlex.quote(str(path))}'
    words = subprocess.check_output(["bash", "-c", printer], env={}, text=True).split("\0")
    assert read_job(path, {}).flags == parse_flags(words)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"\nTP=$1\n{LAUNCH} --tensor-model-parallel-size $TP", "line 2: --tensor-model-parallel"),
        (f"{LAUNCH} --hidden-size $WIDTH_OF_IT", "Set WIDTH_OF_IT in the environment"),
        (f"{LAUNCH} --hidden-size $(touch ran.txt)", "`-- --hidden-size VALUE`"),
        (f"[ -f x ] && A=--swiglu\n{LAUNCH} $A", "line 1: --swiglu depends on `[ -f x ]`"),
        (f"{LAUNCH} $EXTRA_OF_MINE", "the list of flags depends on `$EXTRA_OF_MINE`"),
        (f"export NVTE_FUSED_ATTN=$(cat x)\n{LAUNCH}", "`-- NVTE_FUSED_ATTN=VALUE`"),
        (f"{LAUNCH} \\ \n --swiglu", "line 2: --swiglu begins a command of its own"),
        (f'{LAUNCH} --split "9,1', "cannot be read as bash"),
        (f"{LAUNCH} \u2013swiglu", "two plain hyphens"),
        (f"{LAUNCH}\n{LAUNCH} --swiglu", "Check one job at a time"),
        (f"f() {{ f; }}; f; {LAUNCH}", "calls itself"),
        (f"while true; do n=$((n+1)); done; {LAUNCH}", "limit of 20,000 steps"),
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
    finished = run(sys.executable, "-c", code, "megatron", FILES / "arrays.sh", "--plan")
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
