"""What a digest tells apart, for every type that a recorder may be handed."""

import math
import sys
from itertools import product

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from gradcheck_harness.record import digest as digests
from gradcheck_harness.record.digest import PendingDigests, checksum_on_device

from ..helpers import run

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
FLOATS = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.complex128, torch.complex64, torch.complex32),
]
WHOLE = [
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8, torch.bool),
]
every_dtype = pytest.mark.parametrize("dtype", FLOATS + WHOLE, ids=str)
# The largest length spans three pieces.
LENGTHS = st.integers(2, 40) | st.just(2 * digests._PIECE + 5)
PLACES, SEEDS = st.integers(0, 10**9), st.integers(0, 10**6)
quick = settings(max_examples=12)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def digest(request):
    return lambda *tensors: PendingDigests([t.to(request.param) for t in tensors]).fetch()


def raw(dtype, length, seed):
    """Return random bytes, a row per element."""
    generator = torch.Generator().manual_seed(seed)
    shape = length, dtype.itemsize
    return torch.randint(2 if dtype == torch.bool else 256, shape, generator=generator).byte()


def typed(data, dtype):
    return data.view(dtype).flatten()


def differ(left, right, dtype):
    """Whether two elements are other numbers, by Python's rules. NaN has a test of its own."""
    values = [typed(row[None], dtype).item() for row in (left, right)]
    return values[0] != values[1] and all(value == value for value in values)


@every_dtype
@quick
@given(LENGTHS, SEEDS, PLACES, PLACES)
@example(2 * digests._PIECE + 5, 1, 3, 3 + digests._PIECE)
def test_two_swapped_elements(digest, dtype, length, seed, first, second):
    data, places = raw(dtype, length, seed), [first % length, second % length]
    assume(differ(*data[places], dtype))
    swapped = data.clone()
    swapped[places] = data[places[::-1]]
    before, after = digest(typed(data, dtype), typed(swapped, dtype))
    assert before.checksum != after.checksum


@every_dtype
@quick
@given(LENGTHS, SEEDS, PLACES, st.booleans())
def test_each_flipped_bit(digest, dtype, length, seed, place, zero):
    data = raw(dtype, length, seed)
    data[place % length] *= not zero  # from zero, a flip gives the smallest numbers
    bits = range(1 if dtype == torch.bool else 8 * dtype.itemsize)
    flips = []
    for bit in bits if length < 100 else [bits[seed % len(bits)]]:
        flipped = data.clone()
        flipped[place % length, bit // 8] ^= 1 << bit % 8
        if differ(data[place % length], flipped[place % length], dtype):
            flips.append(typed(flipped, dtype))
    assume(flips)
    before, *after = digest(typed(data, dtype), *flips)
    assert before.checksum not in [found.checksum for found in after]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@quick
@given(LENGTHS, SEEDS, PLACES)
def test_a_nan_from_a_number(digest, dtype, length, seed, place):
    numbers = torch.rand(length, generator=torch.Generator().manual_seed(seed)) + 1
    spoiled = numbers.clone()
    spoiled[place % length] = math.nan
    before, after = digest(numbers.to(dtype), spoiled.to(dtype))
    assert before.checksum != after.checksum
    assert (1 <= before.peak <= 2, math.isnan(after.peak)) == (True, True)


def test_only_values_shape_and_type_count(digest):
    matrix = torch.arange(6.0).view(2, 3)
    same = digest(matrix, matrix.T.contiguous().T, matrix.where(matrix != 0, -0.0))
    assert same == digest(matrix) * 3
    others = digest(matrix, matrix.view(3, 2), matrix.view(torch.int32), -matrix, matrix.flip(0))
    assert len(set(others)) == 5
    assert len(set(digest(torch.tensor(1.0), torch.empty(0), torch.empty(0, 3)))) == 3


def test_equal_changes_do_not_cancel(digest):
    zeros, ones = torch.zeros(4), torch.tensor([1.0, 1.0, 0.0, 0.0])
    assert len({found.checksum for found in digest(zeros, ones, ones.flip(0), -ones)}) == 4


def test_changes_at_the_same_place_of_two_pieces_do_not_cancel(digest):
    """With weights in a simple ratio, some pair of these amounts would."""
    tensor, checksums = torch.zeros(digests._PIECE + 1, dtype=torch.int32), set()
    amounts = list(product(range(-4, 5), repeat=2))
    for tensor[0], tensor[-1] in amounts:
        checksums.add(digest(tensor)[0].checksum)
    assert len(checksums) == len(amounts)


def test_autocast_changes_no_digest(digest):
    halves = torch.ones(3, dtype=torch.float16), torch.zeros(3, dtype=torch.float16)
    plain = digest(*halves)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16):
        assert digest(*halves) == plain


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs torch 2.8")
def test_four_bit_floats_are_told_apart(digest):
    packed = [torch.tensor([1, n], dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for n in (2, 18)]
    assert len(set(digest(*packed, packed[0].clone()))) == 2


@pytest.mark.gpu
def test_tes_grouped_tensor_has_a_digest():
    code = """
import transformer_engine.pytorch as te
from gradcheck_harness.record.digest import PendingDigests
from gradcheck_harness.record.live.tensors import local
layers = [te.GroupedLinear(2, 16, 16, bias=False, single_grouped_weight=True) for _ in "ab"]
weights = [next(layer.parameters()) for layer in (*layers, layers[0])]
print(type(weights[0]).__name__, len(set(PendingDigests(list(map(local, weights))).fetch())))
"""
    finished = run(sys.executable, "-c", code)
    assert finished.out.split() == ["GroupedTensor", "2"], finished.err


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_kernel_gives_the_digests_of_the_plain_one(dtype):
    code = f"""
import torch
from gradcheck_harness.record import digest
tensors = [torch.randn(n).to({dtype}) for n in (1 << 20, 3_000_001, 1 << 21, 1 << 21)]
tensors[1][-1], tensors[1][5], tensors[2][77] = 1e-40, -0.0, float("-inf")
tensors[3] = tensors[3].view(1024, -1).t()
on_gpu = [tensor.cuda() for tensor in tensors]
assert all(map(digest._is_for_fused_kernel, on_gpu))
assert digest.PendingDigests(on_gpu).fetch() == digest.PendingDigests(tensors).fetch()
on_gpu[0][9] = float("nan")
print(digest.PendingDigests(on_gpu).fetch()[0].peak)
"""
    finished = run(sys.executable, "-c", code)
    assert finished.out.strip() == "nan", finished.err


@pytest.mark.parametrize("length", [1, 7, 2**15, 2**17 + 1, 2**20])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.bool])
def test_a_probes_checksum_is_that_of_the_digest(length, dtype, device):
    tensor = torch.randn(length, 2, device=device).relu().neg().to(dtype)[:, 0]
    [expected] = PendingDigests([tensor]).fetch()
    assert checksum_on_device(tensor).tolist() == [expected.checksum]
