"""The generated scripts: on a GPU as they are, and on the CPU against a stand-in for TE."""

import ast
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradcheck_harness.cases.config import load_plan
from gradcheck_harness.cases.ids import case_id, parse_id
from gradcheck_harness.cases.rules import make_case
from gradcheck_harness.engines.cpu import CpuEngine
from gradcheck_harness.engines.sources import resolve
from gradcheck_harness.explain import repro
from gradcheck_harness.explain.draw import random_cases
from gradcheck_harness.results import FREED_MEMORY, CaseResult
from gradcheck_harness.stacks.spec import layer_specs
from gradcheck_harness.sweep.pool import Pool

from .helpers import LAYERS, ROOT, run


def test_scripts_are_short_and_import_only_torch_and_te():
    source = resolve("installed")
    for case in islice(random_cases(2, {}), 200):
        text = repro.script(case, source)
        nodes = list(ast.walk(ast.parse(text)))
        imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
        assert {name.partition(".")[0] for name in imported} == {
            "os",
            "torch",
            "transformer_engine",
        }
        assert len(text.splitlines()) <= 100, case_id(case)


def test_only_a_script_for_freed_memory_claims_memory_and_it_stays_short():
    source, failure = resolve("installed"), CaseResult("", "error", cause=FREED_MEMORY)
    case = parse_id("c1-m1-l1-recipe:delayed-weight_cache:true-recompute:true-grads:main_grad")
    text = repro.script(case, source, failure)
    assert "list(claim_free_memory())" in ast.unparse(ast.parse(text))
    assert len(text.splitlines()) <= 100
    assert "claim" not in repro.script(case, source)


def test_a_hostile_path_stays_a_string():
    path = "/x/\"'''\nraise Boom #.py"
    text = repro.script(make_case({"model": f"{path}:f"}), resolve("installed"))
    assert path in [n.value for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Constant)]


def run_on_cpu(case, monkeypatch):
    """Run the script with the CPU engine's layers and graphs where it asks for TE's."""
    engine, source = CpuEngine(), resolve("installed")
    spec = layer_specs(case, torch.float32, engine.device)[0]

    def layer(*_, **__):
        return engine.build(case, spec)

    te = SimpleNamespace(
        make_graphed_callables=engine.graph_function(source),
        checkpoint=engine.checkpoint,
        RotaryPositionEmbedding=lambda size, rotary_base: lambda n: torch.rand(n, 1, 1, size),
        **dict.fromkeys(["Linear", "LayerNormMLP", "TransformerLayer"], layer),
    )
    monkeypatch.setitem(sys.modules, "transformer_engine", SimpleNamespace(pytorch=te))
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", te)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    text = repro.script(replace(case, dtype="fp32"), source).replace('"cuda"', '"cpu"')
    with pytest.raises(SystemExit) as stopped:
        exec(text, {})
    return stopped.value.code


def _known_defects_without_kernels():
    return [
        (case_id(item.case), int(bool(item.expected)))
        for item in load_plan(ROOT / "configs/known-defects.toml", {})
        if (item.case.graph_source, item.case.recipe) == ("installed", "none")
        and not (item.expected and item.expected.raises)
    ]


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("c2-m3-l2-mask:per_chunk-rotary:shared-grads:zeroed-reuse_buffers:true-frozen:true", 0),
        ("c2-m2-l2-schedule:shared-model:mlp-outputs:pair-grads:main_grad-dropout:0.1", 0),
        ("c2-m2-l1-model:linear-outputs:with_none-earlier_capture:same-input_grad:false", 0),
        ("c2-m2-l1-model:linear-bias:false-grads:main_grad-delay_wgrad:late", 0),
        (f"c2-m2-l2-model:{LAYERS}:Streams-grads:preallocated", 0),
        (f"c1-m1-l1-model:{LAYERS}:PythonCounter", 1),
        *_known_defects_without_kernels(),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_script_gives_the_verdict_of_its_case(case, code, monkeypatch, capsys):
    assert run_on_cpu(replace(parse_id(case), hidden_size=16, seq_len=4), monkeypatch) == code
    assert ("step " in capsys.readouterr().out) == bool(code)  # it names a wrong tensor


@pytest.mark.gpu
def test_scripts_reproduce_the_known_defects_without_the_harness(tmp_path):
    planned = load_plan(ROOT / "configs/known-defects.toml", {})
    with Pool("cuda") as pool:
        pool.prepare([item.case for item in planned])
        results = pool.results(item.case for item in planned)
    path = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and Path(p) != ROOT]

    def exit_and_summary(item):
        folder, source = tmp_path / str(item.position), pool.source(item.case.graph_source)
        folder.mkdir()
        (folder / "repro.py").write_text(repro.script(item.case, source, results[item.case]))
        (folder / repro.SWAPPED_FILE).write_bytes(source.content)
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        return run(sys.executable, folder / "repro.py", cwd=folder, env=env)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for item, finished in zip(planned, threads.map(exit_and_summary, planned), strict=True):
            about = case_id(item.case), finished.err[-1500:]
            assert finished.code == bool(item.expected), about
            # A script that merely crashes also exits 1.
            raises = item.expected.raises if item.expected else ""
            assert ("tensors differ" in finished.out) != bool(raises), about
            assert raises in finished.err, about
