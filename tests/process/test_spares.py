"""Workers that start ahead of need."""

from types import SimpleNamespace

from gradcheck_harness import verify
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.devices.machine import Gpu
from gradcheck_harness.process import pool
from gradcheck_harness.process.balance import place_workers
from gradcheck_harness.process.processes import Spares

from ..helpers import SMALL, wrapped

GPU = Gpu("0", "any", 20 << 30)


def test_spares_grow_with_use_as_far_as_there_is_room():
    started, stopped = [], []
    task, other = (SimpleNamespace(runtime=name) for name in ("one", "other"))

    def start(_, runtime):
        started.append(
            SimpleNamespace(send=lambda _: None, server=SimpleNamespace(runtime=runtime))
        )
        return started[-1]

    spares = Spares({GPU: 2}, start, stopped.append)
    assert spares.take(GPU, task) is None
    spares.refill(GPU, task)
    assert len(started) == 1
    assert [spares.take(GPU, task) for _ in range(3)] == started[:3]
    assert (spares.take(GPU, other), stopped) == (None, started[3:5])
    spares.refill(GPU, other)
    assert (len(started), list(spares.drain())) == (6, started[5:])  # Another runtime starts anew.


def test_spares_get_only_the_memory_that_workers_leave():
    rooms = [place_workers([GPU], [make_case({})], jobs, 0)[1][GPU] for jobs in (2, 5, 6, 7)]
    assert rooms == [2, 3, 1, -1]


def test_a_spare_is_as_fresh_as_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "place_workers", lambda *_: ([GPU], {GPU: 1}))
    spoil = """
    if os.environ.get("POISONED"):
        modules[0].weight.register_hook(lambda gradient: 2 * gradient)
    os.environ["POISONED"] = "1"
    """
    source = wrapped(tmp_path, after=spoil)
    cases = verify(graph_source=source, chunks=1, layers=1, device="cpu", **SMALL).cases
    assert set(cases.status) == {"pass"}
    assert cases.reason.str.contains("passed in two fresh processes").sum() == 2
