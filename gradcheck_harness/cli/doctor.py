"""`gradcheck doctor`: runs small cases to find out which features work on this machine."""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import typer

from ..core.catalog import all_axes
from ..core.errors import UsageError
from ..core.results import ExitCode
from ..core.workload import make_case
from ..devices import machine
from ..process.pool import Pool
from .output import say

_Line = tuple[bool, str, str]  # Whether it works, its name, and a detail or how to fix it.
_IMPORT_SECONDS = 300
_HOW_TO_GET = {
    "attention flash": "Run `pip install flash-attn`.",
    "attention fused": "It needs cuDNN. If two are installed, set CUDNN_HOME to torch's.",
}


def doctor() -> None:
    """Show what this machine can verify, and how to install what is missing."""
    gpus, parts = machine.visible_gpus(), machine.te_parts()
    torch = machine.installed_version("torch")
    with ThreadPoolExecutor(1) as thread:
        import_error = thread.submit(_te_import_error)
        trials = list(_trials())
    error = import_error.result()
    fault = machine.installation_fault(parts, error) if error else None
    lines = [
        (True, "Python", machine.versions()["python"]),
        (bool(torch), "torch", torch or "Not installed. Run `pip install torch`."),
        (
            bool(gpus),
            "GPU",
            ", ".join(gpu.name for gpu in gpus) or "None is visible to nvidia-smi.",
        ),
        (bool(parts), "TE's parts", ", ".join(f"{k} {v}" for k, v in parts.items()) or "None."),
        (
            not error,
            "TE's kernels",
            fault or (f"TE does not load: {error}" if error else "They load."),
        ),
        *trials,
    ]
    for works, subject, detail in lines:
        say(f"{'ok' if works else 'no':<4}{subject:<19}{detail}", "" if works else "yellow")
    raise typer.Exit(ExitCode.VERIFIED if trials[0][0] else ExitCode.USAGE)


def _te_import_error() -> str:
    command = [sys.executable, "-c", "import transformer_engine.pytorch"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_IMPORT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"its import took over {_IMPORT_SECONDS} s"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (
        (last_line or f"its import ended with status {done.returncode}") if done.returncode else ""
    )


def _trials() -> Iterator[_Line]:
    """Run a small case on the engine that `verify` would choose, then one per optional feature."""
    small = {"chunks": 1, "microbatches": 1, "layers": (1,), "steps": 2}
    features = {
        f"{name} {value}": make_case(small | {name: value})
        for name in ("recipe", "attention")
        for value in all_axes()[name].kind.choices[1:]
    }
    plain = make_case(small)
    with Pool() as pool:
        try:
            info = pool.prepare([plain])
        except UsageError as error:
            yield False, "gradcheck verify", f"It cannot run: {error}"
            return
        results = pool.results([plain, *features.values()])
    works = results[plain].status == "pass"
    yield works, "gradcheck verify", info.engine_note if works else results[plain].reason
    for subject, case in features.items():
        result = results[case]
        fix = _HOW_TO_GET.get(subject, "") if info.engine == "cuda" else ""
        detail = f"{result.reason.rstrip('.')}. {fix}".strip()
        yield (
            result.status == "pass",
            subject,
            "A small case passes." if result.status == "pass" else detail,
        )
