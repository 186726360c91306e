"""2:4 pruning and its product, against NumPy."""

import itertools

import numpy as np
import pytest
from ops_support import assert_close, each_float, exact, in_depth, lacks, normal

import fourfold as ff
from fourfold.ops import sparse


def pruned(w):
    """The values, the masks and the dense matrix, by a stable sort."""
    rows, cols = w.shape
    groups = w.reshape(rows, cols // 4, 4)
    ranks = np.where(np.isnan(exact(groups)), -1e308, -np.minimum(np.abs(exact(groups)), 1e307))
    keep = np.argsort(np.argsort(ranks, axis=-1, kind="stable"), axis=-1) < 2
    bits = np.pad(keep.reshape(rows, cols), ((0, 0), (0, -cols % 32)))
    meta = np.packbits(bits, axis=-1, bitorder="little").view("<u4")
    dense = np.where(keep, groups, np.zeros_like(groups))
    return groups[keep].reshape(rows, cols // 2), meta, dense.reshape(w.shape)


def check_pruning(w):
    values, meta, dense = pruned(w)
    packed = sparse.prune_24(w)
    np.testing.assert_array_equal(packed[1], meta, strict=True)
    for found, expected in (packed[0], values), (sparse.decompress_24(packed), dense):
        assert found.dtype == w.dtype
        np.testing.assert_array_equal(exact(found), exact(expected), strict=True)


def check_product(x_shape, rows, dtype=np.float32):
    x = normal(x_shape, dtype, seed=1)
    values, meta, dense = pruned(normal((rows, x_shape[-1]), dtype))
    found = sparse.matmul_24(x, (values, meta))
    assert_close(found, exact(x) @ exact(dense).T, dtype, scale=x_shape[-1] ** 0.5)


def test_the_two_largest_magnitudes_stay(device):
    values, meta = sparse.prune_24(np.array([[1, -3, 2, 0.5]], np.float32))
    assert values.tolist() == [[-3, 2]]
    assert meta.tolist() == [[0b0110]]
    every_order_and_tie = np.array(list(itertools.product([0, 1, -1, 2, -3], repeat=4)), np.float32)
    check_pruning(every_order_and_tie.reshape(25, 100))


def test_pruning_keeps_nan_and_infinity(device):
    check_pruning(
        np.array(list(itertools.product([1, -np.inf, np.nan], repeat=4)), np.float32).reshape(9, 36)
    )


def test_products_of_few_rows_and_of_many(device):
    check_product((3, 1100), 7)
    check_product((10, 36), 7)


def test_a_mask_that_keeps_other_than_two_raises(device):
    x, values = normal((3, 1100)), normal((7, 550))
    for mask in 0b0111, 0b0000:
        meta = pruned(normal((7, 1100)))[1]
        meta[6, 34] = meta[6, 34] & ~np.uint32(0xF00) | mask << 8
        with pytest.raises(ValueError, match="two elements of four"):
            sparse.decompress_24((values, meta))
        with pytest.raises(ValueError, match="two elements of four"):
            sparse.matmul_24(x, (values, meta))


@in_depth
@each_float
def test_types_and_shapes(device, dtype, monkeypatch):
    if lacks(device, dtype):
        return
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    for shape in (1, 4), (5, 32), (3, 68), (0, 8), (3, 0):
        check_pruning(normal(shape, dtype))
    for x_shape, rows in ((40,), 5), ((2, 2, 8), 1), ((2, 3, 12), 9), ((0, 8), 3), ((2, 8), 0), ((2, 0), 3):
        check_product(x_shape, rows, dtype)


@in_depth
def test_views_and_out(device):
    w, x = normal((40, 6)), normal((2, 80), seed=1)
    packed = sparse.prune_24(ff.asarray(w).T)
    out = ff.zeros((6, 2)).T
    assert sparse.matmul_24(ff.asarray(x)[:, ::-2], packed, out=out) is out
    assert_close(out.numpy(), exact(x[:, ::-2]) @ exact(pruned(w.T.copy())[2]).T, scale=6)


@in_depth
def test_bad_arguments(device):
    values, meta, _ = pruned(normal((3, 8)))
    for error, message, op, *args in (
        (ValueError, "multiple of 4", sparse.prune_24, normal((2, 6))),
        (ValueError, "'w' must have shape", sparse.prune_24, normal(8)),
        (TypeError, "'w' must hold", sparse.prune_24, np.ones((2, 4), np.int32)),
        (TypeError, "the pair", sparse.decompress_24, values),
        (ValueError, "even number", sparse.decompress_24, (values[:, :3], meta)),
        (ValueError, "'meta' must have shape", sparse.decompress_24, (values, meta[:2])),
        (TypeError, "'meta' must hold u32", sparse.decompress_24, (values, meta.view(np.int32))),
        (ValueError, "has 4 elements, but", sparse.matmul_24, normal((2, 4)), (values, meta)),
        (TypeError, "'x' must hold f32", sparse.matmul_24, normal((2, 8), np.float16), (values, meta)),
    ):
        with pytest.raises(error, match=message):
            op(*args)
