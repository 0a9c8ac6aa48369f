"""Run Python with the packages that a job needs: `python.py run|test|lint ARGUMENT...`.

A Python that has them is used as it is, and nothing is installed. Otherwise they go into `.venv`,
at the versions in constraints.txt. If this Python has torch, `.venv` borrows that torch and TE.
"""

import os
import shutil
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
CONSTRAINTS = ROOT / "constraints.txt"

_RUN = {
    "torch": "torch",
    "numpy": "numpy",
    "charset_normalizer": "charset-normalizer",
    "cloudpickle": "cloudpickle",
    "jinja2": "jinja2",
    "pandas": "pandas",
    "psutil": "psutil",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "rich": "rich",
    "typer": "typer",
    **({"tomli": "tomli"} if sys.version_info < (3, 11) else {}),
}
_LAUNCH_FILES = {  # which no grid needs
    "yaml": "pyyaml",
    "tree_sitter": "tree-sitter",
    "tree_sitter_bash": "tree-sitter-bash",
}
_TEST = {
    **_RUN,
    "expecttest": "expecttest",
    "hatchling": "hatchling",
    "hypothesis": "hypothesis",
    "peft": "peft",
    "transformers": "transformers",
    "uv": "uv",
    **_LAUNCH_FILES,
    **({"playwright": "playwright"} if shutil.which("chromium") else {}),
}
PACKAGES = {  # by the name under which each is imported
    "run": _RUN,
    "test": _TEST,
    "lint": {
        **_TEST,
        "importlinter": "import-linter",
        "mypy": "mypy",
        "ruff": "ruff",
        "pandas-stubs": "pandas-stubs",
        "psutil-stubs": "types-psutil",
        "yaml-stubs": "types-pyyaml",
    },
}


def absent(packages: dict[str, str]) -> list[str]:
    return [package for module, package in packages.items() if not find_spec(module)]


def missing(job: str) -> list[str]:
    return absent(PACKAGES[job])


def make_venv() -> None:
    print(f"Making {VENV.name} (once).", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    if find_spec("torch"):
        # Not --system-site-packages, which misses a Python that is itself a virtual environment.
        [packages] = VENV.glob("lib/python*/site-packages")
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        (packages / "borrowed.pth").write_text("".join(lines))


def install(packages: list[str]) -> None:
    print(f"Installing {', '.join(packages)} into {VENV.name}.", file=sys.stderr)
    packages = [*packages, *absent(_LAUNCH_FILES)]  # so that the `gradcheck` of .venv is whole
    pins = CONSTRAINTS.read_text().splitlines()
    wanted = [pin for pin in pins if pin.partition("==")[0] in packages]
    # Only what is missing is pinned: pip then leaves a borrowed torch or TE alone.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *wanted], check=True, stdout=sys.stderr)
    subprocess.run([*pip, "--no-deps", "--editable", ROOT], check=True, stdout=sys.stderr)


def main(job: str, *arguments: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - this script is what meets an old Python
        sys.exit("gradcheck-harness needs Python 3.10 or later. Name one: make PYTHON=python3.12")
    command = [sys.executable, *arguments]
    try:
        if missing(job) and Path(sys.prefix).resolve() == VENV.resolve():
            install(missing(job))
        elif missing(job):
            if not (VENV / "bin/pip").exists():
                make_venv()
            command = [str(VENV / "bin/python"), __file__, job, *arguments]
    except subprocess.CalledProcessError:
        sys.exit(
            f"Set-up failed. Mend the error above, or install {', '.join(missing(job))} yourself."
        )
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
