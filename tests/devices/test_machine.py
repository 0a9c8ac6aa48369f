"""Engine choice and `gradcheck doctor`, on machines faked with a folder on the PATH."""

import os

import pytest
import torch

from gradcheck_harness.devices import machine

from ..helpers import COMMAND, ONE_CASE, environment, run

SMI = "0, GPU-aa, NVIDIA H100, 80000\n1, GPU-bb, NVIDIA H200, [N/A]"
SYMBOL = (
    "OSError: libtransformer_engine.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"
)


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{SMI}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["H100", "H200"]),
        ("1", ["H200"]),
        ("GPU-b,0", ["H200", "H100"]),
        ("", []),
        ("-1,0", []),
    ],
)
def test_visible_gpus(fake_gpus, monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name.split()[1] for gpu in machine.visible_gpus()] == names


def test_unlike_gpus_are_numbered_as_cuda_numbers_them(fake_gpus, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert [gpu.id for gpu in machine.visible_gpus()] == ["GPU-aa", "GPU-bb"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(machine, "_uuids_by_cuda", lambda: "GPU-bb")
    assert [(gpu.id, gpu.name) for gpu in machine.visible_gpus()] == [("GPU-bb", "NVIDIA H200")]


@pytest.mark.gpu
def test_cuda_and_the_driver_name_a_gpu_alike():
    assert (
        machine._uuids_by_cuda().partition(",")[0] in run("nvidia-smi", "-L").out.split("UUID")[1]
    )


@pytest.mark.gpu
def test_workers_fork_where_nvml_cannot_count(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'server' in ' '.join(sys.orig_argv):\n"
        "    import torch\n    torch.cuda._device_count_nvml = lambda: -1\n"
    )
    finished = run(
        *COMMAND, "verify", *ONE_CASE, cwd=tmp_path, env=environment(PYTHONPATH=tmp_path)
    )
    assert (finished.code, "CUDA engine" in finished.out) == (0, True), finished


def test_a_gpu_without_working_te_stops_the_run(fake_gpus, tmp_path):
    # Makes torch see the GPU, and TE's import fail as it does beside an old cuBLAS.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'auto' in sys.orig_argv:\n"
        "    import torch\n    torch.cuda.is_available = lambda: True\n"
    )
    (package := tmp_path / "transformer_engine").mkdir()
    (package / "__init__.py").write_text(f"raise OSError({SYMBOL!r})")
    flags = (*ONE_CASE, "--graph-source", "2.21.0")
    finished = run(*COMMAND, "verify", *flags, cwd=tmp_path, env=environment(PYTHONPATH=tmp_path))
    assert finished.code == 2
    wanted = ["a GPU is present (NVIDIA H100)", "undefined symbol", "newer cuBLAS", "--device cpu"]
    assert all(words in finished.err for words in wanted), finished.err


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_a_gpu_hidden_by_a_cpu_torch_stops_the_run(fake_gpus, cli):
    finished = cli("verify", *ONE_CASE)
    assert (finished.code, "Install a CUDA build of torch" in finished.err) == (2, True)


def test_cuda_without_a_gpu_is_refused(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs an NVIDIA GPU" in cli("verify", "--device", "cuda").err


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        ({}, "ModuleNotFoundError", "is not installed"),
        ({"": "2.21.0"}, "Found empty `transformer-engine` meta package", "Only the bare"),
        (
            {"": "2.21.0", "-cu13": "2.20.2", "-torch": "2.21.0"},
            "AssertionError",
            "differ in version",
        ),
        ({"": "2.21.0", "-cu13": "2.21.0"}, "FileNotFoundError", "extension is missing"),
        ({"": "2.21.0", "-cu13": "2.21.0", "-torch": "2.21.0"}, SYMBOL, "newer cuBLAS"),
        (
            {"": "2.21.0", "-cu13": "2.21.0", "-torch": "2.21.0"},
            "undefined symbol: _ZN3c10",
            "another torch",
        ),
    ],
)
def test_each_installation_fault_gets_its_fix(parts, error, words):
    fault = machine.installation_fault(
        {f"transformer-engine{k}": v for k, v in parts.items()}, error
    )
    assert words in fault
    assert "`pip install" in fault


def test_doctor_reports_what_it_tried(cli, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finished = cli("doctor")
    works = {line[4:23].strip(): line.startswith("ok") for line in finished.out.splitlines()}
    assert (finished.code, works["gradcheck verify"]) == (0, True)
    assert (
        works["GPU"] == works["recipe delayed"] == works["attention unfused"] == (device == "cuda")
    )
    assert f"{device.upper()} engine" in finished.out
