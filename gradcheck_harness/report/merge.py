"""Merging the folders of several runs or shards into one set of reports."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from pathlib import Path

from ..core.errors import UsageError
from ..core.limits import MAX_CASES
from ..core.results import FORMAT_VERSION, WORST_FIRST, CaseResult, RunInfo
from .folder import OutputFolder
from .journal import JOURNAL, Journal, run_info
from .reading import read_tables
from .summary import Summary

_Part = tuple[str, ...]


def merge(folders: Sequence[Path], out: Path, strict: bool) -> Summary:
    """Write the reports of several runs to `out`. A case that ran twice keeps its worst result."""
    runs = {folder: _open(folder) for folder in dict.fromkeys(folders)}
    infos = {folder: info for folder, (info, _) in runs.items()}
    _check_alike(infos)
    one_grid = len({info.grid for info in infos.values()}) == 1
    # Merge in a temporary folder. `out` may be one of the inputs, and must stay intact if another
    # input turns out to be bad.
    with tempfile.TemporaryDirectory() as scratch:
        staged = Journal(Path(scratch, JOURNAL))
        worst: dict[str, int] = {}  # For each case, its worst status as an index in WORST_FIRST.
        finished: defaultdict[_Part, set[str]] = defaultdict(set)
        offset = 0
        for info, results in runs.values():
            last = 0
            for result in results:
                last = max(last, result.position + 1)
                finished[_part(info)].add(result.case)
                standing = WORST_FIRST.index(result.status)
                if standing < worst.get(result.case, len(WORST_FIRST)):
                    worst[result.case] = standing
                    staged.append(replace(result, position=offset + result.position))
            offset += 0 if one_grid else last
        planned = [
            case for info in infos.values() for case in _planned(info, finished[_part(info)])
        ]
        combined = _combined(list(infos.values()), one_grid, strict).planning([*worst, *planned])
        kept = (r for r in staged.results() if worst[r.case] == WORST_FIRST.index(r.status))
        with OutputFolder(out) as folder:
            return folder.record(combined, kept if worst else ())


def _part(info: RunInfo) -> _Part:
    """Return a key that is the same for a run and its retries, and differs between shards."""
    return info.grid or info.started, *info.shards


def _planned(info: RunInfo, finished: set[str]) -> list[str]:
    """Return the ids of the cases that a run planned.

    Reports of format 1 store only how many were planned. Each case that such a run did not finish
    gets a made-up id, so that the merged run counts as incomplete.
    """
    unknown = 0 if info.format_version > 1 else min(info.planned - len(finished), MAX_CASES)
    return [
        *info.cases,
        *(f"case {n + 1} not run in {' '.join(_part(info))}" for n in range(unknown)),
    ]


def _open(folder: Path) -> tuple[RunInfo, Iterable[CaseResult]]:
    journal = Journal(folder / JOURNAL)
    if journal.exists():
        return journal.info(), journal.results()
    path = folder / "run.json"
    try:
        data = json.loads(path.read_bytes())
        info = replace(run_info(data, path), cases=list(data.get("unfinished", [])))
        return info, read_tables(folder, dict(data["counts"]))
    except OSError:
        raise UsageError(
            f"{folder} holds neither {JOURNAL} nor run.json, so what ran is unknown. Give the "
            "folder that `gradcheck verify --out` wrote."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a gradcheck run.json ({error!r}). Restore it.") from None


def _check_alike(infos: dict[Path, RunInfo]) -> None:
    for (other_folder, other), (folder, info) in combinations(infos.items(), 2):
        # Shards may land on different GPUs of one cluster.
        changed = replace(other, device=info.device).differences(info)
        split_alike = info.grid == other.grid and _shard_count(info) == _shard_count(other)
        if (info.shards or other.shards) and not split_alike:
            changed.append("their grid or number of shards")
        if changed:
            raise UsageError(
                f"{other_folder} and {folder} differ in {', '.join(changed)}. Their results "
                "cannot be merged."
            )


def _shard_count(info: RunInfo) -> int:
    return int(info.shards[0].partition("/")[2]) if info.shards else 0


def _combined(infos: Sequence[RunInfo], one_grid: bool, strict: bool) -> RunInfo:
    count = _shard_count(infos[0])
    present = {shard for info in infos for shard in info.shards}
    every = [f"{index}/{count}" for index in range(1, count + 1)]
    return replace(
        reduce(RunInfo.joined, infos),
        grid=infos[0].grid if one_grid else "",
        command=" and ".join(dict.fromkeys(filter(None, (info.command for info in infos)))),
        strict=strict or any(info.strict for info in infos),
        format_version=FORMAT_VERSION,
        shards=[shard for shard in every if shard in present],
        missing_shards=[shard for shard in every if shard not in present],
    )
