"""The emulated graphs behave as CUDA graphs do, where it matters to graph.py."""

import gc
import sys
import weakref

import pytest
import torch

from gradcheck_harness.devices.emulation import loader
from gradcheck_harness.devices.emulation.errors import FreedMemory, HostReadRefused
from gradcheck_harness.devices.emulation.graph import Graph, capture
from gradcheck_harness.devices.emulation.pool import MemoryPool, address
from gradcheck_harness.sources.files import resolve


def test_replay_reads_fixed_memory_and_runs_no_python():
    static, graph, calls = torch.ones(4), Graph(), []
    with capture(graph):
        calls.append(1)
        output = (static * len(calls)).view(2, 2) + 1
    static.fill_(5)
    graph.replay()
    assert (output.tolist(), calls) == ([[6, 6], [6, 6]], [1])


def test_in_place_operations_wait_for_replay():
    counter, graph = torch.zeros(1), Graph()
    with capture(graph):
        counter.add_(1)
    assert counter == 0
    graph.replay()
    graph.replay()
    assert counter == 2


def test_capture_draws_no_random_numbers_and_replay_draws_as_eager():
    torch.manual_seed(0)
    expected = torch.rand(3)
    torch.manual_seed(0)
    with capture(graph := Graph()):
        output = torch.rand(3)
    graph.replay()
    assert torch.equal(output, expected)


def test_a_freed_block_is_reused_and_poisoned():
    static, pool, first, second = torch.ones(4), MemoryPool(), Graph(), Graph()
    with capture(first, pool):
        kept, dropped = static + 1, static + 2
    pointer = address(dropped)
    del dropped
    with capture(second, pool):
        reused = (static + 3).data_ptr()
    first.replay()
    assert pointer.tolist() == [3] * 4
    second.replay()
    assert reused == pointer.data_ptr()
    assert pointer.isnan().all()
    assert kept.tolist() == [2] * 4


@pytest.mark.parametrize(
    "free",
    [
        list.clear,
        lambda held: held.append(address(held.pop())),
        lambda held: held[0].set_(),
        lambda held: held[0].untyped_storage().resize_(0),
    ],
    ids=["dropped", "only a pointer left", "rebound", "resized"],
)
def test_a_graph_keeps_no_earlier_tensor_alive(free):
    held = [torch.ones(4)]
    with capture(graph := Graph()):
        output = held[0] * 2
    graph.replay()
    assert output.tolist() == [2] * 4
    free(held)
    with pytest.raises(FreedMemory, match=r"shape \[4\]"):
        graph.replay()


def test_memory_is_given_back():
    static, pool, graph = torch.ones(4), MemoryPool(), Graph()
    with capture(graph, pool):
        output = (static + 1) * 2
    memory = [weakref.ref(part) for part in (*pool._blocks, *graph.borrowed)]
    del pool, graph, output
    gc.collect()
    assert [part() for part in memory] == [None] * 3


@pytest.mark.parametrize(
    "read",
    [float, bool, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, lambda t: t[t > 0]],
)
def test_a_host_read_raises(read):
    static = torch.ones(1)
    with pytest.raises(HostReadRefused), capture(Graph()):
        read(static)


def test_the_pools_own_reads_are_no_host_reads():
    static = torch.ones(4, requires_grad=True)
    with capture(graph := Graph()):
        output = static * 2
        # The engine itself, since only older torch keeps the guard on through `backward`.
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((output,), (torch.ones(4),), False, False, (), True, True)
    graph.replay()
    assert static.grad.tolist() == [2] * 4


def test_loading_leaves_the_real_modules_alone():
    before = torch.cuda.graph
    loader.te_function(resolve("installed"))
    assert torch.cuda.graph is before
    assert not [name for name in sys.modules if name.startswith("transformer_engine")]
