"""`gradcheck diff`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.case import Case, Planned
from ..core.config import load_plan, read_flags, shipped_config
from ..core.errors import UsageError
from ..core.ids import case_id
from ..core.limits import DEFAULT_TIMEOUT
from ..core.values import named_source
from ..process.pool import Pool
from ..report import comment
from ..report.folder import OutputFolder
from ..run import describe_run, uninterrupted
from ..search.diff import difference, examples
from ..sources.files import GRAPH_PY
from .options import (
    Device,
    Jobs,
    Out,
    Strict,
    Timeout,
    axis_values,
    with_axis_flags,
)
from .output import ProgressBar, say


@with_axis_flags
def diff(
    base: Annotated[
        str, typer.Argument(help="The graph.py before the change, as for --graph-source.")
    ],
    head: Annotated[str, typer.Argument(help="The graph.py after the change.")],
    config: Annotated[
        Path | None,
        typer.Argument(help="A TOML file of grids. Default: the shipped default.toml."),
    ] = None,
    checkout: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read BASE and HEAD as commits of this TE checkout."),
    ] = None,
    known_defects: Annotated[
        bool,
        typer.Option("--known-defects", help="Also run the cases that show TE's known defects."),
    ] = False,
    device: Device = "auto",
    out: Out = Path("reports/diff"),
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    strict: Strict = False,
    **axes: Any,
) -> None:
    """Show what a change to TE's graph.py broke and fixed, and which changed lines never ran.

    With axis flags and no config, the cases are those of verify's 27-case grid, with the flags
    applied to it.

    Example: gradcheck diff --checkout TransformerEngine main my-branch
    """
    base, head = _source(base, checkout), _source(head, checkout)
    cases = _cases(config, axis_values(axes))
    with Pool(device, jobs, timeout) as pool, OutputFolder(out, comment.FILES) as folder:
        if known_defects:
            engine = pool.prepare([cases[0].with_source(head)]).engine
            cases = list(dict.fromkeys([*cases, *_known_defects(engine)]))
        both = [Planned(case.with_source(name)) for name in (base, head) for case in cases]
        run = replace(describe_run(pool, both, strict, timeout=timeout), unchecked=[])
        with OutputFolder(out / "base") as before, OutputFolder(out / "head") as after:
            folder.remove_added_files()
            for side, source in (before, base), (after, head):
                own = run.planning(case_id(case.with_source(source)) for case in cases)
                side.start(replace(own, graph_sources={source: run.graph_sources[source]}))
            with ProgressBar() as progress:
                progress.started(run, 0)
                info = run.planning(map(case_id, cases))
                found = difference(pool, cases, base, head, info, progress.finished)
            found.examples = examples(found)
            with suppress(KeyboardInterrupt):  # Ctrl-C here skips only the shrinking.
                found.examples = examples(found, None if found.not_run else pool)
            with uninterrupted(discard=True):
                for side, results in (
                    (before, [pair.base for pair in found.pairs]),
                    (after, [pair.head for pair in found.pairs]),
                ):
                    placed = (replace(result, position=n) for n, result in enumerate(results))
                    side.record(side.journal.info(), placed)
                texts = {
                    comment.COMMENT: comment.comment(found),
                    comment.TABLE: comment.table(found),
                    comment.UNREACHED: comment.unreached(found),
                    comment.VERDICT: comment.run_json(found),
                }
                folder.add_files({n: t.encode(errors="backslashreplace") for n, t in texts.items()})
    for kind, lines in comment.blocks(found):
        text = "\n".join(line if kind in ("title", "text") else f"  {line}" for line in lines)
        say(f"\n{text}" if kind == "title" else text, "bold" if kind == "title" else "")
    say(comment.headline(found), "bold")
    if found.gaps:
        say("\n  ".join(["Not checked:", *(gap.text for gap in found.gaps)]))
    say(f"The comment is {out / comment.COMMENT}, beside {comment.TABLE} and each side's reports.")
    raise typer.Exit(found.exit_code)


def _source(name: str, checkout: Path | None) -> str:
    """Return the graph source that BASE or HEAD names.

    If the working directory is a TE checkout, a name that is neither a file nor a release is taken
    as a commit.
    """

    def read(text: str) -> str:
        [source, *more] = read_flags({"graph_source": [text]})["graph_source"]
        if more:
            raise UsageError(f"{text!r} names several sources. Give one BASE and one HEAD.")
        return str(source)

    is_commit = Path(GRAPH_PY).exists() and "@" not in name and not Path(name).exists()
    if checkout or (is_commit and not named_source(read(name))):
        return read(f"{checkout or '.'}@{name}")
    return read(name)


def _cases(config: Path | None, overrides: dict[str, list[Any]]) -> list[Case]:
    if "graph_source" in overrides:
        raise UsageError("BASE and HEAD are the graph sources. Remove --graph-source.")
    planned = load_plan(config if config or overrides else shipped_config("default"), overrides)
    if not (cases := _swappable(planned)):
        raise UsageError("no case here calls a graph.py that can be swapped. Use a grid of stacks.")
    return cases


def _known_defects(engine: str) -> list[Case]:
    """Return the cases of known-defects.toml that the engine can run.

    Skipped cases are left out, because they would make every change only partly verified.
    """
    cases = _swappable(load_plan(shipped_config("known-defects"), {}))
    return [case for case in cases if engine == "cuda" or not case.why_gpu()]


def _swappable(planned: list[Planned]) -> list[Case]:
    cases = (p.case.with_source("installed") for p in planned if p.case.source)
    return list(dict.fromkeys(cases))
