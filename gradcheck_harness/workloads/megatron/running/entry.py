"""Starting a job's training script, and getting hold of the parser with which it reads flags."""

import argparse
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ....core.errors import UsageError
from ....core.launch import Launch
from ....core.patches import patch
from ....process.command.forked import as_new_python
from ....process.command.inside import UNLESS_SET, protect_this_process
from ....process.command.runs import Runs
from ....process.command.started import Caches
from ..case import MegatronCase
from ..jobs.hybrid import pattern_of, usual_script
from ..jobs.names import LAYERS
from ..jobs.options import Table, groups_of
from ..releases import why_too_old
from ..trees import SCRIPT, is_checkout, is_script
from .adaptations import adapt_builds

_OWN_ENTRY = str(Path(__file__).with_name("pretrain.py"))
_TABLE = "table.pickle"
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


class Entry(NamedTuple):
    """A job's training script, and the path from which that script imports."""

    script: str
    import_path: list[str]
    hides_transformers: bool = False
    """Whether the script finds no `transformers` package.

    Megatron's own scripts want that package only for tokenizers that no checked job uses, and
    importing it takes half of a run's time. Mamba's package cannot do without it."""

    @classmethod
    def of(cls, case: MegatronCase, launch: Launch) -> "Entry":
        """Return the case's own script, its tree's, or else the built-in one."""
        home, flags = home_of(case, launch), case.job.flags
        places = [Path(place).absolute() for place in sys.path]
        if case.tree:  # The working directory must not supply a file that the tree lacks.
            places = [place for place in places if not is_checkout(place)]
        import_path = list(map(str, [home, *places] if home else places))
        if is_script(case.entry):
            return cls(str(Path(case.entry).absolute()), import_path)
        script = home / usual_script(flags) if home and (home / SCRIPT).exists() else _OWN_ENTRY
        return cls(str(script), import_path, hides_transformers=not pattern_of(flags))

    def enter(self, folder: Path, words: Sequence[str]) -> None:
        """Set up this process to run the script with these arguments."""
        (scratch := folder / "work").mkdir(exist_ok=True)
        os.chdir(scratch)  # Files written to relative paths are then deleted with the run.
        sys.path[:], sys.argv = self.import_path, [self.script, *words]
        if self.hides_transformers:
            sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]


def home_of(case: MegatronCase, launch: Launch) -> Path | None:
    """Return the folder of the user's own Megatron, or None if the installed one runs."""
    if case.tree:
        return Path(launch.tree)
    return Path(case.entry).absolute().parent if case.entry else None


def patch_parser(on_table: Callable[[Table], object]) -> None:
    """Call `on_table` just before Megatron's parser reads the command line.

    The parser then has every flag that the script adds to Megatron's own.
    """

    def watching(parse: Callable[..., Any]) -> Callable[..., Any]:
        def parse_known_args(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
            if LAYERS in parser._option_string_actions:
                version = getattr(sys.modules.get("megatron.core"), "__version__", "")
                release = f"megatron-core {version}" if version else "your Megatron"
                on_table(Table.from_groups(release, groups_of(parser)))
            return parse(parser, *args, **kwargs)

        return parse_known_args

    patch("Megatron's parser", watching)


def load_table(case: MegatronCase, runs: Runs, launch: Launch) -> Table:
    """Run the case's script as far as its parser, and return the flags that it offers."""
    entry = Entry.of(case, launch)
    script = case.entry or "the built-in training script"
    with closing(runs.start(partial(_store_table, case, entry), launch.environment)) as run:
        has_ended = run.guardian.channel.poll(launch.timeout)
        if not (run.folder / _TABLE).exists():
            last = run.output.tail().strip().rpartition("\n")[2]
            how = f"ended with `{last}`" if last else "ended"
            raise UsageError(
                f"{script} {how if has_ended else 'ran out of time'} before it reached Megatron's "
                "parser of flags. Make sure that it starts in this environment. If it has a "
                "training loop of its own, check it with `gradcheck run`."
            )
        table: Table | UsageError = pickle.loads((run.folder / _TABLE).read_bytes())
    if isinstance(table, UsageError):
        raise table
    if reason := why_too_old(table):
        raise UsageError(reason)
    return table


def _store_table(case: MegatronCase, entry: Entry, folder: Path, caches: Caches) -> NoReturn:
    def store(outcome: Table | UsageError) -> NoReturn:
        (folder / _TABLE).write_bytes(pickle.dumps(outcome))
        os._exit(0)

    as_new_python(UNLESS_SET | dict(os.environ) | case.job.environment | _ONE_RANK)
    if caches is not None:
        protect_this_process(folder, caches)
    entry.enter(folder, ())
    adapt_builds(case.job.flags)
    patch_parser(store)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except UsageError as error:
        store(error)
    os._exit(0)
