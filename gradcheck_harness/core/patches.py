"""Every patch to another library, every private name that we rely on, and the way to apply a patch.

A name is written as `module:attribute`, as in `torch.cuda:CUDAGraph.replay`. It is looked up only
in modules that are already imported, so applying a patch never imports a library. If a required
name is missing, the user is told that this version of the library is not supported.

This module is imported at the start of each checked process, so it imports little, and no torch.
The redirects of file functions have their own table, in `process/protection`.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import reduce
from typing import Any, NamedTuple, NoReturn

Make = Callable[[Any], object]
"""Takes the original attribute, and returns its replacement."""


class Library(NamedTuple):
    """A library that we patch, and where to find its version."""

    title: str
    module: str
    distribution: str


class Patch(NamedTuple):
    """One change to a library. An entry without targets only lists private names."""

    library: Library
    reason: str
    targets: tuple[str, ...] = ()
    """The attributes that are replaced. Each must exist."""
    optional: tuple[str, ...] = ()
    """The attributes that are replaced where they exist. A final `*` matches all submodules."""
    private: tuple[str, ...] = ()
    """Other undocumented names that must exist."""


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


TORCH = Library("torch", "torch", "torch")
_TE = Library("Transformer Engine", "transformer_engine", "transformer-engine")
_MEGATRON = Library("Megatron", "megatron.core", "megatron-core")
_TRITON = Library("Triton", "triton", "triton")
_PYTHON = Library("Python", "sys", "")
_GRAPH_METHODS = "{0}.capture_begin {0}.capture_end {0}.replay"
_MEMORY_STATISTICS = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
_EMULATED = (
    "CUDAGraph graph graph_pool_handle is_current_stream_capturing Stream Event stream "
    "current_stream default_stream synchronize make_graphed_callables"
)
_MEGATRON_LAYERS = "megatron.core.tensor_parallel.layers"

PATCHES: dict[str, Patch] = {
    # Private names that are used, and not replaced.
    "recorder": Patch(
        TORCH,
        "Every workload digests and copies tensors without disturbing the program's own modes.",
        private=(
            *_in("torch", "_foreach_mul _C._DisableAutocast"),
            *_in("torch._C", "_functorch.is_functorch_wrapped_tensor _functorch.get_unwrapped"),
            *_in("torch._utils", "_flatten_dense_tensors _unflatten_dense_tensors"),
            "torch.utils._python_dispatch:_disable_current_modes",
        ),
    ),
    "script recorder": Patch(
        TORCH,
        "A script's recorder turns on determinism, and tells training from torch's internal work.",
        private=(
            *_in(
                "torch._C",
                "_current_graph_task_id _are_functorch_transforms_active _DisableFuncTorch "
                "DisableTorchFunction _set_deterministic_algorithms "
                "_set_deterministic_fill_uninitialized_memory TensorBase.item",
            ),
            *_in("torch", "Tensor._is_view Tensor._version _guards.TracingContext.try_get"),
            "torch.utils._python_dispatch:TorchDispatchMode",
            "torch.utils._pytree:tree_leaves",
        ),
    ),
    "storage owners": Patch(
        TORCH,
        "On a GPU, a storage that only the recorder still holds has been freed by the script.",
        private=_in("torch", "_C._storage_Use_Count UntypedStorage._cdata"),
    ),
    "compiler exclusions": Patch(
        TORCH,
        "The recorder's wrappers must stay out of what torch.compile compiles.",
        private=_in("torch._dynamo", "eval_frame.skip_code disable"),
    ),
    "TE's capture flag": Patch(
        _TE,
        "A swapped-in graph.py must set the flag that the installed layers read.",
        private=_in(
            "transformer_engine.pytorch.graph",
            "set_capture_start set_capture_end is_graph_capturing",
        ),
    ),
    # The probes, in the runs that repeat a failure.
    "probes": Patch(
        TORCH,
        "The probes attribute each operation of a backward pass to the line of its forward pass.",
        private=_in(
            "torch._C",
            (
                "_current_autograd_node _autograd._get_sequence_nr _len_torch_dispatch_stack "
                "_DisableTorchDispatch"
            ),
        ),
    ),
    "module probes": Patch(
        TORCH,
        "Each call of a module is probed. A hook would not do, since a capture refuses hooks.",
        ("torch.nn:Module._call_impl",),
    ),
    "compiled regions": Patch(
        TORCH,
        "Compiled code is probed from outside, so that its kernels stay the same.",
        ("torch._inductor.output_code:CompiledFxGraph.__call__",),
    ),
    # The engines.
    "device count": Patch(
        TORCH,
        "Where NVML cannot count devices, torch would ask the driver, which breaks later forks.",
        ("torch.cuda:_device_count_nvml",),
        private=("torch.cuda:_is_compiled",),
    ),
    "replay count": Patch(
        TORCH,
        "The CUDA engine counts replays, to prove that the graphed run used its graphs.",
        ("torch.cuda:CUDAGraph.replay",),
    ),
    "claim before capture": Patch(
        TORCH,
        "Free memory is claimed before the first capture, to expose graphs that use freed memory.",
        ("torch.cuda:CUDAGraph.capture_begin",),
        private=_in("torch.cuda.memory", "_record_memory_history _snapshot"),
    ),
    "host and device": Patch(
        TORCH,
        "On the CPU engine, a user's layer must behave as if its tensors were on a GPU.",
        (
            "torch.autograd:_engine_run_backward",
            "torch:from_numpy",
            *_in(
                "torch.cuda", "is_current_stream_capturing synchronize manual_seed_all manual_seed"
            ),
        ),
    ),
    "emulated graphs": Patch(
        TORCH,
        "Without a GPU, a program's graphs and streams are emulated.",
        _in("torch.cuda", _EMULATED),
        optional=_in("torch.cuda.graphs", _EMULATED),
    ),
    "emulated accelerator graphs": Patch(
        TORCH,
        "Newer releases have a graph class for any accelerator, which is emulated too.",
        optional=_in("torch.accelerator", "Graph synchronize"),
    ),
    "capturable optimizers": Patch(
        TORCH,
        "An optimizer with capturable=True must accept CPU tensors when graphs are emulated.",
        optional=("torch.optim.*:_get_capturable_supported_devices",),
    ),
    # Every checked program.
    "CUDA graphs": Patch(
        TORCH,
        "The recorder must know of each capture and replay.",
        _in("torch.cuda", _GRAPH_METHODS.format("CUDAGraph")),
    ),
    "accelerator graphs": Patch(
        TORCH,
        "The recorder also watches the graph class that newer releases have for any accelerator.",
        optional=_in("torch.accelerator", _GRAPH_METHODS.format("Graph")),
    ),
    "compiled code without graphs": Patch(
        TORCH,
        "The eager run uses the same compiled kernels as the graphed run, but without graphs.",
        ("torch._inductor.cudagraph_trees:CUDAGraphTreeManager._run",),
    ),
    "static gradients": Patch(
        TORCH,
        "To compile an optimizer, Dynamo consults the last graph, and the eager run has none.",
        optional=("torch._dynamo.variables.optimizer:_is_static_for_cudagraphs",),
    ),
    "deterministic Inductor": Patch(
        TORCH,
        "In a fork of the worker, Inductor has already read the variable for this setting.",
        optional=("torch._inductor.config:deterministic",),
    ),
    "new secrets": Patch(
        _PYTHON,
        "A secret that the program puts into a variable must be hidden in reports too.",
        ("os:putenv",),
    ),
    # Scripts.
    "module construction": Patch(
        TORCH,
        "The recorder finds the script's models by noting each module that is built or copied.",
        _in("torch.nn", "Module.__init__ Module.__setstate__"),
    ),
    "optimizer steps": Patch(
        TORCH,
        "The recorder notes each optimizer, and each call of its `step`.",
        _in("torch.optim", "Optimizer.profile_hook_step Optimizer.add_param_group"),
    ),
    "scaled steps": Patch(
        TORCH,
        "A step that GradScaler skips is recorded too, since the other run must also skip it.",
        ("torch.amp:GradScaler.step",),
    ),
    "schedulers": Patch(
        TORCH,
        "A scheduler has no effect on a learning rate that a graph has captured as a number.",
        _in(
            "torch.optim.lr_scheduler",
            "LRScheduler.__init__ LRScheduler.step ReduceLROnPlateau.__init__",
        ),
    ),
    "backward passes": Patch(
        TORCH,
        "The recorder learns which graphs and which weights each backward pass reaches.",
        ("torch.autograd:_engine_run_backward",),
    ),
    "tensor reads": Patch(
        TORCH,
        "The values that the script reads back from tensors are compared between the runs.",
        _in(
            "torch",
            "Tensor.item Tensor.tolist Tensor.numpy Tensor.cpu Tensor.__bool__ Tensor.__float__ "
            "Tensor.__int__ Tensor.__array__ Tensor.__format__ Tensor.__repr__",
        ),
    ),
    "gradient reads": Patch(
        TORCH,
        "Whether a script looks at a gradient between two replays shows if they should add up.",
        ("torch:Tensor.grad",),
        private=("torch._C:TensorBase.grad",),
    ),
    "torch's graphed callables": Patch(
        TORCH,
        "The graphed run watches make_graphed_callables, and the eager run replaces it.",
        ("torch.cuda:make_graphed_callables",),
        optional=("torch.cuda.graphs:make_graphed_callables",),
    ),
    "TE's graphed callables": Patch(
        _TE,
        "The function is watched, replaced for an eager run, or taken from another graph.py.",
        ("transformer_engine.pytorch.graph:make_graphed_callables",),
        optional=("transformer_engine.pytorch:make_graphed_callables",),
    ),
    "no cuDNN benchmark": Patch(
        TORCH,
        "If a script turns this on, cuDNN picks kernels by timing them, and the runs differ.",
        ("torch.backends.cudnn:__class__.benchmark",),
    ),
    "memory statistics": Patch(
        TORCH,
        "A logged value that depends on memory use must be seen not to repeat between eager runs.",
        _in("torch.cuda", _MEMORY_STATISTICS),
        optional=_in("torch.cuda.memory", _MEMORY_STATISTICS),
    ),
    "GPU queries": Patch(
        TORCH,
        "A script that turns its graphs off without a GPU is told which line asked for one.",
        ("torch.cuda:is_available",),
    ),
    "immediate exit": Patch(
        _PYTHON,
        "A process that skips its exit handlers must still send its last step.",
        ("os:_exit",),
    ),
    "forked seeds": Patch(
        _PYTHON,
        "After a fork, Python seeds `random` from the system, so the runs would differ.",
        ("multiprocessing.process:BaseProcess._bootstrap",),
    ),
    "spawned seeds": Patch(
        _PYTHON,
        "Each spawned process needs a seed of its own that is the same in every run.",
        ("multiprocessing.spawn:prepare",),
    ),
    # Megatron jobs.
    "Megatron's steps": Patch(
        _MEGATRON,
        "Each training step and each evaluation is recorded.",
        _in("megatron.training.training", "train_step evaluate"),
    ),
    "Megatron's parser": Patch(
        _PYTHON,
        "A job's flags, their spelling and their choices come from the user's own Megatron.",
        ("argparse:ArgumentParser.parse_known_args",),
    ),
    "unwritten checkpoints": Patch(
        _MEGATRON,
        "A job does all that it does around saving a checkpoint, but writes none.",
        optional=("megatron.training.training:save_checkpoint",),
    ),
    "tolerated NaN": Patch(
        _MEGATRON,
        "Megatron's check for NaN runs, but must not end a run before it can be compared.",
        optional=("megatron.core.rerun_state_machine:RerunStateMachine.validate_result",),
    ),
    "lasting buckets": Patch(
        _MEGATRON,
        "Without overlap Megatron would merge its buckets, and so add up in another order.",
        ("megatron.core.distributed:DistributedDataParallelConfig.__setattr__",),
    ),
    "separate embedding backward": Patch(
        _MEGATRON,
        "The plain job adds up a shared weight's gradients as the overlapped schedule does.",
        _in(
            "megatron.core.models.common.embeddings.language_model_embedding",
            "LanguageModelEmbedding.forward",
        ),
        private=("torch.autograd:Variable._execution_engine.queue_callback",),
    ),
    "APEX check": Patch(
        _MEGATRON,
        "Without APEX, Megatron would refuse a job that asks for fused gradient accumulation.",
        optional=_in(_MEGATRON_LAYERS, "_grad_accum_fusion_available"),
    ),
    "unfused linear layers": Patch(
        _MEGATRON,
        "Without APEX, Megatron's own linear layers must accumulate gradients without fusion.",
        _in(_MEGATRON_LAYERS, "ColumnParallelLinear.__init__ RowParallelLinear.__init__"),
    ),
    "dataset helper": Patch(
        _MEGATRON,
        "Runs that overlap must not build the dataset helper at the same time.",
        ("megatron.core.datasets.utils:compile_helpers",),
    ),
    "extension lock": Patch(
        TORCH,
        "A lock file that a killed rank left behind would block the user's next training.",
        optional=("torch.utils.cpp_extension:FileBaton",),
    ),
    "early build": Patch(
        _MEGATRON,
        "The extension for recomputation takes 25 s to build, which can overlap a rank's start-up.",
        optional=("megatron.core.activation_policy.recompute.checkpointing:_get_share_storage",),
    ),
    "one compiler thread": Patch(
        TORCH,
        "By default, each rank would start one compiler process for each core.",
        ("torch._inductor.config:compile_threads",),
    ),
    "no autotuning": Patch(
        _TRITON,
        "On a shared GPU, timing kernels is slow, and two runs could choose different ones.",
        ("triton.runtime.autotuner:Autotuner.prune_configs",),
    ),
    "short argument errors": Patch(
        _PYTHON,
        "For a bad flag, Megatron would print a usage text of 400 lines.",
        ("argparse:ArgumentParser.error",),
    ),
}
_refusals: list[Callable[[str], NoReturn]] = []


def patch(name: str, make: Make | Mapping[str, Make]) -> ExitStack:
    """Apply a registered patch. It is permanent, unless the result is used in a `with` statement.

    `make` builds each target's replacement. A mapping gives one such function for each attribute
    name. If several modules export the same object, they all get the same replacement.
    """
    require(name)
    targets = (*PATCHES[name].targets, *PATCHES[name].optional)
    undo, made = ExitStack(), dict[tuple[str, int], object]()
    for owner, attribute, original in [found for target in targets for found in _find(target)]:
        if (key := (attribute, id(original))) not in made:
            made[key] = (make[attribute] if isinstance(make, Mapping) else make)(original)
        setattr(owner, attribute, made[key])
        undo.callback(setattr, owner, attribute, original)
    return undo


def always(replacement: object) -> Make:
    """Return a `make` for a replacement that does not need the original."""
    return lambda _: replacement


def require(name: str) -> None:
    """Stop with a usage error if the library lacks a name that this entry needs."""
    entry = PATCHES[name]
    if missing := [needed for needed in (*entry.targets, *entry.private) if not _find(needed)]:
        from .errors import UsageError

        title = entry.library.title
        text = (
            f"{title} {_version(entry.library)} is not supported: it has no "
            f"`{missing[0].replace(':', '.')}`, which gradcheck-harness relies on. Your code is "
            f"not at fault. Use another version of {title}, or a newer gradcheck-harness."
        )
        if _refusals:
            _refusals[-1](text)
        raise UsageError(text) from None


def refuse_with(refuse: Callable[[str], NoReturn]) -> None:
    """Pass the message about an unsupported version to this function, instead of raising it.

    In a checked process, patches are applied inside the program's own `import` statements. An
    exception would look like the program's own there, and the program could catch it.
    """
    _refusals.append(refuse)


def _find(name: str) -> list[tuple[object, str, object]]:
    """Return the owner, the attribute and the value of each match for a registered name."""
    module, _, path = name.partition(":")
    *parents, attribute = path.split(".")
    modules = [module]
    if module.endswith("*"):
        modules = [imported for imported in list(sys.modules) if imported.startswith(module[:-1])]
    found: list[tuple[object, str, object]] = []
    for imported in modules:
        with suppress(KeyError, AttributeError):
            owner = reduce(getattr, parents, sys.modules[imported])
            found.append((owner, attribute, getattr(owner, attribute)))
    return found


def _version(library: Library) -> str:
    if library is _PYTHON:
        return sys.version.split()[0]
    from importlib import metadata

    # A package that is still being imported may not have set its `__version__` yet.
    with suppress(metadata.PackageNotFoundError):
        module = sys.modules.get(library.module)
        return str(getattr(module, "__version__", None) or metadata.version(library.distribution))
    return "(unknown version)"
