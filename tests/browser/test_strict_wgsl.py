"""Valid kernels whose plain translation a browser would refuse."""

import math

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, f32, i32, u32

from .device import find


@pytest.fixture(
    autouse=True,
)
def _in_chromium():
    with find():
        yield


def test_integer_constants_that_wgsl_rejects():
    @ff.kernel
    def run(x: Array[i32], out: Array[i32]):
        n, top = x[0], u32(0xFFFFFFFF)
        out[0], out[1], out[2], out[3] = n // 0, n % 0, n << 32, n >> 40
        out[4], out[5], out[6] = i32(top + 2), i32(top << 4), i32(u32(1) - top)
        out[7], out[8], out[9] = i32(1) << 31, ff.clamp(n, 5, 3), n * 0 + -2147483648
        out[10], out[11], out[12] = i32(f32(3e9)), i32(u32(f32(-1.0))), n & 6 ^ n | n << n + 1
        out[13], out[14] = i32(n < 9 and n > 2 or n == 0), i32((n < 3) == (n > 3))  # noqa: RUF021

    out = np.zeros(15, np.int32)
    run(np.int32([7]), out, threads=1)
    low = -(2**31)
    assert out.tolist() == [0, 0, 0, 0, 1, -16, 2, low, 3, low, 2**31 - 1, 0, 1793, 1, 0]


@pytest.mark.parametrize("fast_math", [False, True])
def test_float_constants_that_wgsl_rejects(fast_math):
    @ff.kernel(fast_math=fast_math)
    def run(x: Array[f32], out: Array[f32]):
        big, zero, minus = f32(3e38), f32(0.0), f32(-1.0)
        out[0], out[1], out[2], out[3] = big * 10, big + big, x[0] / zero, ff.exp(f32(100.0))
        out[4], out[5], out[6] = ff.exp2(f32(200.0)), ff.rsqrt(zero), -ff.log(zero)
        out[7], out[8] = ff.fma(big, big, big), ff.bitcast(u32(0x7F800000), f32)
        out[9], out[10], out[11], out[12] = ff.sqrt(minus), zero / zero, ff.log2(minus), x[0] % zero
        out[13], out[14] = ff.clamp(x[0], 5.0, 3.0), min(x[0], math.inf)

    out = np.zeros(15, np.float32)
    run(np.float32([7]), out, threads=1)
    assert out[13:].tolist() == [3, 7]
    if not fast_math:
        np.testing.assert_array_equal(out[:13], [np.inf] * 9 + [np.nan] * 4)


@pytest.mark.parametrize("type", [ff.f16, ff.bf16])
def test_narrow_constants_that_wgsl_rejects(type):
    @ff.kernel
    def run(out: Array[type]):
        out[0], out[1], out[2], out[3] = 3.4e38, -math.inf, math.nan, type(f32(3.4e38))

    out = np.zeros(4, type.dtype)
    run(out, threads=1)
    np.testing.assert_array_equal(out.astype(np.float32), [np.inf, -np.inf, np.nan, np.inf])


def test_constant_indices_out_of_bounds_on_a_path_not_taken():
    @ff.kernel(block=4)
    def run(x: Array[i32], out: Array[i32]):
        mine, ours = ff.local(i32, 4), ff.shared(i32, 4)
        ours[ff.thread_id()] = 1
        ff.barrier()
        total = 0
        for k in ff.unroll(range(6)):
            if k < x[0]:
                at = i32(k) + ff.thread_id() * 0
                mine[at] += k
                total += mine[at] + ours[at]
            if k > x[0] + 9:
                total += x[i32(k) + ff.thread_id() * 0 - 9]
        out[ff.thread_id()] = total

    out = np.zeros(4, np.int32)
    run(np.int32([4]), out, blocks=1)
    assert out.tolist() == [10] * 4


def test_barriers_under_conditions_that_only_fourfold_knows_to_be_uniform():
    @ff.kernel(block=32)
    def run(
        out: Array[i32],
        a: Array[i32],
        b: Array[i32],
        c: Array[i32],
        d: Array[i32],
        e: Array[i32],
        f: Array[i32],
        g: Array[i32],
        limit: Array[ff.u8],
    ):
        t = ff.thread_id()
        total = a[t] + b[t] + c[t] + d[t] + e[t] + f[t] + g[t]
        for _ in range(limit[ff.block_id()]):
            total = ff.block_max(total) + t
        while ff.block_min(total) < 200:
            total += ff.block_broadcast(t, 31)
        if ff.block_sum(t) > 0 and ff.subgroup_size() > 0:
            ff.barrier()
            out[t] = total

    ones, out = ff.asarray(np.ones(32, np.int32)), np.zeros(32, np.int32)
    run(out, *[ones] * 7, np.uint8([2]), blocks=1)
    np.testing.assert_array_equal(out, 38 + 6 * 31 + np.arange(32))


def test_a_reduction_that_guards_a_barrier_and_is_then_folded_away():
    @ff.func
    def first(a, b):
        return a

    @ff.kernel(block=32)
    def run(x: Array[u32], out: Array[u32]):
        found = ff.block_reduce((x[1] % out[1] | 1, out[1] | x[1]), first)[1]
        if 31 < i32(1269777258) <= i32(found):
            pass
        else:
            ff.barrier()
        out[2 + ff.thread_id()] = 5

    out = np.ones(34, np.uint32)
    run(np.uint32([3, 4]), out, blocks=1)
    assert out.tolist() == [1, 1] + [5] * 32
