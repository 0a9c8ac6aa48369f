"""Run Python with the packages that a job needs: `python.py JOB ARGUMENT...`.

JOB is `run`, which needs the project's dependencies, or a dependency group of pyproject.toml, which
needs that group too. If the current Python has the packages, it is used and nothing is installed.
Otherwise the missing packages are installed into `.venv`. If the current Python has torch, `.venv`
sees all of that Python's packages, so that the user's torch and Transformer Engine stay in use.

This script reads the groups itself, because `pip install --group` needs pip 25.1 and would also
replace installed packages that differ from the pinned versions.
"""

from __future__ import annotations

import os
import shutil
import site
import subprocess
import sys
from importlib import import_module, invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"

TOML_READER = "tomllib" if sys.version_info >= (3, 11) else "tomli"
BOOTSTRAP = ("packaging", TOML_READER)
"""The modules that read pyproject.toml. A Python that has pytest has both."""
LAUNCH_FILE_READERS = ("pyyaml",)
"""The dependencies that only `gradcheck megatron` imports, to read a launch file."""


def is_installed(name: str) -> bool:
    """Return whether this Python has a package, as a distribution or as an importable module."""
    return any(metadata.distributions(name=name)) or bool(find_spec(name.replace("-", "_")))


def missing(job: str, ignore: tuple[str, ...] = ()) -> list[str]:
    """Return the job's requirements that are not installed in any version, except `ignore`."""
    from packaging.requirements import Requirement

    project = import_module(TOML_READER).loads((ROOT / "pyproject.toml").read_text("utf-8"))

    def group(name: str) -> list[str]:
        texts = []
        for entry in project["dependency-groups"][name]:
            texts += [entry] if isinstance(entry, str) else group(entry["include-group"])
        return texts

    texts = [*project["project"]["dependencies"], *group("tested-torch")]
    if job != "run":
        texts += group(job)
    if job == "test" and shutil.which("chromium"):
        texts += group("browser")
    return [
        str(wanted)
        for wanted in map(Requirement, texts)
        if not wanted.marker or wanted.marker.evaluate()
        if wanted.name not in ignore and not is_installed(wanted.name)
    ]


def is_ready(job: str) -> bool:
    """Return whether this Python can do the job without installing anything.

    `run` and `gpu-test` do without the readers of launch files, which an offline machine may lack.
    """
    optional = LAUNCH_FILE_READERS if job in ("run", "gpu-test") else ()
    return all(map(find_spec, BOOTSTRAP)) and not missing(job, ignore=optional)


def make_venv() -> None:
    """Create `.venv`. If this Python has torch, let `.venv` import this Python's packages."""
    print(f"Creating {VENV.name}. This happens only once.", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    if find_spec("torch"):
        # --system-site-packages would miss the packages of a Python that is itself in a venv.
        [packages] = VENV.glob("lib/python*/site-packages")
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        (packages / "borrowed.pth").write_text("".join(lines))


def pip_install(*arguments: str) -> None:
    """Run `pip install` in this Python, with its output on standard error."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *arguments], check=True, stdout=sys.stderr)
    invalidate_caches()


def install(job: str) -> None:
    """Install the job's missing packages, optional ones included, and the `gradcheck` command.

    pip is given only what is missing, so it leaves the user's torch and Transformer Engine alone.
    """
    if modules := [name for name in BOOTSTRAP if not find_spec(name)]:
        pip_install(*modules)
    # Some GPU tests use packages of the whole `test` group, such as transformers.
    if requirements := missing("test" if job == "gpu-test" else job):
        print(f"Installing into {VENV.name}: {', '.join(requirements)}", file=sys.stderr)
        pip_install(*requirements)
    pip_install("--no-deps", "--editable", str(ROOT))


def main(job: str, *arguments: str) -> None:
    """Set up the job's packages if necessary, then replace this process with `python ARGUMENTS`."""
    if sys.version_info < (3, 10):  # noqa: UP036 - this script may be started by an older Python
        sys.exit("gradcheck-harness needs Python 3.10 or later. Name one: make PYTHON=python3.12")
    command = [sys.executable, *arguments]
    try:
        needs_setup = not is_ready(job)
        if needs_setup and Path(sys.prefix).resolve() == VENV.resolve():
            install(job)
        elif needs_setup:
            if not (VENV / "bin/pip").exists():
                make_venv()
            command = [str(VENV / "bin/python"), __file__, job, *arguments]
    except subprocess.CalledProcessError:
        sys.exit(
            "The set-up failed. Fix the error above, or install the packages yourself: "
            "pyproject.toml lists them under `dependencies` and `[dependency-groups]`."
        )
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
