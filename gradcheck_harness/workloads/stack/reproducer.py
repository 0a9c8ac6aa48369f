"""Writing a reproducer: a script with the part of this workload that one case runs.

The script needs a GPU, torch and TE, but not the harness.
"""

import sys
from pathlib import Path

import numpy

from ...core.failure import UseAfterFree, WrongNumbers
from ...core.results import CaseResult
from ...devices.machine import DETERMINISM
from .excerpt.cut import Excerpt
from .excerpt.layout import render
from .training import standalone
from .training.arguments import GraphApi
from .training.attention import switches_for
from .training.setup import Setup

_TITLE = "Trains one model eagerly and with CUDA graphs. Needs a GPU. Exits 1 if the two differ."
_FUNCTIONS = {"installed": "installed()", "torch": "torch.cuda.make_graphed_callables"}


def script(case: Setup, api: GraphApi, result: CaseResult) -> str:
    """Return the source of a script that trains the case with and without graphs, and compares."""
    static: dict[str, object] = {"case": case, "api": api}
    if case.earlier_capture == "none":
        static["steps"] = case.steps
    if case.caches == case.weight_cache:
        static["cached"] = case.caches
    home, _, name = case.model.rpartition(":")
    path = str(Path(home).absolute())
    module = f"load_file({path!r})" if home.endswith(".py") else f"runpy.run_module({home!r})"
    excerpt = Excerpt(
        static,
        _unneeded(case, result),
        written={
            "api.make_graphed_callables": _FUNCTIONS.get(case.graph_source, "graph_under_test()"),
            "case.factory": f"{module}[{name!r}]",
        },
        borrowed={"LayerSpec": "from types import SimpleNamespace as LayerSpec"},
    )
    excerpt.cut(standalone.main)
    return render(excerpt, _TITLE, DETERMINISM | switches_for(case.attention))


def _unneeded(case: Setup, result: CaseResult) -> set[str]:
    """Return the names to leave out, since neither the case nor its failure needs them."""
    failure = result.failure
    kind, symptom = (
        (failure.tensor_kind, failure.symptom)
        if isinstance(failure, WrongNumbers)
        else (None, None)
    )
    state = kind == "state" and symptom != "hooks"
    unregistered = case.own_model and kind == "param_grad" and symptom == "lost"
    needed = {
        "observer operands checks ZerosForEmpty": False,
        "memory": isinstance(failure, UseAfterFree),
        "look_again held held_outputs": symptom == "overwritten" and kind != "param_grad",
        "hook_calls count_hook_calls record_hook_calls": symptom == "hooks",
        "record_buffers record_attributes record_scaling": state,
        "unregistered_weights": unregistered,
        "modules": state or unregistered,
        "keyword_inputs": case.makes_keywords and kind == "input_grad",
        "recipe": case.quantized,
        "tables": case.rotary != "none",
        "named": case.has_keywords,
        "side_outputs passed_on": case.several_outputs,
        "examples": case.own_model,
        "numpy": case.own_model and _uses_numpy(case),
    }
    return {name for names, used in needed.items() if not used for name in names.split()}


def _uses_numpy(case: Setup) -> bool:
    """Return whether the module of the user's factory has imported numpy."""
    home = sys.modules.get(getattr(case.factory, "__module__", ""))
    return bool(home) and any(value is numpy for value in vars(home).values())
