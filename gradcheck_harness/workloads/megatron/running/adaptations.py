"""The changes that let a Megatron job run here. The eager and the graphed run get the same."""

import ctypes
import fcntl
import inspect
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial, partialmethod
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any

from torch.nn import Module

from ....core.errors import Unsupported
from ....core.gaps import Gap
from ....core.patches import always, patch, require
from ....devices.cuda import swap_in
from ....devices.emulation.loader import te_function
from ....devices.machine import installed_version
from ....devices.recipes import require_recipe
from ....record.live.imports import after_import, patch_on_import
from ....record.live.link import Link
from ....sources.files import GraphSource
from ....sources.releases import NEWEST_TESTED, predates
from ..case import recipe_of
from ..jobs.graphs import impl_of, recomputed
from ..jobs.hybrid import pattern_of
from ..jobs.job import Flags

_DISCARD_THEIR_OUTPUT = {"layernorm", "mla_up_proj", "moe_act"}
_FLASH_MODULES = ("flash_attn", "flash_attn_3", "flash_attn_interface")
_CU_CTX_SCHED_BLOCKING_SYNC = 4
_NO_APEX = "APEX is not installed, so the output layer adds up its gradient without fusion."


def adapt_builds(flags: Flags) -> None:
    """Put locks around the builds, and start a slow build early if the job will need it."""
    after_import("megatron.core.datasets.utils", _guard_dataset_helper)
    patch_on_import("extension lock", always(_FolderLock))
    if recomputed(flags) & _DISCARD_THEIR_OUTPUT:
        patch_on_import("early build", _build_early)


class _FolderLock:
    """A lock on a file's folder, which is released when its process ends.

    torch's own lock is a file. If a killed rank left that file behind, the user's next training
    would wait for ever.
    """

    def __init__(self, file: str | Path) -> None:
        self._folder = Path(file).parent

    def try_acquire(self) -> bool:
        self._held = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._held, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        fcntl.flock(self._held, fcntl.LOCK_UN)  # A process forked during the build shares the lock.
        os.close(self._held)


def _guard_dataset_helper(utils: ModuleType) -> None:
    makefile = Path(str(utils.__file__)).with_name("Makefile")
    patch("dataset helper", lambda compile_helpers: partial(_make, makefile, compile_helpers))


def _make(makefile: Path, compile_helpers: Callable[[], None]) -> None:
    if makefile.exists():  # The wheel has no Makefile, since its helper is already built.
        (lock := _FolderLock(makefile)).try_acquire()
        compile_helpers()
        lock.release()


def _build_early(build: Callable[[], object]) -> Callable[[], object]:
    """Start a build in the background, and return a function that waits for its result.

    The training thread must not call `build` itself. If two threads load one pybind11 extension at
    the same time, one of them can get a module without functions.
    """
    outcome = Future[object]()

    def run() -> None:
        try:
            outcome.set_result(build())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()  # A rank that fails early exits without waiting.
    return outcome.result


def adapt(flags: Flags, source: GraphSource | None, link: Link) -> None:
    """Prepare this rank for the job, and swap in the graph.py under test if there is one."""
    if not link.order.emulated:
        if recipe := recipe_of(flags):
            require_recipe(recipe)
        _require_packages(flags)
        _sleep_while_waiting()
    adapt_builds(flags)
    patch_on_import("unwritten checkpoints", always(_read_checkpoint_state))
    patch_on_import("tolerated NaN", _never_fatal)
    after_import("megatron.core.tensor_parallel.layers", partial(_do_without_apex, flags, link))
    patch_on_import("no autotuning", _first_config_only)
    patch_on_import("one compiler thread", always(1))
    if source and source.is_swapped:
        if "--delay-wgrad-compute" in flags and "backward_dw" not in source.names():
            raise Unsupported(f"the graph.py of {source.name} has no delayed weight gradients")
        patch_on_import("TE's graphed callables", always(partial(_make_graphs, source, link)))


def _require_packages(flags: Flags) -> None:
    """Raise `Unsupported` if the job needs an optional package that is not installed."""
    if flags.text("--attention-backend") == "flash" and not any(map(find_spec, _FLASH_MODULES)):
        raise Unsupported(
            "--attention-backend flash needs the package flash-attn, which is not installed. "
            "Install it, or end the command with `-- --attention-backend fused`"
        )
    if "M" in pattern_of(flags) and not all(map(find_spec, ("mamba_ssm", "causal_conv1d"))):
        raise Unsupported(
            "Mamba layers need the packages mamba-ssm and causal-conv1d. Install both"
        )


def _read_checkpoint_state(_: int, model: Sequence[Module], *__: Any, **___: Any) -> None:
    """Stand in for `save_checkpoint`: collect the model's state, and write nothing."""
    for chunk in model:
        chunk.state_dict()


def _never_fatal(validate: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: validate(*args, **kwargs | {"fatal": False})


def _sleep_while_waiting() -> None:
    """Make this rank sleep while it waits for the GPU.

    Ranks that share a GPU mostly wait for their turn, and by default each would keep a core busy.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxSetFlags_v2(0, _CU_CTX_SCHED_BLOCKING_SYNC)


def _do_without_apex(flags: Flags, link: Link, layers: Any) -> None:
    """Turn off fused gradient accumulation in Megatron's own linear layers, if APEX is missing.

    TE's layers do not need APEX, and keep their fusion.
    """
    if getattr(layers, "_grad_accum_fusion_available", True):
        return
    patch("APEX check", always(True))

    def build_unfused(layer: Any, build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        if layer.gradient_accumulation_fusion and impl_of(flags) == "full_iteration":
            link.remarks.gaps.append(Gap("flag", _NO_APEX))  # Only this graph holds that layer.
        elif layer.gradient_accumulation_fusion:
            link.remarks.notes.append(_NO_APEX)
        layer.gradient_accumulation_fusion = False

    patch("unfused linear layers", partial(partialmethod, build_unfused))


def _first_config_only(prune: Callable[..., Any]) -> Callable[..., Any]:
    """Leave Triton's autotuner a single configuration, so that it has nothing to choose."""
    return lambda *args, **kwargs: prune(*args, **kwargs)[:1]


def _make_graphs(source: GraphSource, link: Link, *args: Any, **given: Any) -> Any:
    """Call the `make_graphed_callables` of the graph.py under test.

    Megatron picks its arguments by the installed TE's version, so an older release is called
    without the arguments that it lacks. Any other file gets all of them, since a renamed argument
    would break the real job too.
    """
    if link.order.emulated:
        make = te_function(source)
    else:
        require("TE's capture flag")
        make = swap_in(source.code())["make_graphed_callables"]
    offered = inspect.signature(make).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in offered.values())
    installed = installed_version("transformer-engine") or NEWEST_TESTED
    if takes_any or not (source.is_release and predates(source.name, installed)):
        return make(*args, **given)
    if (
        len(set(given.get("_num_layers_per_chunk", ()))) > 1
        and "_num_layers_per_chunk" not in offered
    ):
        raise Unsupported(f"the graph.py of {source.name} has no uneven chunks")
    switches, switch = given.get("fp8_enabled"), offered.get("fp8_enabled")
    if isinstance(switches, tuple) and switch and switch.annotation in (bool, "bool"):
        if len(set(switches)) > 1:
            raise Unsupported(f"the graph.py of {source.name} has one FP8 switch for all layers")
        given["fp8_enabled"] = switches[0]
    for name in sorted(given.keys() - offered.keys()):
        text = f"The graph.py of {source.name} has no `{name}`, so it ran without that argument."
        link.remarks.gaps.append(Gap("argument", text))
    return make(*args, **{name: value for name, value in given.items() if name in offered})
