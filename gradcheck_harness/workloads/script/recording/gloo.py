"""Keeps a race in torch's Gloo back end from aborting a healthy script as it exits."""

import time
from contextlib import suppress
from pathlib import Path

_THREAD_NAME = b"pt_gloo_runloop"
_PAUSE_SECONDS = 0.1


def let_gloo_finish() -> None:
    """Release the GIL for a moment if Gloo's worker threads are still alive.

    Such a thread needs the GIL to free its last collective. If it is still waiting when Python
    begins to shut down, the process aborts with "terminate called without an active exception".
    `destroy_process_group` does not end the threads while a DDP model holds the group.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has just ended.
            if (thread / "comm").read_bytes().strip() == _THREAD_NAME:
                time.sleep(_PAUSE_SECONDS)
                return
