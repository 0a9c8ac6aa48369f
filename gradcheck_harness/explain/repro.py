"""A script that shows one case with torch and Transformer Engine alone."""

import ast
import inspect
import textwrap
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..cases.case import Case
from ..engines.arguments import graph_arguments
from ..engines.machine import ATTENTION_SWITCHES, DETERMINISM, RECIPE_CLASSES
from ..engines.sources import GraphSource
from ..results import FREED_MEMORY, HOOK_CALLS, CaseResult
from ..stacks.shapes import expert_splits

MOST_LINES = 100
SWAPPED_FILE = "graph_under_test.py"
_DTYPES = {
    "auto": "bfloat16",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
}


class _Code(str):
    """An expression, written into the script as it is."""

    __repr__ = str.__str__


def needs_swapped_file(case: Case) -> bool:
    return case.graph_source not in ("installed", "torch")


def script(case: Case, source: GraphSource, failure: CaseResult | None = None) -> str:
    """Return the script. With a failure, it also compares what only that kind of failure needs."""
    first = failure.wrong[0] if failure and failure.wrong else None
    home, _, name = case.model.rpartition(":")
    starts = [sum(case.layers_per_chunk[:chunk]) for chunk in range(case.chunks + 1)]
    return _fitted(
        _template().render(
            case=case,
            environment=_environment(case),
            order=list(case.full_order()),
            chunks=[list(range(*starts[chunk : chunk + 2])) for chunk in range(case.chunks)],
            dtype=_DTYPES[case.dtype],
            recipe_class=RECIPE_CLASSES.get(case.recipe),
            swapped=needs_swapped_file(case),
            function={
                "installed": "te.make_graphed_callables",
                "torch": "torch.cuda.make_graphed_callables",
            }.get(source.name, 'graph_py["make_graphed_callables"]'),
            arguments=_argument_lines(case, source),
            build=_constructor(case),
            splits=expert_splits(case.seq_len * case.batch_size),
            outer_dropout=case.dropout_after_layer,
            model_file=str(Path(home).absolute()) if home.endswith(".py") else home,
            model_name=name,
            spec=_spec(case),
            held=bool(first and first.kind != "param_grad" and "overwritten" in first.diagnosis),
            state=bool(first and first.kind == "state" and not first.tensor.endswith(HOOK_CALLS)),
            freed=bool(failure and failure.cause == FREED_MEMORY),
            hook_calls=bool(first and first.tensor.endswith(HOOK_CALLS)),
        )
    )


def _fitted(text: str) -> str:
    """Drop blank lines, from the last, where the script would otherwise be too long."""
    lines = text.splitlines()
    blanks = [number for number, line in enumerate(lines) if not line]
    while len(lines) > MOST_LINES and blanks:
        del lines[blanks.pop()]
    return "\n".join(lines) + "\n"


@cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(py=repr, keywords=_keywords)
    return templates.get_template("repro.py.j2")


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _environment(case: Case) -> dict[str, str]:
    chosen = ATTENTION_SWITCHES.get(case.attention)
    return DETERMINISM | {s: "0" for s in ATTENTION_SWITCHES.values() if chosen and s != chosen}


def _argument_lines(case: Case, source: GraphSource) -> list[str]:
    switchable_cache = case.earlier_capture == "weight_cache" or case.weight_cache
    recipe = None if case.recipe == "none" else _Code("RECIPE")
    signature = _signature(source)
    own_keywords = case.own_model and "sample_kwargs" in signature.parameters
    has_kwargs = own_keywords or (case.mask, case.rotary) != ("none", "none")
    arguments = graph_arguments(
        replace(case, weight_cache=switchable_cache), source, signature, recipe, has_kwargs
    )
    for name, value in arguments.items():
        if name == "sample_kwargs":
            each = "keywords(i, 0, m)" if has_kwargs else "{}"
            arguments[name] = _Code(f"[{each} for i, m in slots]")
        elif name in ("cache_quantized_params", "fp8_weight_caching"):
            arguments[name] = _Code("cache")
        elif name == "_order" and value == list(case.full_order()):
            arguments[name] = _Code("ORDER")
    # Wrapped only between arguments.
    parts = ["tuple(model)", "samples", *(_keywords({k: v}) for k, v in arguments.items())]
    text = ", ".join(part.replace(" ", "\0") for part in parts)
    return [
        line.replace("\0", " ")
        for line in textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)
    ]


@cache
def _signature(source: GraphSource) -> inspect.Signature:
    """Read the signature without running the file, which would need torch."""
    kind = inspect.Parameter
    for node in reversed(ast.parse(source.content).body):
        if (
            isinstance(node, ast.FunctionDef)
            and node.name == "make_graphed_callables"
            and not node.args.kwarg
        ):
            return inspect.Signature(
                [
                    kind(
                        a.arg,
                        kind.KEYWORD_ONLY,
                        annotation=a.annotation and ast.unparse(a.annotation),
                    )
                    for a in (*node.args.args, *node.args.kwonlyargs)
                ]
            )
    return inspect.Signature([kind("anything", kind.VAR_KEYWORD)])


def _spec(case: Case) -> dict[str, Any]:
    return {
        "hidden_size": _Code("HIDDEN"),
        "heads": case.heads,
        "seq_len": _Code("SEQ"),
        "batch_size": _Code("BATCH"),
        "dtype": _Code("DTYPE"),
        "device": _Code("DEVICE"),
        "bias": case.bias,
        "dropout": case.dropout,
        "fuse_wgrad_accumulation": case.fused_accumulation,
        "delay_wgrad_compute": case.delay_wgrad != "none",
    }


def _constructor(case: Case) -> str:
    if case.own_model:
        return "factory(spec(i))"
    if case.model == "ops":
        options = f"bias={case.bias}, dtype=DTYPE"
        options += ", accumulate_into_main_grad=True" * case.fused_accumulation
        return (
            "te.ops.Sequential(\n        te.ops.LayerNorm(HIDDEN, dtype=DTYPE), "
            f"te.ops.Linear(HIDDEN, 4 * HIDDEN, {options}),\n"
            f"        te.ops.GELU(), te.ops.Linear(4 * HIDDEN, HIDDEN, {options}))"
        )
    options = f"bias={case.bias}, params_dtype=DTYPE"
    options += ", fuse_wgrad_accumulation=True" * case.fused_accumulation
    options += ", delay_wgrad_compute=True" * (case.delay_wgrad != "none")
    if case.model == "transformer":
        options += ",\n        fuse_qkv_params=True"
        options += f", hidden_dropout={case.dropout}, attention_dropout={case.dropout}"
        options += ', self_attn_mask_type="arbitrary"' * (case.mask != "none")
    start = {
        "linear": "Linear(HIDDEN, HIDDEN",
        "mlp": "LayerNormMLP(HIDDEN, 4 * HIDDEN",
        "grouped": "GroupedLinear(2, HIDDEN, HIDDEN",
        "transformer": f"TransformerLayer(HIDDEN, 4 * HIDDEN, {case.heads}",
    }[case.model]
    return f"te.{start}, {options})"
