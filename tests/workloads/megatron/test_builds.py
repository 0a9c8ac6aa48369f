"""The C++ builds of a rank: the lock around them, and the one that starts early."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from gradcheck_harness.workloads.megatron.jobs.job import parse_flags
from gradcheck_harness.workloads.megatron.running import adaptations

CHECKPOINTING = "megatron.core.activation_policy.recompute.checkpointing"


@pytest.fixture
def adapted(monkeypatch):
    """Returns a stand-in for Megatron's module that has the given build, as a rank adapts it."""

    def adapt(build):
        module = SimpleNamespace(_get_share_storage=build)
        monkeypatch.setitem(sys.modules, CHECKPOINTING, module)
        monkeypatch.setitem(sys.modules, "torch.utils.cpp_extension", SimpleNamespace())
        monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
        words = "--recompute-granularity", "selective", "--recompute-modules", "mla_up_proj"
        adaptations.adapt_builds(parse_flags(words))
        return module

    return adapt


def test_the_early_build_runs_once_and_the_training_gets_its_result(adapted):
    started, builders = threading.Event(), []

    def build():
        builders.append(threading.current_thread())
        started.set()
        return "the extension"

    module = adapted(build)
    assert started.wait(30)
    assert module._get_share_storage() == "the extension"
    assert (len(builders), threading.current_thread() in builders) == (1, False)


def test_the_training_gets_the_error_of_the_early_build(adapted):
    # After a failed build, torch skips the next one, and complains only of the missing library.
    errors = [RuntimeError("no compiler"), ImportError("cannot open shared object file")]
    started = threading.Event()

    def build():
        error = errors.pop(0)
        started.set()
        raise error

    module = adapted(build)
    assert started.wait(30)
    with pytest.raises(RuntimeError, match="no compiler"):
        module._get_share_storage()


def test_a_process_that_starts_during_a_build_does_not_keep_its_lock(tmp_path):
    lock = adaptations._FolderLock(tmp_path / "lock")
    lock.try_acquire()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock._held]):
        lock.release()
        assert subprocess.run(["flock", "--nonblock", tmp_path, "true"]).returncode == 0
