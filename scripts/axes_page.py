"""`make docs`: write docs/axes.md from the declarations of the workloads' cases."""

from pathlib import Path

from gradcheck_harness.core.axis import ROLE_TITLES, Axis, Role
from gradcheck_harness.core.catalog import WORKLOADS, all_axes
from gradcheck_harness.core.workload import workload_named

PAGE = Path(__file__).resolve().parents[1] / "docs/axes.md"

_HEAD = """\
<!-- `make docs` writes this page from the declarations of the axes. -->
# Axes

An axis is a setting that can vary between cases. Each axis is a config key, a flag (`reuse_buffers`
is `--reuse-buffers`), a CSV column and a part of the case id.

In the tables, the first value is the default, and the Workloads column says which
[workloads](glossary.md) have the axis. An axis that has no effect on a case, such as `pp_rank`
under the `gpipe` schedule, is reset to its default."""

_NOTES: dict[Role, str] = {
    "shape": """\
In an order, `k` (`Fk`) is chunk k's next forward, `-k` (`Bk`) its oldest pending backward, and
`-k.5` (`Wk`) the delayed weight gradient of its latest backward. Counts that Megatron would refuse,
such as fewer microbatches than ranks, are allowed, because TE takes any consistent order.""",
    "graphing": "Only the graphed run sees these axes, except that both runs use the layers of a "
    "`graph_source` that runs whole. Stacks that differ only in them share one "
    "eager run.",
}

_IDS = """\
## Case ids

`c2-m4-l3-recipe:delayed-reuse_buffers:true` gives the chunks, microbatches and layers, then each
axis that is not at its default. An id stays the same when a release adds an axis, and works with
`pytest -k`. Its paths are relative to the working directory if they lie below it, and an unusual
character in them is written as `+` and its hex code. A script's id has `script` in place of the
counts, and a whole Megatron job's has `megatron`."""


def page() -> str:
    """Return the text of docs/axes.md."""
    blocks = [_HEAD]
    for role, title in ROLE_TITLES.items():
        rows = [_row(name, axis) for name, axis in all_axes().items() if axis.role == role]
        table = "\n".join(["| Axis | Workloads | Values | Meaning |", "|---|---|---|---|", *rows])
        blocks += [f"## {title}", table, _NOTES.get(role, "")]
    refused = dict.fromkeys(reason for axis in all_axes().values() for reason in axis.refuses)
    gpu = [reason.format(value="FP8 or FP4") for a in all_axes().values() for reason in a.needs_gpu]
    blocks += [
        "## Skipped combinations",
        "These stacks are `skipped` on any device. `coverage` grids and `hunt` avoid them.",
        "\n".join(f"- {reason}" for reason in refused),
        "These are `skipped` on the CPU engine.",
        "\n".join(f"- {reason}" for reason in gpu),
        _IDS,
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _row(name: str, axis: Axis) -> str:
    unset = axis.is_unset_by_default
    values = () if unset else dict.fromkeys([axis.default, *axis.kind.choices])
    listed = ", ".join(f"`{axis.kind.write(value)}`" for value in values)
    owners = ", ".join(w for w in WORKLOADS if name in workload_named(w).case_type.axes())
    meaning = ". ".join(filter(None, (axis.help, axis.details)))
    return f"| `{name}` | {owners} | {listed} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
