"""In every form of YAML, a key is read, listed as not checked, or refused."""

import re
from pathlib import Path

import pytest

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.jobs.read import read_job

from ...helpers import LAUNCH_FILES

BRIDGE = "_target_: ConfigContainer\nmodel:\n  num_layers: 4\n"
EXPERIMENT = """
defaults: [_self_, {train: small}]
experiment:
  seed: 7
  task: {type: train, backend: megatron, entrypoint: train/train_gpt.py}
  runner: {nnodes: 2, nproc_per_node: 8}
  envs: {NVTE_FUSED_ATTN: 0}
action: run
train:
  model: {hidden_size: 64, swiglu: true}
"""
SMALL = """
system:
  precision: {bf16: true, fp16: false}
  checkpoint: {load: null}
model:
  num_layers: ${oc.env:DEPTH,4}
  hidden_size: 128
  seed: ${experiment.seed}
  optimizer: {clip_grad: 0.5}
data:
  seq_length: ${train.model.hidden_size}
"""
REFERENCES = [f"a{n + 1}: '" + f"${{train.system.a{n}}}" * 9 + "'" for n in range(12)]
MANIFEST = """
apiVersion: v1
kind: Service
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
spec:
  containers:
    - env: [{name: NVTE_FUSED_ATTN, value: "0"}, {name: WIDTH, value: "64"}]
      command: [torchrun, "--nnodes=${NODES}", --nproc_per_node=8]
      args: [pretrain_gpt.py, --num-layers=4, --hidden-size, $(WIDTH)]
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, **environment):
        Path("job.yaml").write_text(text)
        return read_job(Path("job.yaml"), environment)

    return read


def flags(text):
    return Job.from_text(text).flags


def test_every_section_of_a_flagscale_file_is_read():
    job = read_job(LAUNCH_FILES / "other_sections.yaml", {})
    expected = """--pipeline-model-parallel-size 2 --bf16 --num-layers 8 --hidden-size 512
        --num-attention-heads 8 --swiglu --disable-bias-linear --num-experts 8 --moe-grouped-gemm
        --untie-embeddings-and-output-weights"""
    assert (job.flags, job.unchecked) == (flags(expected), {})


def test_a_flagscale_experiment_is_merged_with_the_file_that_it_names(read):
    with pytest.raises(UsageError, match=r"line 2: the job depends on train/small\.yaml"):
        read(EXPERIMENT)
    Path("train").mkdir()
    Path("train/small.yaml").write_text(SMALL)
    job = read(EXPERIMENT)
    expected = "--bf16 --num-layers 4 --hidden-size 128 --swiglu --seed 7 --clip-grad 0.5"
    assert job.flags == flags(f"{expected} --seq-length 128")
    assert (job.world_size, job.environment) == (16, {"NVTE_FUSED_ATTN": "0"})
    assert (job.script, job.unchecked) == ("train_gpt.py", {})
    assert read(EXPERIMENT.replace("_self_, ", "")).flags["--seq-length"] == ("64",)


def test_a_kubernetes_manifest_is_read_by_its_command(read):
    job = read(MANIFEST, NODES="2")
    assert (job.flags, job.world_size) == (flags("--num-layers 4 --hidden-size 64"), 16)
    assert job.environment["NVTE_FUSED_ATTN"] == "0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{BRIDGE}  swiglu: true", "--swiglu"),
        (f"{BRIDGE}  attention_backend: {{_args_: [2]}}", "--attention-backend fused"),
        (f"{BRIDGE}dataset: {{eod_mask_loss: true, split_matrix: [[0, 1]]}}", "--eod-mask-loss"),
        (f"{BRIDGE}  params_dtype: {{_target_: torch.bfloat16}}", "--bf16"),
        (
            f"{BRIDGE}  hidden_size: 64\n  ffn_hidden_size: ${{model.hidden_size}}",
            "--hidden-size 64 --ffn-hidden-size 64",
        ),
        (
            f"{BRIDGE}rng: {{seed: 7}}\nscheduler: {{lr_decay_style: cosine}}",
            "--seed 7 --lr-decay-style cosine",
        ),
        ("ARGS: {num_layers: 4, kv_channels: false}\nMODEL_ARGS: --bf16", "--bf16"),
    ],
)
def test_a_setting_becomes_its_flag(read, text, expected):
    job = read(text)
    assert (job.flags, job.unchecked) == (flags(f"--num-layers 4 {expected}"), {})


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("MODEL_ARGS: {--num-layers: 4}\nEXTRA_ARGS: {--bf16: true}", "EXTRA_ARGS"),
        ("system: {}\nmodel: {num_layers: 4}\nprecision: {bf16: true}", "precision"),
        (f"{BRIDGE}peft: {{dim: 8}}", "peft"),
        (f"{BRIDGE}  experts: {{count: 8}}", "experts"),
        (f"{BRIDGE}  transformer_layer_spec: {{_target_: our.spec}}", "transformer_layer_spec"),
        (f"{BRIDGE}  activation_func: {{_target_: torch.tanh}}", "activation_func"),
    ],
)
def test_a_key_that_is_not_understood_is_listed(read, text, key):
    assert list(fit(read(text)).job.unchecked) == [key]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {precision: bf16}\nmodel: {num_layers: 4}", "`trainer` is not a section"),
        (f"{BRIDGE}mixed_precision: bf16_mixed", "line 4: this is not a section of settings"),
        (f"{BRIDGE}  pipeline_model_parallel_layout: [[decoder, other]]", "is not understood"),
        (f"{BRIDGE}  bf16: ${{oc.env:HALF}}", "Set HALF in the environment"),
        ("ARGS: {num_layers: 4, bf16: maybe}", "--bf16 is a switch"),
        ("ARGS: {num_layers: 4, hidden_size: '${times:2,64}'}", "depends on `${times:2,64}`"),
        ("ARGS: {num_layers: 4, hidden_size: !include width.yaml}", "has no plain value"),
        ("ARGS: {num_layers: 4}\n---\nARGS: {bf16: true}", "several documents"),
        ("system: {}\nmodel: {num_layers: '${train.model.num_layers}'}", "refers to itself"),
        (f"system: {{a0: text, {', '.join(REFERENCES)}}}", "references grow over the limit"),
        ("system: &a {b: *a}", "with its aliases written out"),
        ("experiment: {task: {backend: vllm}}", "does not train with Megatron"),
    ],
)
def test_what_cannot_be_read_is_refused(read, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        fit(read(text))


def test_without_a_hostfile_flagscale_uses_the_visible_gpus(read):
    Path("train").mkdir()
    Path("train/small.yaml").write_text(SMALL)
    text = EXPERIMENT.replace("NVTE_FUSED_ATTN: 0", "CUDA_VISIBLE_DEVICES: '0,1,2'")
    runner = "nnodes: 2, nproc_per_node: 8"
    assert read(text.replace(runner, "hostfile: null")).world_size == 3
    assert "--world-size N" in read(text.replace(runner, "hostfile: hosts")).unknown_ranks
