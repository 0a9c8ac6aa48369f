"""The parts of the GPU's watch for freed memory that need no GPU."""

from hypothesis import given
from hypothesis import strategies as st

from gradcheck_harness.devices.freed_memory import find_write, requests_that_fill

MIB = 1 << 20
FREE_BLOCKS = st.lists(
    st.tuples(
        st.sampled_from([0, 7]), st.just("small"), st.integers(1, 4096).map(lambda n: 512 * n)
    )
    | st.tuples(
        st.sampled_from([0, 7]), st.just("large"), st.integers(2, 40).map(lambda n: MIB * n)
    )
)


def segment(stream, kind, size, pool=(0, 0)):
    blocks = [{"size": 512, "state": "active_allocated"}, {"size": size, "state": "inactive"}]
    return {"stream": stream, "segment_type": kind, "segment_pool_id": pool, "blocks": blocks}


@given(FREE_BLOCKS)
def test_the_claims_take_every_free_byte_from_a_best_fit_allocator(free):
    segments = [*(segment(*block) for block in free), segment(7, "small", 512, pool=(0, 1))]
    for stream, size in requests_that_fill(segments):
        kind = "small" if size <= MIB else "large"
        best = min(block for block in free if block[:2] == (stream, kind) and block[2] >= size)
        free.remove(best)
        free.append((stream, kind, best[2] - size))
    assert not any(size for _, _, size in free)


def test_a_write_is_put_down_to_the_first_tensor_freed_there():
    def free(address, size, file):
        stack = [("/lib/torch/nn/module.py", "call"), ("/a/jit.py", "wrapper"), (file, "forward")]
        frames = [{"filename": path, "name": name, "line": 9} for path, name in stack]
        return {"addr": address, "size": size, "frames": frames}

    frees = [free(0, 512, "/a/before.py"), free(512, 64, "/a/it.py"), free(512, 8, "/a/later.py")]
    assert find_write([512], frees)[:2] == (64, "it.py:9")
    assert find_write([576], frees)[:2] == (None, "")
