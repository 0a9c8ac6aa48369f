"""Launch scripts as teams write them: wrappers, sourced files, schedulers and unknown values."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.workloads.megatron.jobs.bash import store
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.jobs.read import read_arguments, read_job

from ...helpers import LAUNCH_FILES

PROGRAM = "pretrain_gpt.py --num-layers 4"
LAUNCH = f"python {PROGRAM}"
NET = "--num-layers 8 --hidden-size 512 --num-attention-heads 8"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a script in an empty folder, beside further files, and checks that it can be fitted."""
    monkeypatch.chdir(tmp_path)

    def read(script, files=(), arguments=(), **environment):
        for name, text in {"job.sh": script, **dict(files)}.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        job = read_job(Path("job.sh"), environment, arguments)
        fit(replace(job, unknown_ranks=""))
        return job

    return read


def added(job):
    return " ".join(job.flags.words()).removeprefix("--num-layers 4").strip()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("slice_args.sh", "--num-layers 4 --fp32-residual-connection --bf16"),
        (
            "sourced_module.sh",
            f"NVTE_FUSED_ATTN=0 {NET} --seq-length 128 --micro-batch-size 1 --bf16 "
            "--fp8-format hybrid",
        ),
        (
            "wrapper.sh",
            f"TP=2 PP=2 {NET} --bf16 --tensor-model-parallel-size 2 --pipeline-model-parallel-size "
            "2 --swiglu --recompute-granularity selective --cuda-graph-impl transformer_engine",
        ),
        ("script_dir.sh", f"{NET} --bf16"),
        ("glob_word.sh", f"{NET} --num-experts 8 --moe-layer-freq [0]*1+[1]*7"),
        ("array_only.sh", NET),
    ],
)
def test_a_file_is_read_from_another_folder(tmp_path, monkeypatch, name, expected):
    monkeypatch.chdir(tmp_path)
    job, expected = read_job(LAUNCH_FILES / name, {}), Job.from_text(expected)
    assert (job.flags, job.environment, job.unchecked) == (expected.flags, expected.environment, {})


def test_a_short_slurm_option_gives_the_nodes():
    assert read_job(LAUNCH_FILES / "sbatch_N4.sh", {}).world_size == 32


SLURM = "#!/bin/bash\n#SBATCH --nodes=4 --ntasks-per-node=2 --gres=gpu:8\n"


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        (LAUNCH, None),
        (f"torchrun --nproc_per_node 8 {PROGRAM}", 8),
        (f"python -m torch.distributed.run --nnodes=2:2 --nproc-per-node=8 {PROGRAM}", 16),
        (f"torchrun --nnodes ${{WORLD_SIZE:-1}} --nproc-per-node 8 {PROGRAM}", 0),
        (f"torchrun --nproc-per-node $(nvidia-smi -L | wc -l) {PROGRAM}", 0),
        (f"export WORLD_SIZE=16; {LAUNCH}", 16),
        (f"mpirun -np 16 -x A=1 {LAUNCH}", 16),
        (f"{SLURM}srun {LAUNCH}", 8),
        (f"{SLURM}srun -N2 {LAUNCH}", 4),
        (f"{SLURM}true\n#SBATCH --nodes=8\nsrun bash -c '{LAUNCH}'", 8),
        (f"{SLURM}srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 8 {PROGRAM}", 32),
        (f"{SLURM}sbatch --dependency=singleton $0\nsrun {LAUNCH}", 8),
        (f"sbatch -N 16 <<END\n{SLURM}srun {LAUNCH}\nEND", 32),
        (f"sbatch -n 6 --wrap 'srun {LAUNCH}'", 6),
    ],
)
def test_the_launchers_give_the_number_of_ranks(read, script, ranks):
    job = read(script)
    assert (job.world_size, "--world-size N" in job.unknown_ranks) == (ranks or None, ranks == 0)


INNER = {"bin/inner.sh": f'{LAUNCH} --seed "${{SEED:-1}}" "$@"'}


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("SEED=2; bash bin/inner.sh --swiglu", "--seed 1 --swiglu"),
        ("export SEED=2; cd bin && exec ./inner.sh", "--seed 2"),
        ("set -a; SEED=2; nohup sh -x bin/inner.sh > log &", "--seed 2"),
        ("sbatch --export=ALL,SEED=3 $(dirname $0)/bin/inner.sh --bf16", "--seed 3 --bf16"),
        ("export SEED=2; docker run image bash bin/inner.sh", "--seed 1"),
        ("export SEED=2; docker run -e SEED image bash bin/inner.sh", "--seed 2"),
        ('export SEED=2; ssh -p 22 -f node "cd $PWD;" bash bin/inner.sh --bf16', "--seed 1 --bf16"),
        ("bash --login -aeo pipefail -c 'SEED=4; bin/inner.sh $1' name --bf16", "--seed 4 --bf16"),
        ("SEED=2; source bin/inner.sh --swiglu", "--seed 2 --swiglu"),
    ],
)
def test_a_called_script_gets_what_bash_would_give_it(read, script, flags):
    assert added(read(script, INNER)) == flags


@pytest.mark.parametrize(
    "script",
    [
        f"OUT=$(date +%F)/$(hostname); {LAUNCH} --save $OUT --load $1",
        f'[ -d "$SCRATCH/last" ] && A="--load $SCRATCH/last"; {LAUNCH} $A',
        f"{LAUNCH} ${{WANDB_API_KEY:+--wandb-project p}}",
        f'for f in data/*.bin; do D="$D 1 $f"; done; {LAUNCH} --data-path $D',
        f"[ -f data ] || {{ echo missing; exit 1; }}; {LAUNCH}",
        f'set -u; : "${{DATA:?}}"; {LAUNCH} --data-path "$DATA" --save "$OUT"',
        f"if [ $RANK = 0 ]; then {LAUNCH} --tensorboard-dir t; else {LAUNCH}; fi",
        f"while true; do {LAUNCH} && break; n=$((n + 1)); done",
        f"IFS=,; declare -i N; X=${{Y@Q}}; unset IFS; {LAUNCH}",
        f"{LAUNCH}\nexit\nthis is (not bash",
    ],
)
def test_an_unknown_that_cannot_affect_the_job_is_harmless(read, script):
    assert fit(read(script)).job.flags == fit(read(LAUNCH)).job.flags


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            f'[ -z "$SLURM_JOB_ID" ] || A=--swiglu; {LAUNCH} $A',
            "--swiglu depends on `$SLURM_JOB_ID`, which a scheduler or a launcher sets",
        ),
        (f"{LAUNCH} --global-batch-size $((NODES * 8))", "Set NODES in the environment"),
        (f"{LAUNCH} --hidden-size $((4096 / $TP))", "Set TP in the environment"),
        (f'bash -c "{LAUNCH} --hidden-size $WIDTH --bf16"', "Set WIDTH in the environment"),
        (f"set -u; {LAUNCH} $EXTRA", "the list of flags depends on `$EXTRA`, which is not set"),
        (f"{LAUNCH} --data-path a $(more_flags)", "the list of flags depends on `more_flags`"),
        (f"{LAUNCH} --of-a-fork $(more_flags)", "the list of flags depends on `more_flags`"),
        (f"[ $# -lt 2 ] && exit 1; {LAUNCH}", "ends at `exit 1`, before it starts Megatron"),
        (f"P=bf16; source modules/model.sh; {LAUNCH} --$P", "the missing file modules/model.sh"),
        (f"source env.sh; {LAUNCH} --hidden-size ${{H:-64}}", "for the job), or set H in"),
        (f"export NVTE_FUSED_ATTN=1; . $SITE/env.sh; {LAUNCH}", "Set SITE in the environment"),
        (f"D=a; . one.sh; . $D/two.sh; {LAUNCH} $MORE", "needs the missing file one.sh"),
        (f"H=$(width); {LAUNCH} --hidden-size $H", "Give its result with `-- H=VALUE`"),
        (f"bash other.sh {NET}", "needs the missing file other.sh"),
        (f"submit other.sh {NET}", "has no command with Megatron's flags"),
        (f"if [ -f x ]; then {LAUNCH}; else {LAUNCH} --bf16; fi", "depends on `[ -f x ]`"),
        (f"if [ -f x ]; then {LAUNCH}; else bash other.sh; fi", "the missing file other.sh"),
        (f"NET=({NET}); MORE=(--swiglu)", "keeps flags in MORE"),
        (
            f'case $1 in 7B) H=4096;; esac; {LAUNCH} --hidden-size "$H"',
            "depends on `$H`, which the script has not set by then. Give the arguments (--arg)",
        ),
    ],
)
def test_an_unknown_that_can_affect_the_job_is_refused(read, script, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(script)


def test_an_optional_variable_is_empty_and_the_plan_says_so(read):
    script = f'[ "$FP8" = 1 ] && A="--fp8-format hybrid"\n{LAUNCH} $A $EXTRA'
    job = read(script)
    assert added(job) == ""
    assert "$FP8 (job.sh, line 1)" in job.remarks[0]
    assert "$EXTRA (job.sh, line 2)" in job.remarks[0]
    assert added(read(script, FP8="1", EXTRA="--bf16")) == "--fp8-format hybrid --bf16"


@pytest.mark.parametrize(
    ("script", "unread"),
    [
        (f"source site.sh; H=64; {LAUNCH} --hidden-size $H", "source site.sh"),
        (f"H=64; . venv/bin/activate; {LAUNCH} --hidden-size $H", "source venv/bin/activate"),
        (
            f'H=64; eval "$(conda shell.bash hook)"; {LAUNCH} --hidden-size $H',
            "conda shell.bash hook",
        ),
        (f"srun ./bind.sh {LAUNCH} --hidden-size 64", "./bind.sh"),
    ],
)
def test_code_that_cannot_be_read_is_listed_even_if_no_flag_depends_on_it(read, script, unread):
    job = read(script)
    assert (added(job), list(job.unchecked)) == ("--hidden-size 64", [unread])


def test_only_a_variable_after_the_file_stands_in_for_an_unknown_value(read):
    job = read(
        f"N=2; GPUS=$(count); torchrun --nnodes $N --nproc-per-node $GPUS {PROGRAM}", GPUS="4"
    )
    assert (job.world_size, "`-- GPUS=VALUE`" in job.unknown_ranks) == (None, True)
    assert read_arguments(["job.sh", "GPUS=8", "N=3"], {}).world_size == 16


def test_a_file_that_is_here_is_read_whatever_its_name(read):
    job = read(f". venv/activate; {LAUNCH}", {"venv/activate": "export NVTE_FUSED_ATTN=0"})
    assert (job.environment, job.unchecked) == ({"NVTE_FUSED_ATTN": "0"}, {})


def test_a_long_script_takes_a_few_steps_for_each_line(read, monkeypatch):
    lines = (f"V{n}=$((V{n - 1} + 1)); [ -f x ] && LOG{n}=a; . ./part.sh" for n in range(1, 501))
    monkeypatch.setattr(store, "MAX_SHELL_STEPS", 500 * 8)
    job = read("\n".join(["V0=0", *lines, f"{LAUNCH} --seed $V500"]), {"part.sh": "X=1"})
    assert added(job) == "--seed 500"


@pytest.mark.parametrize(
    "script",
    [
        'A=(a); while :; do A+=("${A[@]}"); done',
        "A=a; while :; do A=${A//a/aaaaaaaa}; done",
        "echo {1..999}{1..999}{1..999}",
        "echo $(seq 99999999999)",
        "source job.sh",
        "bash job.sh; bash job.sh",
        "A=A; echo $((A))",
    ],
)
def test_a_script_that_grows_without_end_is_refused(read, monkeypatch, script):
    monkeypatch.setattr(store, "MAX_SHELL_STEPS", 2000)
    with pytest.raises(UsageError, match=r"job.sh, line 1: .*(limit of|calls itself)"):
        read(f"{script}; {LAUNCH}")


def test_a_file_that_a_substitution_reads_gives_its_words_or_is_unknown(read):
    script = f"TP=$(<tp.txt); {LAUNCH} --tensor-model-parallel-size ${{TP:-1}} $(< more.txt)"
    job = read(script, {"tp.txt": "4\n", "more.txt": "--swiglu\n"})
    assert added(job) == "--tensor-model-parallel-size 4 --swiglu"
    with pytest.raises(UsageError, match="line 1: the list of flags depends on"):
        read(f"{LAUNCH} $(<absent.txt)")


@pytest.mark.parametrize("launcher", ["echo --swiglu | xargs", "srun -n 1 xargs -a flags.txt"])
def test_a_launcher_that_adds_arguments_is_refused(read, launcher):
    with pytest.raises(UsageError, match=r"line 1: .* adds arguments to the job"):
        read(f"{launcher} {LAUNCH}")


@pytest.mark.parametrize(
    ("launcher", "listed"), [("docker run --env-file my.env image", "--env-file"), ("pin", "pin")]
)
def test_a_launcher_that_may_change_the_job_is_listed(read, launcher, listed):
    assert list(read(f"{launcher} {LAUNCH}").unchecked) == [listed]


def test_a_variable_from_a_launchers_file_is_not_taken_to_be_empty(read):
    with pytest.raises(UsageError, match="depends on `--env-file`"):
        read(f"docker run --env-file my.env image bash -c '{LAUNCH} $MORE'")


@pytest.mark.parametrize(("value", "flags"), [("", ""), ("--swiglu", "--swiglu")])
def test_the_user_can_give_a_variable_that_an_unknown_condition_sets(read, value, flags):
    with pytest.raises(UsageError, match="`-- MLP=VALUE`"):
        read(f"if probe; then MLP=--swiglu; fi; {LAUNCH} $MLP")
    assert added(read_arguments(["job.sh", f"MLP={value}"], {})) == flags
