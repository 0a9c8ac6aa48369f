"""Finding the process that a hung run is waiting for, and the line at which it is stuck."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ...record.exceptions import is_framework
from ...record.live.places import Place, is_users
from ...record.live.stacks import STACK_SIGNAL, stack_file

_SECONDS_TO_ANSWER = 0.2
# NCCL's calls return at once, so a rank waits for another wherever it next waits for its GPU.
_WAITS = re.compile(r"/torch/(distributed|cuda|autograd)/|\.(item|cpu|tolist|wait|synchronize)\(")


class Suspect(NamedTuple):
    """A process that may have caused a hang. The one that sorts first is the likeliest cause."""

    runs: bool
    waits: bool
    depth: int
    """The number of library frames that are inside the user's innermost frame."""
    rank: int
    place: Place


def culprit(folder: Path, processes: Sequence[psutil.Process], ranks: Mapping[int, int]) -> Suspect:
    """Return the process that most likely caused a hang. `ranks` maps process ids to ranks."""
    files = {p: file for p in processes if (file := stack_file(folder, p.pid)).exists()}
    stopped = set()
    for process in files:
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_STOPPED:
                stopped.add(process)
            process.send_signal(STACK_SIGNAL)
    time.sleep(_SECONDS_TO_ANSWER)
    suspects = [Suspect(False, False, 0, ranks[p.pid], Place()) for p in stopped if p.pid in ranks]
    for process, file in files.items():
        found = re.findall(r'File "(.+\.py)", line (\d+)', file.read_text())
        stack = [Place(name, int(line)) for name, line in found]
        own = [place for place in stack if is_users(place.file)]
        if not own and process.pid in ranks:  # The program is an installed package.
            own = [place for place in stack if not is_framework(place.file)]
        if own:
            waits = bool(_WAITS.search(f"{stack[0].file} {stack[0].source}"))
            suspects.append(
                Suspect(True, waits, stack.index(own[0]), ranks.get(process.pid, 0), own[0])
            )
    return min(suspects, default=Suspect(True, True, 0, 0, Place()))
