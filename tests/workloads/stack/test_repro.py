"""The generated scripts: on a GPU as they are, and on the CPU against a stand-in for TE."""

import ast
import builtins
import os
import symtable
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.failure import failure_from_cause
from gradcheck_harness.core.ids import case_id, parse_id
from gradcheck_harness.core.results import CaseResult
from gradcheck_harness.devices.cpu import CpuEngine
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.record.recorder import Key
from gradcheck_harness.sources.files import SWAPPED_FILE, resolve
from gradcheck_harness.workloads.stack.hunt.draw import random_cases
from gradcheck_harness.workloads.stack.trainer import StackTrainer
from gradcheck_harness.workloads.stack.training import torch_layers
from gradcheck_harness.workloads.stack.training.setup import Setup

from ...helpers import LAYERS, ROOT, record, run

WORKLOAD = StackTrainer(CpuEngine())
WATCHED = ["freed memory", "output overwritten", "state hooks", "state advanced"]


def script(case, cause=""):
    result = CaseResult("", "fail", failure=failure_from_cause(cause))
    return WORKLOAD.reproducer(case, resolve(case.graph_source), result)


def undefined_names(text):
    top = symtable.symtable(text, "repro.py", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_local()}

    def used(table):
        names = {s.get_name() for s in table.get_symbols() if s.is_global()}
        return names.union(*map(used, table.get_children()))

    return used(top) - defined - {*vars(builtins), "__file__"}


def test_scripts_are_short_and_whole_and_import_only_torch_and_te():
    models = [*["transformer", "mlp", "linear", "ops", "grouped"] * 2, f"{LAYERS}:Streams"]
    cases = random_cases(2, {"model": models, "graph_source": ["installed", "2.19.0"]})
    for case, cause in zip(islice(cases, 35), cycle(["", "", "", *WATCHED])):
        text = script(case, cause)
        nodes = list(ast.walk(ast.parse(text)))
        imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
        packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
        assert packages == {"torch", "transformer_engine"}
        assert undefined_names(text) == set(), case_id(case)
        assert len(text.splitlines()) <= (240 if case.own_model and cause else 200), case_id(case)


def test_a_script_holds_only_what_its_case_and_failure_need():
    case = parse_id("c1-m2-l2-model:linear")
    plain = script(case)
    assert len(plain.splitlines()) <= 100
    parts = ["claim_free_memory", "look_again", "hook_calls", "record_buffers"]
    for cause, part in zip(WATCHED, parts, strict=True):
        assert [other for other in parts if other in script(case, cause)] == [part]
    assert not [word for word in [*parts, "case", "autocast", "main_grad"] if word in plain]


def test_a_hostile_path_stays_a_string(tmp_path):
    (path := tmp_path / "\"'''\nraise Boom:\n #.py").write_text("def f(spec): ...")
    text = script(replace(parse_id("c1-m1-l1"), model=f"{path}:f"))
    assert str(path) in [n.value for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Constant)]


def run_on_cpu(case, cause, monkeypatch):
    """Run the script with the CPU engine's layers and graphs where it asks for TE's."""

    def layer(*_, **__):
        return torch_layers.build(Setup.of(case, "cpu"))

    te = SimpleNamespace(
        make_graphed_callables=CpuEngine().graph_function(resolve("installed")),
        checkpoint=lambda f, *args, use_reentrant, **kw: torch_layers.checkpoint(f, *args, **kw),
        **dict.fromkeys(["Linear", "LayerNormMLP", "TransformerLayer"], layer),
    )
    text, names = script(case, cause).replace("'cuda'", "'cpu'"), {}
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:  # noqa: PT012
        patch.setitem(sys.modules, "transformer_engine", SimpleNamespace(pytorch=te))
        patch.setitem(sys.modules, "transformer_engine.pytorch", te)
        patch.setattr(os, "environ", dict(os.environ))
        patch.setattr(sys, "path", list(sys.path))
        exec(text, names)
    return stopped.value.code, names["eager"]


def _known_defects_without_kernels():
    return [
        (case_id(item.case), "", int(bool(item.expected)))
        for item in load_plan(ROOT / "configs/known-defects.toml", {})
        if (item.case.graph_source, item.case.recipe) == ("installed", "none")
        and item.case.model != "ops"
        and not (item.expected and item.expected.raises)
    ]


@pytest.mark.parametrize(
    ("case", "cause", "code"),
    [
        (
            "c2-m3-l2-mask:per_chunk-rotary:shared-grads:zeroed-reuse_buffers:true-frozen:true",
            "output overwritten",
            0,
        ),
        ("c2-m2-l2-schedule:shared-model:mlp-outputs:pair-grads:main_grad-dropout:0.1", "", 0),
        ("c2-m2-l1-model:linear-outputs:with_none-earlier_capture:same-input_grad:false", "", 0),
        ("c2-m2-l1-model:linear-bias:false-grads:main_grad-delay_wgrad:late", "state hooks", 0),
        (
            "c2-m2-l1+0-model:linear-grads:main_grad-eager_steps:1-recapture:true-evaluation:eager",
            "",
            0,
        ),
        ("c1-m2-l2-schedule:shared-model:linear-capture_hooks:layers-call_form:single", "", 0),
        ("c1-m2-l2-schedule:shared_order-model:linear-torch_autocast:true-call_form:tuples", "", 0),
        (f"c2-m2-l2-model:{LAYERS}:Streams-grads:preallocated", "", 0),
        (f"c2-m2-l2-model:{LAYERS}:Awkward", "state advanced", 0),
        (f"c1-m1-l1-model:{LAYERS}:PythonCounter", "", 1),
        (f"c1-m1-l1-model:{LAYERS}:AdvancedBuffer", "state advanced", 1),
        (f"c1-m2-l1-model:{LAYERS}:Sparse", "", 0),
        (f"c2-m1-l2-model:{LAYERS}:LossOnly", "", 0),
        (f"c1-m1-l2-model:{LAYERS}:Constants", "", 0),
        (f"c1-m1-l1-model:{LAYERS}:AnnealedInPython", "", 1),
        *_known_defects_without_kernels(),
    ],
    ids=lambda value: str(value).replace(f"{ROOT}/", ""),
)
def test_a_script_gives_the_numbers_and_the_verdict_of_its_case(
    case, cause, code, monkeypatch, capsys
):
    case = replace(parse_id(case), hidden_size=16, seq_len=4, dtype="fp32")
    exit_code, eager = run_on_cpu(case, cause, monkeypatch)
    assert exit_code == code
    has_much_else = case.own_model or cause or (case.recapture and case.evaluation != "none")
    assert has_much_else or len(script(case).splitlines()) <= 130
    assert ("step " in capsys.readouterr().out) == bool(code)  # it names a wrong tensor

    recording = record(WORKLOAD, case)
    theirs = {key: value for key, value in reversed(eager) if key[1] != "state"}
    ours = {
        (step, key.kind, key.name): value
        for step in recording.steps
        for key, value in recording.whole(step).items()
        if key == Key(key.name, key.kind) and key.kind != "state"
    }
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


@pytest.mark.gpu
def test_scripts_reproduce_the_known_defects_without_the_harness(tmp_path):
    planned = load_plan(ROOT / "configs/known-defects.toml", {})
    with Pool("cuda") as pool:
        pool.prepare([item.case for item in planned])
        results = pool.results(item.case for item in planned)
        scripts = [pool.reproducer(item.case, results[item.case]) for item in planned]
    path = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and Path(p) != ROOT]

    def exit_and_summary(item):
        (folder := tmp_path / str(item.position)).mkdir()
        (folder / "repro.py").write_text(scripts[item.position])
        (folder / SWAPPED_FILE).write_bytes(pool.source(item.case.graph_source).content)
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
