"""What a report says about the user's files: how they were protected, and what was written."""

from collections.abc import Mapping

from ..core.wording import some_of

_PROTECTIONS = {
    "overlay": "Files were protected by a private overlay mount, which covers every program.",
    "redirect": (
        "Files were protected by redirecting system calls, which covers every program. An overlay "
        "mount was not possible here, so new files were really created, and removed after each run."
    ),
    "python": (
        "Files were protected from Python, torch.save and safetensors only, since this machine "
        "allows neither an overlay mount nor a filter of system calls. What other programs wrote "
        "was really written."
    ),
    "none": "Files were not protected (--in-place): each run wrote to the real ones.",
}
_VERBS = {"changed": "change", "removed": "remove", "created": "create"}
_NAMED_PATHS = 10


def file_notes(protection: str, writes: Mapping[str, str]) -> list[str]:
    """Return a line on how files were protected, and one for each kind of attempted write."""
    notes = [_PROTECTIONS[protection]] if protection in _PROTECTIONS else []
    for outcome, verb in _VERBS.items():
        if paths := [path for path, found in writes.items() if found == outcome]:
            notes.append(f"The script tried to {verb}: {some_of(paths, _NAMED_PATHS)}.")
    return notes
