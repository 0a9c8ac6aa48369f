"""The fork servers of one pool, of which each runtime has one."""

from collections.abc import Collection

from ..core.errors import UnfitPackage, UnloadablePackage, UsageError
from ..sources.runtimes import Runtime
from .messages import BeforeImports
from .processes import ForkServer, fork_server


class Servers:
    """Starts each runtime's server on demand. All have the same imports and variables."""

    def __init__(self, device: str, preload: tuple[str, ...], variables: dict[str, str]) -> None:
        self._device, self.preload, self.variables = device, preload, variables
        self._by_runtime: dict[Runtime, ForkServer] = {}

    def start(self, runtime: Runtime, before_imports: BeforeImports | None = None) -> ForkServer:
        """Return the runtime's server without waiting for it. One that has died is replaced."""
        if runtime not in self._by_runtime or not self._by_runtime[runtime].alive:
            settings = self._device, self.preload, self.variables
            self._by_runtime[runtime] = fork_server(*settings, runtime, before_imports)
        return self._by_runtime[runtime]

    def __getitem__(self, runtime: Runtime) -> ForkServer:
        """Wait for the runtime's imports. Raise `UnfitPackage` if a tree needs its own build."""
        server = self._by_runtime.get(runtime) or self.start(runtime)
        try:
            server.ready  # noqa: B018 - waits
        except UsageError as error:
            del self._by_runtime[runtime]
            if runtime.is_default or (isinstance(error, UnfitPackage) and not runtime.python):
                raise
            kind = UnloadablePackage if isinstance(error, UnloadablePackage) else UsageError
            raise kind(f"cannot load the Transformer Engine of {runtime.name}: {error}") from None
        return server

    def unneeded(self, needed: Collection[Runtime]) -> list[Runtime]:
        """Return the runtimes whose servers should be closed, since each holds a gigabyte.

        The default server always stays, so that another pool can use it.
        """
        return [r for r in self._by_runtime if not r.is_default and r not in needed]

    def close(self, runtime: Runtime) -> None:
        """Stop a runtime's server."""
        self._by_runtime.pop(runtime).close()
