"""A pool of worker processes that checks cases and survives whatever they do."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ..core.case import Case
from ..core.errors import UnfitPackage, UsageError
from ..core.launch import Function, Launch
from ..core.limits import DEFAULT_TIMEOUT, MAX_JOBS
from ..core.results import CaseResult, RunInfo
from ..core.workload import TreeCopy, workload_of
from ..devices import machine
from ..sources.files import GraphSource
from ..sources.runtimes import Runtime
from ..sources.trees import sha256_of
from .balance import batches, place_workers
from .confirm import Outcome
from .interpreters import worker_environment
from .messages import BeforeImports, ScriptEnd, WorkerTask
from .processes import Ready, ServerDied, Worker
from .scheduler import Scheduler
from .servers import Servers
from .sources import Sources

DEVICES = ("auto", "cuda", "cpu")


class Pool(AbstractContextManager["Pool"]):
    """The workers, as a context manager. `prepare` validates the input; `run` checks the cases."""

    def __init__(
        self,
        device: str = "auto",
        jobs: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        folder: Path | None = None,
        function: Function | None = None,
        in_place: bool = False,
    ) -> None:
        """Validate the settings. No process starts before `prepare`.

        `function` runs in place of a case's command. With
        `in_place`, a program may change the user's real files.
        """
        self._device, self._jobs, self._timeout = device.lower(), jobs, timeout
        if self._device not in DEVICES:
            raise UsageError(f"unknown device {device!r}. Choose from {', '.join(DEVICES)}.")
        if jobs is not None and not 1 <= jobs <= MAX_JOBS:
            raise UsageError(f"jobs is {jobs}. Use 1 to {MAX_JOBS}, or leave it out.")
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout}. Give the seconds that one case may take.")
        self._folder, self._function = folder or Path.cwd(), function
        self.sources = Sources(self._folder, self._device)
        self.scheduler = Scheduler(timeout, self._fork, self._check_task)
        self.watched_lines: Callable[[Case], Mapping[str, frozenset[int]]] = lambda case: {}
        """Returns, by file, the lines whose execution by a case is to be reported."""
        self.first_gpu = 0
        self.on_load: Callable[[str], None] = lambda file: None
        self.logs: Callable[[Case], Path | None] = lambda case: None
        """Returns the folder for the output of a case's program."""
        self.before_imports: BeforeImports | None = None
        self._in_place = in_place
        self._models: dict[str, str] = {}
        self._unconfirmed: dict[Case, CaseResult] = {}
        self._brief = False
        self._processes = 0  # summed over the current cases
        self._servers = Servers(self._device, (), {})
        self._snapshots: dict[str, TreeCopy] = {}
        self._ready: Ready  # from the first `prepare`

    def __exit__(self, *_: object) -> None:
        self.close()
        self._close_servers_except(())

    def close(self) -> None:
        """Stop all workers."""
        self.scheduler.close()

    @property
    def jobs(self) -> int:
        """The number of workers."""
        return self.scheduler.jobs

    def prepare(self, cases: Sequence[Case]) -> RunInfo:
        """Fetch and load all that the cases name, so that bad input stops a run at its start."""
        by_source = {case.source: case for case in cases}
        for case in by_source.values():
            self.source_of(case)
        for case in {case.tree: case for case in cases if case.tree}.values():
            self._models[case.tree] = sha256_of(self.snapshot_of(case).files)
        workloads = list(dict.fromkeys(map(workload_of, cases)))
        wanted = (w.preloaded_modules(self._function is not None) for w in workloads)
        preload = tuple(dict.fromkeys(chain(self._servers.preload, *wanted)))
        variables = workloads[0].import_variables(cases) if len(workloads) == 1 else {}
        imports = self._servers.preload, self._servers.variables
        is_new = not self.jobs or (preload, variables) != imports
        if is_new:
            self.close()
            self._close_servers_except(())
            self._servers = Servers(self._device, preload, variables)
        self._start_servers(list(by_source.values()))
        if is_new:
            jobs = self._jobs or min(
                filter(None, (w.default_jobs for w in workloads)), default=None
            )
            places, room = place_workers(self._ready.gpus, cases, jobs, self.first_gpu)
            self.scheduler.place(places, room)
        self.sources.try_on_extension(
            filter(None, by_source), lambda name: self._why_unfit(by_source[name])
        )
        self._processes = sum(case.processes for case in cases)
        self._fingerprint(cases)
        return self.describe()

    def describe(self) -> RunInfo:
        """Return the machine and the code of the cases that have been prepared."""
        return RunInfo(
            engine="cuda" if self._ready.gpus else "cpu",
            device=" and ".join(sorted({gpu.name for gpu in self._ready.gpus})) or "cpu",
            versions=self._ready.versions,
            graph_sources={name: source.sha256 for name, source in self.sources.by_name.items()},
            model_files={name: sha for name, sha in self._models.items() if sha},
            environment=machine.numeric_environment(),
        )

    def _start_servers(self, cases: Sequence[Case]) -> None:
        """Import the runtimes of these cases side by side, and close any other runtime's server."""
        runtimes = dict.fromkeys(map(self._runtime_of, cases))
        self._close_servers_except(runtimes)
        for runtime in runtimes:
            self._servers.start(runtime, self.before_imports)
        for case in cases:
            try:
                self._servers[self._runtime_of(case)]
            except UnfitPackage as misfit:
                self.sources.reject(str(case.source), str(misfit))
        self._ready = self._servers[self._runtime_of(cases[0]) if cases else Runtime()].ready

    def _fingerprint(self, cases: Sequence[Case]) -> None:
        by_file: dict[str, dict[str, Case]] = {}
        for case in (c for c in cases if c.loaded_code and c.loaded_code not in self._models):
            by_file.setdefault(case.loaded_code.rsplit(":", 1)[0], {})[case.loaded_code] = case
        for file, models in by_file.items():
            self.on_load(file)
            task = self._task("fingerprint", next(iter(models.values())), list(models.values()))
            self._models |= zip(
                models, self.scheduler.ask(task, f"load the model {file}"), strict=True
            )

    def _why_unfit(self, case: Case) -> str | None:
        try:
            error: str | None = self.scheduler.ask(
                self._task("try extension", case), "train one layer"
            )
        except UsageError as crash:
            return str(crash).rstrip(".")
        return error

    def source(self, name: str) -> GraphSource:
        """Return the graph source with this name, which is fetched on first use."""
        return self.sources[name]

    def source_of(self, case: Case) -> GraphSource | None:
        """Return the graph source that a case calls, if any."""
        return self.source(case.source) if case.source else None

    def snapshot_of(self, case: Case) -> TreeCopy:
        """Return the copy of a case's `tree`, which is made on first use."""
        if case.tree not in self._snapshots:
            self._snapshots[case.tree] = workload_of(case).snapshot(case.tree, self._folder)
        return self._snapshots[case.tree]

    def versions_of(self, case: Case) -> dict[str, str]:
        """Return the versions of Python and of the libraries in the runtime of a case."""
        return self._servers[self._runtime_of(case)].ready.versions

    def can_run(self, case: Case) -> bool:
        """Return whether the source of a case that was not prepared can be fetched and imported."""
        try:
            self._servers[self._runtime_of(case)]
        except UsageError:
            return False
        return True

    def batches(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        """Yield the cases in the batches and in the order in which `run` checks them fastest."""
        return batches(cases, self._runtime_of)

    def results(self, cases: Iterable[Case], confirm: bool = True) -> dict[Case, CaseResult]:
        """Check the cases, and return the result of each.

        Without `confirm`, a case whose runs are processes of their own is checked only once.
        """
        distinct = dict.fromkeys(cases)
        known = (
            {}
            if confirm
            else {c: self._unconfirmed[c] for c in distinct.keys() & self._unconfirmed}
        )
        new = [case for case in distinct if case not in known]
        self._processes = sum(case.processes for case in new)
        found = dict(self.run(self.batches(new), confirm))
        if not confirm:
            self._unconfirmed |= {
                c: r for c, r in found.items() if not workload_of(c).trains_in_worker
            }
        return known | found

    def run(
        self, work: Iterable[Sequence[Case]], confirm: bool = True
    ) -> Generator[Outcome, None, None]:
        """Yield each case's result as it becomes final. A batch stays with one worker."""
        self._brief = not confirm
        yield from self.scheduler.run(work, confirm)

    def reproducer(self, case: Case, result: CaseResult) -> str | None:
        """Return a script that shows the result without the harness, if the workload has one."""
        script: str | None = self.scheduler.ask(
            self._task("reproducer", case, result), "write a script"
        )
        return script

    def inspect(self, case: Case) -> Any:
        """Return what the case's trainer finds out about the code that the case loads."""
        return self.scheduler.ask(
            self._check_task(case)._replace(action="inspect"), "load that code"
        )

    def run_script(self, case: Case, path: Path) -> ScriptEnd:
        """Run a reproducer in a fresh worker."""
        try:
            end: ScriptEnd = self.scheduler.ask(self._task("run script", case, str(path)), "finish")
        except UsageError as crash:
            return ScriptEnd("crashed", str(crash))
        return end

    def _task(self, action: Any, case: Case, extra: object = None) -> WorkerTask:
        return WorkerTask(action, case, self.source_of(case), extra)

    def _check_task(self, case: Case) -> WorkerTask:
        gpus, logs = tuple(gpu.id for gpu in self._ready.gpus), str(self.logs(case) or "")
        launch = Launch(
            *(worker_environment(self._runtime_of(case)), gpus, self._timeout, logs),
            function=self._function,
            in_place=self._in_place,
            brief=self._brief,
            imported_with=tuple(self._servers.variables),
            has_room_for_both=2 * self._processes <= self.jobs,
            lacks_gpu=not gpus and self._device != "cpu",
            tree=str(self.snapshot_of(case).root) if case.tree else "",
            watched_lines=self.watched_lines(case),
        )
        return self._task("check", case, launch)

    def _runtime_of(self, case: Case) -> Runtime:
        return source.runtime if (source := self.source_of(case)) else Runtime()

    def _close_servers_except(self, needed: Collection[Runtime]) -> None:
        for runtime in self._servers.unneeded(needed):
            self.close()
            self._servers.close(runtime)

    def _fork(self, gpu: machine.Gpu | None, runtime: Runtime) -> Worker:
        with suppress(ServerDied):
            return Worker(self._servers[runtime], gpu, self._folder)
        self._servers.start(runtime)
        return Worker(self._servers[runtime], gpu, self._folder)
