"""Merging the folders of several runs or shards into one set of reports."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from ..errors import UsageError
from ..judge.results import WORST_FIRST, CaseResult, RunInfo
from ..sweep.journal import JOURNAL, Journal, run_info
from .folder import OutputFolder
from .reading import read_tables
from .summary import Summary


def merge(folders: Sequence[Path], out: Path) -> Summary:
    runs = {folder: _open(folder) for folder in dict.fromkeys(folders)}
    infos = {folder: info for folder, (info, _) in runs.items()}
    _check_alike(infos)
    one_grid = len({info.grid for info in infos.values()}) == 1
    # Staged apart, since `out` may be one of the inputs, and a bad input must cost nothing.
    with tempfile.TemporaryDirectory() as scratch:
        staged = Journal(Path(scratch, JOURNAL))
        ranks: dict[str, int] = {}
        unfinished = offset = 0
        for info, results in runs.values():
            count = last = 0
            for result in results:
                count, last = count + 1, max(last, result.position + 1)
                rank = WORST_FIRST.index(result.status)
                if rank < ranks.get(result.case, len(WORST_FIRST)):
                    ranks[result.case] = rank
                    staged.append(replace(result, position=offset + result.position))
            unfinished += max(0, info.planned - count)
            offset += 0 if one_grid else last
        planned = len(ranks) + unfinished
        if one_grid and (whole := [i.planned for i in infos.values() if not i.shards]):
            planned = max(len(ranks), *whole)
        with OutputFolder(out) as folder:
            results = _worst_of_each(staged.results(), ranks) if ranks else ()
            return folder.record(_combined(list(infos.values()), planned), results)


def _worst_of_each(results: Iterable[CaseResult], ranks: dict[str, int]) -> Iterator[CaseResult]:
    return (result for result in results if ranks[result.case] == WORST_FIRST.index(result.status))


def _open(folder: Path) -> tuple[RunInfo, Iterable[CaseResult]]:
    journal = Journal(folder / JOURNAL)
    if journal.exists():
        return journal.info(), journal.results()
    path = folder / "run.json"
    try:
        data = json.loads(path.read_bytes())
        return run_info(data, path), read_tables(folder, dict(data["counts"]))
    except OSError:
        raise UsageError(
            f"{folder} holds neither {JOURNAL} nor run.json, so what ran is unknown. Give the "
            "folder that `gradcheck verify --out` wrote."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a gradcheck run.json ({error!r}). Restore it.") from None


def _check_alike(infos: dict[Path, RunInfo]) -> None:
    seen: list[tuple[Path, RunInfo]] = []
    for folder, info in infos.items():
        for other_folder, other in seen:
            # Shards may land on different GPUs of one cluster.
            changed = replace(other, device=info.device).differences(info)
            if (info.shards or other.shards) and (info.grid, _count(info)) != (
                other.grid,
                _count(other),
            ):
                changed.append("their grid or number of shards")
            if changed:
                raise UsageError(
                    f"{other_folder} and {folder} differ in {', '.join(changed)}. Keep them apart."
                )
        seen.append((folder, info))


def _count(info: RunInfo) -> int:
    return int(info.shards[0].partition("/")[2]) if info.shards else 0


def _combined(infos: Sequence[RunInfo], planned: int) -> RunInfo:
    count = _count(infos[0])
    present = {shard for info in infos for shard in info.shards}
    every = [f"{index}/{count}" for index in range(1, count + 1)]
    return replace(
        reduce(RunInfo.joined, infos),
        planned=planned,
        shards=[shard for shard in every if shard in present],
        missing_shards=[shard for shard in every if shard not in present],
    )
