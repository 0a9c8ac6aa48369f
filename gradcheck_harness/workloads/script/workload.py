"""The `script` workload: the user's own command, or a function of theirs."""

import shlex
from collections.abc import Mapping

from ...core.case import Case
from ...core.failure import WrongNumbers
from ...core.reference import Reference
from ...core.results import CaseResult, RunInfo
from ...core.wording import rerun_flags
from ...core.workload import KnownDefect, Workload
from .case import GRAPHS_OFF, ScriptCase, plain_words
from .wording import ScriptWording

_FLAGS = {
    "--eager": "eager_command",
    "--steps": "steps",
    "--seed": "seed",
    "--tolerance": "tolerance",
}


class EagerCommand(Reference):
    """The reference for a case with `--eager`: the user's second command, which uses no graphs."""

    def applies_to(self, case: Case) -> bool:
        return bool(case.value("eager_command"))

    def case_for(self, case: Case) -> Case:
        assert isinstance(case, ScriptCase)
        return case.without_graphs()


class ScriptWorkload(Workload):
    """Runs a command unedited, with the recorder in each of its Python processes."""

    case_type = ScriptCase
    trainer = f"{__package__}.trainer:ScriptTrainer"
    commands = (f"{__package__}.cli:run",)
    investigation = ""
    references = (EagerCommand(), Reference())
    other_runs = (GRAPHS_OFF,)
    wording = ScriptWording()
    known_defects = (
        KnownDefect(
            "grad-aliases-buffer",
            (
                "a .grad that was None becomes the graph's own buffer, which the next replay "
                "overwrites"
            ),
            "give each parameter a .grad of zeros before training, and zero it in place",
            WrongNumbers,
            lambda _, failure: failure.mistake == "aliased gradient" and failure.is_of_te_graphs,
            controls=[],  # The gradient was seen at the graph's address, which is proof enough.
            fixed_in="2.19.0",
        ),
    )
    trains_in_worker = False
    default_jobs = 1  # Commands may share ports, and each takes the whole machine.

    def preloaded_modules(self, has_function: bool) -> tuple[str, ...]:
        """Preload what each run of a function would import. Any optimizer imports `torch._dynamo`.

        A command starts a new interpreter, and so gains nothing from preloading.
        """
        own = (f"{__package__}.{module}" for module in ("library", "recording.agent"))
        return ("torch._dynamo", *own) if has_function else ()

    def title(self, case_id: str, settings: Mapping[str, object]) -> str:
        return str(settings["command"])

    def rerun_command(self, result: CaseResult, info: RunInfo) -> str:
        if info.settings.get("function"):
            return ""
        values = {flag: result.settings[name] for flag, name in _FLAGS.items()}
        given = [word for flag, value in values.items() if value for word in (flag, str(value))]
        given += ["--in-place"] if result.file_protection == "none" else []
        command = result.settings["command"]
        words = plain_words(command) or ["sh", "-c", command]
        return f"gradcheck run {rerun_flags(info)} {shlex.join([*given, '--', *words])}"
