"""The user's layers, through the library."""

import json

import pytest

import gradcheck_harness
from gradcheck_harness import UsageError, verify, verify_case

from ...data import layers
from ...helpers import LAYERS, ROOT, SMALL


def check(name, device="cpu", **axes):
    [case] = verify_case(model=f"{LAYERS}:{name}", device=device, **axes).cases.itertuples()
    return case


@pytest.mark.parametrize("name", ["Healthy", "Awkward", "Streams"])
def test_a_healthy_layer_passes(name, device):
    grads = ["set_to_none", "preallocated", "main_grad"]
    results = verify(
        model=f"{LAYERS}:{name}", chunks=2, microbatches=4, layers=2, grads=grads, device=device
    )
    assert list(results.cases.status) == ["pass"] * 3


@pytest.mark.parametrize("name", ["LossOnly", "Constants", "Annealed"])
def test_losses_constants_and_hooks_pass_and_still_show_a_defect(name, device):
    axes = {"model": f"{LAYERS}:{name}", "layers": 3, "hidden_size": 16, "device": device}
    healthy = verify(chunks=2, microbatches=2, reuse_buffers=[False, True], **axes)
    assert list(healthy.cases.status) == ["pass"] * 2
    weights = healthy.gradients.query("kind == 'param_grad' and step == 1").tensor
    assert weights[weights.str.endswith("linear.weight")].nunique() == 6
    assert verify_case(chunks=1, graph_source="1.13.0", **axes).exit_code == 1


def test_python_state_that_changes_between_steps_fails_at_the_next(device):
    case = check("AnnealedInPython", device)
    assert (case.status, "First wrong at step 3" in case.reason) == ("fail", True), case.reason


def test_a_keyword_that_is_no_tensor_must_be_constant():
    assert "make_kwargs gave scale another value" in check("VaryingConstant").reason


def test_an_own_layer_meets_the_defects_of_te():
    assert check("Streams", graph_source="1.13.0", outputs="single").status == "error"  # its None
    assert "lost microbatch" in check("Healthy", graph_source="1.13.0").reason


def test_reuse_scrambles_an_output_that_is_not_contiguous(device):
    assert check("Transposed", device).status == "pass"
    assert check("Transposed", device, reuse_buffers=True).status == "fail"


def test_reuse_overwrites_the_gradient_of_a_keyword(device):
    axes = {"chunks": 1, "microbatches": 1, "layers": [2, 3], "reuse_buffers": [False, True]}
    cases = verify(model="tests.data.kinds:TrainableKeyword", device=device, **axes).cases
    assert list(cases.status) == ["pass", "pass", "pass", "fail"]
    assert "the gradient of chunk1.layer3.gain.mb1" in cases.reason[3]


def test_a_hook_from_after_capture_runs_once(device):
    assert check("HookedLate", device).status == "pass"


@pytest.mark.parametrize("source", ["installed", "torch"])
def test_a_gradient_hook_from_before_capture_runs_twice(source, device):
    case = check("Hooked", device, graph_source=source, microbatches=1)
    assert (case.status, case.cause) == ("fail", "param_grad scaled")
    assert "linear.weight (scaled by a constant factor of 0.5;" in case.reason


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("HostRead", "error", ["Host read during capture at layers.py", ".max().item()"]),
        ("HostBranch", "error", ["Host read", "hidden.sum() > 0"]),
        ("HostList", "error", ["Host read", ".tolist()[0]"]),
        ("PythonCounter", "fail", ["frozen at capture", "layers.py:", "`self.calls` was"]),
        ("PythonBranch", "fail", ["control flow was frozen at capture", "layers.py:"]),
        ("AdvancedBuffer", "fail", ["norm.running_mean", "a buffer that warm-up advanced"]),
        ("Unrepeatable", "unstable", ["not repeatable", "--tolerance"]),
    ],
)
def test_each_usual_mistake_is_named(name, status, words, device):
    case = check(name, device, dtype="fp32")
    assert case.status == status
    assert all(word in case.reason for word in words), case.reason


@pytest.mark.parametrize("hidden_size", [32, 512])
@pytest.mark.parametrize(
    ("name", "on_a_gpu"),
    [
        ("ReplacedCache", ("fail", "non-finite")),
        ("ReplacedScratch", ("error", "that capture freed at layers.py:")),
    ],
)
def test_a_graph_that_uses_freed_memory_never_passes(name, on_a_gpu, hidden_size, device):
    status, words = on_a_gpu if device == "cuda" else ("error", "has since been freed")
    case = check(name, device, chunks=1, microbatches=1, layers=1, hidden_size=hidden_size)
    assert (case.status, words in case.reason) == (status, True), case.reason


def test_the_cpu_engine_tells_constants_from_freed_memory():
    assert check("HostConstants").status == "pass"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NoGradient", "proves nothing: every eager gradient is zero"),
        ("Overflows", "proves nothing: the eager run itself is not finite"),
        ("ReturnsText", "returned Tensor, str"),
        ("cached", "would share weights"),
        ("not_a_module", "must return a torch.nn.Module"),
    ],
)
def test_a_layer_that_cannot_be_judged_is_an_error(name, words):
    case = check(name)
    assert (case.status, words in case.reason) == ("error", True), case.reason


def test_a_tolerance_is_explicit_recorded_and_hides_no_defect(tmp_path):
    case = check("Unrepeatable", tolerance=1e-3, out=tmp_path)
    assert (case.status, case.tolerance, "tolerance:0.001" in case.case) == ("pass", 1e-3, True)
    assert 0 < case.rel_error < 1e-3
    assert "within the tolerance of 0.001" in (tmp_path / "summary.md").read_text()
    assert json.loads((tmp_path / "run.json").read_text())["model_files"]
    assert check("Unrepeatable", tolerance=1e-3, graph_source="1.13.0").status == "fail"


def test_a_factory_may_be_given_as_a_module_or_as_itself():
    assert verify_case(model="tests.data.layers:Healthy", device="cpu")
    assert verify_case(model=layers.Healthy, device="cpu")
    with pytest.raises(UsageError, match="top level of a file"):
        verify_case(model=lambda spec: None)


def test_a_failed_result_is_false_and_its_assertion_says_everything():
    results = verify(graph_source="1.13.0", chunks=1, device="cpu", **SMALL)
    assert not results
    with pytest.raises(AssertionError) as failure:
        results.assert_verified()
    wanted = [
        "4 fail",
        "CPU engine",
        "layers ≥ 2",
        "chunk1.layer1.weight",
        "lost microbatch",
        "--case",
    ]
    assert all(words in str(failure.value) for words in wanted)


def test_the_public_api():
    names = ["LayerSpec", "Results", "UsageError", "verify", "verify_case", "verify_training"]
    assert [
        getattr(gradcheck_harness, name).__name__ for name in gradcheck_harness.__all__
    ] == names
    with pytest.raises(UsageError, match="Did you mean 'layers'"):
        verify(layer=2)
    with pytest.raises(UsageError, match="2 cases, not one"):
        verify_case(layers=[1, 2])


@pytest.mark.parametrize("model", ["own_layer.py:block", "hf_decoder.py:decoder"])
def test_the_examples_pass(model, device):
    counts = {"chunks": 2, "microbatches": 4, "layers": 2, "dropout": [0, 0.1]}
    results = verify(model=ROOT / "examples" / model, device=device, jobs=1, **counts)
    assert list(results.cases.status) == ["pass", "pass"]


def test_a_layer_of_te_modules_passes_in_fp8_or_is_skipped_on_the_cpu(device):
    axes = {"recipe": ["none", "delayed", "current"], "weight_cache": [False, True], "chunks": 2}
    cases = verify(model=ROOT / "examples/te_layer.py:Block", device=device, **axes).cases
    assert set(cases.status) == {"pass" if device == "cuda" else "skipped"}


@pytest.mark.gpu
def test_a_checkpoint_frees_the_cached_weight_of_layer_norm_linear_too():
    axes = {"chunks": 1, "microbatches": 1, "layers": 1, "recipe": "current", "recompute": True}
    model = ROOT / "examples/te_layer.py:Block"
    cases = verify(model=model, weight_cache=[False, True], device="cuda", **axes).cases
    assert list(cases.status) == ["pass", "error"]
    assert "writes to freed memory" in cases.reason[1]


@pytest.mark.parametrize("indent", ["", "    "], ids=["global", "closure"])
def test_a_tensor_that_the_layer_changes_outside_itself_is_a_gap(indent, tmp_path):
    lines = ["calls = torch.zeros(1)", "def make(spec):"]
    start = "\n".join([lines[1], indent + lines[0]] if indent else lines)
    (path := tmp_path / "counting.py").write_text(f"""import torch
{start}
    class Counting(torch.nn.Linear):
        def forward(self, x):
            calls.add_(1)
            return super().forward(x)
    return Counting(spec.hidden_size, spec.hidden_size).to(spec.device, spec.dtype)
""")
    results = verify_case("c1-m1-l1", model=f"{path}:make", device="cpu", strict=True)
    assert (results.exit_code, "changes calls, which" in results.cases.reason[0]) == (3, True)
