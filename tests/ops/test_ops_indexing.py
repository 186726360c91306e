"""Gathers and scatters, against NumPy and serial loops. Data is random bits wherever it is only moved."""

import numpy as np
import pytest
from ops_support import BF16, assert_close, exact, in_depth, normal
from test_ops_shapes import assert_same, bits, each_size, random_shape, random_view

import fourfold as ff
from fourfold import ops

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def indices(low, high, shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def targets(index, axis):
    """Each place in the index, in order, and the place that it names."""
    for place in np.ndindex(index.shape):
        target = list(place)
        target[axis] = index[place]
        yield place, tuple(target)


def gathered(x, axis, index):
    result = np.empty(index.shape, x.dtype)
    for place, target in targets(index, axis):
        result[(*place, ...)] = x[(*target, ...)]
    return result


def scattered(x, axis, index, src):
    result = x.copy()
    for place, target in targets(index, axis):
        result[(*target, ...)] = src[(*place, ...)]
    return result


def reduced(x, axis, index, src, how, include_self):
    terms, wide = {}, np.float64 if x.dtype.kind not in "iub" else x.dtype
    for place, target in targets(index, axis):
        terms.setdefault(target, [x[target]] * include_self).append(src[place])
    result = x.astype(wide)
    for target, values in terms.items():
        values = np.array(values).astype(wide)
        if how == "mean" and x.dtype.kind in "iu":
            result[target] = sum(values.tolist()) // len(values)
        else:
            result[target] = getattr(np, how)(values, **({"dtype": wide} if how in ("sum", "prod") else {}))
    return result


def test_take_and_gather(device):
    x, index = bits((50, 8)), indices(-400, 400, (7, 43))
    assert_same(ops.take(x, index), np.take(x, index))
    assert_same(ops.take(x.view(np.complex64), index // 2), np.take(x.view(np.complex64), index // 2))
    index = indices(0, 50, 77)
    assert_same(ops.index_select(x, 0, index), x[index])
    assert_same(ops.index_select(x.view(BF16), 0, index), x.view(BF16)[index])
    x, index = bits((5, 9), np.uint8), indices(0, 9, (5, 13))
    assert_same(ops.gather(x, 1, index), np.take_along_axis(x, index, 1))


def test_points(device):
    x, rows, cols = bits((11, 13)), indices(0, 11, (5, 9)), indices(0, 13, (5, 9), seed=1)
    assert_same(ops.gather_2d(x, rows, cols), x[rows, cols])
    assert_same(ops.gather_nd(x, np.stack([rows, cols - 13], -1)), x[rows, cols])
    # These would be inside the flattened array.
    for row, col in (0, 13), (1, -1):
        with pytest.raises(IndexError, match="out of range"):
            ops.gather_2d(x, np.int32([row]), np.int32([col]))


def test_wide_indices_never_wrap(device):
    x, index = bits((10,)), np.array([9, -10, 0, -1])
    assert_same(ops.take(x, index), x[index])
    for bad in 10, -11, 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63):
        with pytest.raises(IndexError, match="out of range"):
            ops.take(x, np.array([0, 1, bad, 3]))
    for bad in 2**64 - 1, 2**32, 2**31:
        with pytest.raises(IndexError, match="out of range"):
            ops.take(x, np.array([0, 1, bad, 3], np.uint64))


@in_depth
@pytest.mark.parametrize("dtype", INTEGERS, ids=lambda dtype: dtype.__name__)
def test_each_type_of_index(device, dtype):
    x, index = bits((100,)), indices(0, 100, 37, dtype)
    assert_same(ops.take(x, index), x[index])
    assert_same(ops.scatter(x, 0, index, x[::-1]), scattered(x, 0, index, x[::-1]))
    assert_same(ops.bincount(index), np.bincount(index.astype(int)).astype(np.int32))
    index[5] = np.iinfo(dtype).max
    with pytest.raises(IndexError, match="out of range"):
        ops.take(x, index)


@pytest.mark.parametrize("dtype", [np.uint8, np.complex64], ids=["uint8", "complex64"])
def test_the_last_write_wins(device, dtype):
    for size, count in (37, 1000), (5000, 40):
        x, index, values = bits((size,), dtype), indices(-9, 37, count), bits((count,), dtype, 1)
        assert_same(ops.put(x, index, values), scattered(x, 0, index, values))


def test_scatter_and_index_copy(device):
    x, index, src = bits((9, 8)), indices(0, 9, (30, 8)), bits((30, 8), seed=1)
    assert_same(ops.scatter(x, 0, index, src), scattered(x, 0, index, src))
    rows = np.broadcast_to(index[:, :1], src.shape)
    assert_same(ops.index_copy(x, 0, index[:, 0], src), scattered(x, 0, rows, src))


def test_a_bad_index_writes_nothing(device):
    host = bits((64,), np.uint8)
    x = ff.asarray(host)
    for bad in 16, -17, 2**31 - 1, -(2**31):
        ops.put(x[16:32], np.int32([1, bad, 2]), np.uint8([5, 6, 7]), out=x[16:32])
        with pytest.raises(IndexError, match="out of range"):
            ff.synchronize()
        assert_same(x, host)


@in_depth
def test_which_ops_count_from_the_end(device):
    x, index = normal((4,)), np.int32([-1])
    for call in (
        lambda: ops.gather(x, 0, index),
        lambda: ops.index_select(x, 0, index),
        lambda: ops.scatter(x, 0, index, x),
        lambda: ops.index_copy(x, 0, index, x[:1]),
        lambda: ops.scatter_reduce(x, 0, index, x, "sum"),
        lambda: ops.gather_nd(x[None], [[0, -5]]),
    ):
        with pytest.raises(IndexError, match="out of range"):
            call()
    assert_same(ops.take(x, -1), x[-1])
    assert_same(ops.gather_nd(x, [-1]), x[-1])


@in_depth
@each_size
def test_any_shape_axis_and_strides(device, dtype):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    for shape in [*(random_shape(rng) for _ in range(9)), (2, 1, 3, 2, 2, 2, 2, 2), (2,) * 8]:
        (host, x), axis = random_view(rng, shape, dtype), int(rng.integers(-len(shape), len(shape)))
        extent, covered = shape[axis], [int(rng.integers(min(n, 2), n + 1)) for n in shape]
        covered[axis] = count = int(rng.integers(7)) * bool(extent)
        index = indices(0, extent, covered[::-1]).T
        on_device, (src_host, src) = ff.asarray(index.T).T, random_view(rng, covered, dtype)
        assert_same(ops.gather(x, axis, on_device), gathered(host, axis, index))
        assert_same(ops.scatter(x, axis, on_device, src), scattered(host, axis, index, src_host))
        picks = indices(0, extent, count)
        assert_same(ops.index_select(x, axis, picks), taken := np.take(host, picks, axis))
        src_host, src = random_view(rng, taken.shape, dtype)
        expected = host.copy()
        for k, pick in enumerate(picks):
            np.moveaxis(expected, axis, 0)[pick, ...] = np.moveaxis(src_host, axis, 0)[k, ...]
        assert_same(ops.index_copy(x, axis, picks, src), expected)
        picks = indices(-extent, extent, (2, count))
        assert_same(ops.take(x, picks, axis), np.take(host, picks, axis))
        depth = int(rng.integers(1, len(shape) + 1))
        points = [indices(-n, n, (3, 2 * all(shape)), seed=n) for n in shape[:depth]]
        assert_same(ops.gather_nd(x, np.stack(points, -1)), host[tuple(points)])
        mask = rng.random([n if rng.random() < 0.7 else 1 for n in shape][rng.integers(2) :]) < 0.5
        assert_same(ops.masked_fill(x, np.asarray(mask), 3), np.where(mask, np.array(3, dtype), host))
        if count <= extent:
            expected = host.copy()
            np.moveaxis(expected, axis, 0)[extent - count :] = np.moveaxis(src_host, axis, 0)
            assert_same(ops.slice_assign(x, src, axis, extent - count), expected)


@in_depth
def test_put_repeats_or_drops_values(device):
    x, index = normal((4, 5)), np.array([[3, -1, 7], [0, 12, 5]])
    for values in 2.5, normal((1,)), normal((2, 2)), normal((9,)):
        np.put(expected := x.copy(), index, values)
        assert_same(ops.put(x, index, values), expected)
    assert_same(ops.put(x, [], x[:0]), x)
    assert_same(ops.scatter(x, 1, [[2], [0]], 9), scattered(x, 1, np.array([[2], [0]]), np.full((2, 1), 9)))


@in_depth
def test_writing_in_place(device):
    host, order = normal((12,)), np.random.default_rng(0).permutation(12)
    x = ff.asarray(host)
    assert ops.put(x, order, x[:], out=x) is x
    assert_same(x, host := scattered(host, 0, order, host))
    odd = x[1::2]
    ops.put(odd, [0, -1], 7, out=odd)
    host[[1, -1]] = 7
    ops.slice_assign(x, x[:5], 0, 2, out=x)
    host[2:7] = host[:5]
    ops.slice_assign(x, host[:3] * 2, 0, 9, out=x)
    host[9:] = host[:3] * 2
    ops.masked_fill(x, host < 0, 0, out=x)
    assert_same(x, np.where(host < 0, 0, host))
    with ff.profile(quiet=True) as profile:
        ops.put(x, [1], 1, out=x)
    assert "copy_words" not in str(profile)


def test_masked_fill(device):
    mask = normal((7, 19)) > 0
    for dtype, value in (BF16, -np.inf), (np.complex64, 1 - 2j):
        x = bits(mask.shape, dtype)
        assert_same(ops.masked_fill(x, mask, value), np.where(mask, np.array(value, dtype), x))


def check_reduction(how, dtype, include_self, shape=(23,), covered=(60,), axis=0):
    index = indices(0, shape[axis] - 2, covered)
    if np.dtype(dtype).kind in "iub":
        low, high = (0, 2) if dtype is bool else (-100 * (np.dtype(dtype).kind == "i"), 100)
        x, src = indices(low, high, shape, dtype, 1), indices(low, high, covered, dtype, 2)
        expected = reduced(x, axis, index, src, how, include_self)
        assert_same(ops.scatter_reduce(x, axis, index, src, how, include_self), expected)
    else:
        x, src = normal(shape, dtype, 1), normal(covered, dtype, 2)
        found = ops.scatter_reduce(x, axis, index, src, how, include_self)
        assert_close(found, reduced(x, axis, index, src, how, include_self), dtype, how in ("sum", "mean"))


def test_scatter_reduce(device):
    check_reduction("sum", np.float32, True)
    check_reduction("prod", np.float32, False)
    check_reduction("mean", np.float16, True)


def test_scattered_maxima_keep_nan(device):
    x, src = np.float32([np.nan, 0, 0, -np.inf]), np.float32([1, np.nan, 5, -1, -np.inf])
    found = ops.scatter_reduce(x, 0, np.int32([0, 1, 1, 2, 3]), src, "amax")
    np.testing.assert_array_equal(exact(found), [np.nan, np.nan, 0, -np.inf])


@in_depth
@pytest.mark.parametrize(
    "dtype", [np.float32, BF16, np.float64, np.int8, np.int32, np.uint32, np.int64, bool], ids=str
)
def test_each_reduction_of_each_type(device, dtype):
    for how in ("sum", "prod", "max", "min") + ("mean",) * (dtype is not bool):
        for include_self in True, False:
            check_reduction(how, dtype, include_self, (3, 7, 4), (2, 9, 4), 1)


M, ROWS = np.zeros((2, 3), np.float32), np.zeros((2, 3), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.take(M, M), TypeError, "'indices' must hold i32 or"),
        (lambda: ops.take(M, [True]), TypeError, "not bool"),
        (lambda: ops.take(M, None), TypeError, "'indices' must be an array"),
        (lambda: ops.take(M, [2**70]), IndexError, "out of range"),
        (lambda: ops.take(M[:0], [0], 0), IndexError, "the axis is empty"),
        (lambda: ops.take(M[:, :0], [2], 0), IndexError, "out of range"),
        (lambda: ops.index_copy(M[:, :0], 0, [2], M[:1, :0]), IndexError, "out of range"),
        (lambda: ops.gather(M, 2, ROWS), ValueError, "'axis' must be from -2 to 1"),
        (lambda: ops.gather(M, 0, ROWS[0]), ValueError, "as many axes as 'x'"),
        (lambda: ops.gather(M, 1, ROWS.T), ValueError, "longer on axis 0 than 'x'"),
        (lambda: ops.index_select(M, 0, ROWS), ValueError, "'index' must have one axis"),
        (lambda: ops.gather_nd(M, ROWS), ValueError, "1 to 2 coordinates"),
        (lambda: ops.gather_2d(M, ROWS, ROWS[0]), ValueError, "'cols' must have shape"),
        (lambda: ops.scatter(M, 0, ROWS, M[:1]), ValueError, "longer on axis 0 than 'src'"),
        (lambda: ops.scatter(M, 0, ROWS, ROWS), TypeError, "'src' must hold f32"),
        (lambda: ops.index_copy(M, 0, [0], M), ValueError, "'src' must have shape"),
        (lambda: ops.put(M, [0], M[:0]), ValueError, "'values' is empty"),
        (lambda: ops.scatter_reduce(M, 0, ROWS, M, "add"), ValueError, "'reduce' must be one of"),
        (lambda: ops.scatter_reduce(M > 0, 0, ROWS, M > 0, "mean"), TypeError, "not bool"),
        (lambda: ops.slice_assign(M, M, 0, 1), ValueError, "would fill 1 to 3 of an axis of 2"),
        (lambda: ops.slice_assign(M, M.T, 0, 0), ValueError, "'src' must have shape"),
        (lambda: ops.masked_fill(M, ROWS, 0), TypeError, "'mask' must hold bool"),
        (lambda: ops.masked_fill(M, M.T > 0, 0), ValueError, "must broadcast to"),
        (lambda: ops.masked_fill(ROWS, M > 0, np.nan), ValueError, "which int32 can't hold"),
    ],
)
def test_bad_arguments(call, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=message):
        call()
