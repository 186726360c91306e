import numpy as np
import pytest
from ops_support import in_depth, normal
from sorting_support import (
    assert_same_bits,
    awkward,
    check_mode,
    check_searchsorted,
    check_sort,
    check_topk,
    check_unique,
    comparable,
    each_dtype,
    stable_order,
)

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.sorting import sort as sort_module
from fourfold.kernels_src.sorting import tiling
from fourfold.kernels_src.sorting import topk as topk_module
from fourfold.runtime.device import Limits


@pytest.fixture
def small_tiles(monkeypatch):
    """The sizes that CPUs use, so that short inputs span several tiles on any device."""
    choose = tiling.radix_tile
    for module in (sort_module, topk_module):
        monkeypatch.setattr(module, "radix_tile", lambda *args: (*tiling.PORTABLE, choose(*args)[2]))
    monkeypatch.setattr(topk_module, "select_items", lambda _: tiling.PORTABLE_SELECT_ITEMS)


# Sorting. Lengths that share a power of two and are odd also share their compiled kernels.


@pytest.mark.parametrize("shape", [(9, 1), (23, 3), (11, 63), (2, 513), (3, 1023), (2, 4097)], ids=str)
def test_sorts_are_stable_and_keep_every_bit(device, shape):
    check_sort(awkward(shape), descending=shape[0] % 2 == 0)
    check_sort(awkward(shape, np.int32), descending=shape[0] % 2 == 1)


def test_sorts_of_few_distinct_keys(device):
    check_sort(np.stack([np.zeros(4999, np.uint32), np.full(4999, 2**32 - 1, np.uint32)]))
    check_sort(np.arange(4999, dtype=np.int32) // 1000, descending=True)


@pytest.mark.parametrize("dtype", ["f8", "i8", "f2"])
def test_wide_and_narrow_types_sort_on_every_device(device, dtype):
    check_sort(awkward((5, 61), dtype), descending=dtype == "f8")


@in_depth
@each_dtype
def test_every_type_sorts_both_ways(device, dtype):
    for descending in (False, True):
        check_sort(awkward((3, 90), dtype), -1, descending)


@in_depth
@pytest.mark.parametrize("dtype", ["f2", "i1", "f8"])
@pytest.mark.usefixtures("small_tiles")
def test_long_rows_of_every_width(device, dtype):
    check_sort(awkward((2, 2500), dtype, 1), descending=True)
    check_topk(awkward((2, 2500), dtype), 30)
    check_topk(awkward((2, 2500), dtype), 700, largest=False)


@in_depth
@pytest.mark.parametrize("cols", [128, 129, 2048, 4096])
def test_lengths_at_the_edges_of_tiles(device, cols):
    check_sort(awkward((3, cols), seed=cols))


@in_depth
def test_the_largest_tile_without_votes(device, monkeypatch):
    monkeypatch.setattr(sort_module, "radix_tile", lambda *_: (*tiling.TILES[-1], False))
    check_sort(awkward(4500, np.uint8))


@in_depth
def test_keys_alone_and_indices_alone(device):
    for cols in (40, 200, 4500):
        x = awkward((2, cols))
        np.testing.assert_array_equal(ops.argsort(x), stable_order(x), strict=True)
        assert_same_bits(ops.sort(x), np.take_along_axis(x, stable_order(x), -1))


@pytest.mark.parametrize("tiles, columns", [(1, 256), (17, 256), (300, 256), (2100, 2)])
def test_counts_of_many_tiles_are_scanned(device, tiles, columns):
    counts = np.random.default_rng(0).integers(4096, size=(2, tiles, columns), dtype=np.int32)
    starts = ff.empty((2, tiles + 1, columns), ff.i32)
    sort_module.scan_counts(ff.asarray(counts), starts)
    np.testing.assert_array_equal(starts.numpy(), np.cumulative_sum(counts, axis=1, include_initial=True))


@in_depth
@pytest.mark.parametrize("dtype", ["f2", "i8"])
def test_any_axis_and_strides(device, dtype):
    whole = awkward((5, 8, 7), dtype)
    for view in (lambda a: a, lambda a: a[::-1, 1::2].transpose(2, 0, 1), lambda a: a[1:, :, 2:3]):
        x, on_device = view(whole), view(ff.asarray(whole))
        for axis in (0, -2, 2)[: 1 + 2 * (dtype == "f2")]:
            expected = stable_order(x, axis)
            np.testing.assert_array_equal(ops.argsort(on_device, axis).numpy(), expected)
            assert_same_bits(ops.sort(on_device, axis).numpy(), np.take_along_axis(x, expected, axis))
            check_topk(x, (x.shape[axis] + 1) // 2, axis)
            check_mode(x, axis)
        np.testing.assert_array_equal(ops.argsort(on_device, None).numpy(), stable_order(x.reshape(-1)))
        np.testing.assert_array_equal(ops.argwhere(on_device).numpy(), np.argwhere(comparable(x)))
        check_unique(x)


@in_depth
def test_out_may_be_the_input_or_strided(device):
    x = normal((3, 4200))
    on_device = ff.asarray(x)
    assert ops.sort(on_device, out=on_device) is on_device
    np.testing.assert_array_equal(on_device.numpy(), np.sort(x))
    out = np.zeros((9, 3), np.int32).T
    assert ops.argsort(x[:, :9], out=out) is out
    np.testing.assert_array_equal(out, stable_order(x[:, :9]))


@in_depth
def test_descending_order_and_tensors_agree_with_torch(device):
    import torch

    x = torch.from_numpy(awkward((4, 100)))
    values, indices = ops.sort(x, 1, True, return_indices=True)
    expected = torch.sort(x, dim=1, descending=True, stable=True)
    assert torch.equal(indices.long(), expected.indices)
    assert_same_bits(values, expected.values)
    finite = torch.from_numpy(normal(50))
    q = torch.tensor([0.2, 0.7])
    torch.testing.assert_close(ops.quantile(finite, q), torch.quantile(finite, q))


def test_the_portable_tile_needs_no_more_than_a_browser_has():
    class Browser:
        target = None
        limits = Limits(256, 16 * 1024, 2**27, frozenset())

    assert tiling.radix_tile(Browser(), 2**24)[:2] == tiling.PORTABLE
    assert tiling.select_items(Browser()) == tiling.PORTABLE_SELECT_ITEMS


# Top-k


def test_topk_gives_ties_to_the_lower_index(device):
    x = awkward((3, 4999))
    x[1] = 7
    check_topk(x, 21)
    check_topk(x, 1, largest=False)
    check_topk(x[:, :61], 61)


def test_topk_of_a_large_share(device):
    x = awkward((3, 4999), np.int32)
    x[1] = np.arange(4999) % 3
    check_topk(x, 2001)


@in_depth
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "cols, k", [(2304, 5), (2305, 576), (20001, 570), (4700, 577), (3000, 1500), (3000, 3000)]
)
def test_topk_at_the_edges_of_its_methods(device, cols, k):
    x = awkward((2, cols), np.uint32)
    x[1] = 0
    check_topk(x, k)


# Edges and errors


@in_depth
def test_empty_arrays_and_scalars(device):
    none, one = np.zeros((3, 0), np.float32), np.array(2, np.float32)
    for axis in (0, 1):
        check_sort(none, axis)
    check_topk(none, 2, 0)
    check_topk(normal((2, 5)), 0)
    for x in (none, one, 0 * one[...]):
        x = np.asarray(x)
        check_unique(x)
        assert ops.argwhere(x).shape == np.argwhere(x).shape
        assert_same_bits(ops.masked_select(x, np.array(True)), x.reshape(-1))
        check_searchsorted(none[0], x)
        check_searchsorted(one[None], x)
    assert ops.median(one) == 2
    assert ops.median(none, 0).shape == (0,)
    assert ops.quantile(one, []).shape == (0,)
    np.testing.assert_array_equal(ops.median(none, 1), np.full(3, np.nan, np.float32), strict=True)
    np.testing.assert_array_equal(ops.mode(none, 1), [[np.nan] * 3, [0] * 3])


X = normal((2, 3))


@in_depth
@pytest.mark.parametrize(
    "op, args, error, message",
    [
        ("sort", (X, 2), ValueError, "'axis' must be from -2 to 1"),
        ("sort", (X[0, 0, ...],), ValueError, "at least one axis"),
        ("sort", (None,), TypeError, "'x' must be an array"),
        ("argsort", (X.astype(np.complex64),), TypeError, "real numbers or bools"),
        ("topk", (X, 4), ValueError, "'k' must be from 0 to 3"),
        ("topk", (X, 1.0), TypeError, "'k' must be an integer"),
        ("argwhere", (None,), TypeError, "'x' must be an array"),
        ("masked_select", (X, X), TypeError, "'mask' must hold bool"),
        ("masked_select", (X, X.T > 0), ValueError, "does not broadcast"),
        ("searchsorted", (X, X), ValueError, "must have one axis"),
        ("searchsorted", (X[0], X.astype(np.int32)), TypeError, "'values' must hold float32"),
        ("searchsorted", (X[0], X, "middle"), ValueError, "'side' must be"),
        ("quantile", (X, [0.5, 1.5]), ValueError, "from 0 to 1, not 1.5"),
        ("quantile", (X, np.nan), ValueError, "from 0 to 1, not nan"),
        ("quantile", (X, "half"), TypeError, "'q' must be a number"),
        ("percentile", (X, -1), ValueError, "from 0 to 100"),
        ("median", (X, (0, 0)), ValueError, "repeated axis"),
        ("mode", (np.zeros(0, np.int32),), ValueError, "has no elements"),
    ],
)
def test_bad_arguments_are_named(device, op, args, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, op)(*args)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="'method' must be one of"):
        ops.quantile(X, 0.5, method="hazen")


@pytest.mark.parametrize("votes", [False, True])
@pytest.mark.usefixtures("small_tiles")
def test_the_checker_finds_no_fault(monkeypatch, votes):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    monkeypatch.setattr(sort_module, "radix_tile", lambda *_: (*tiling.PORTABLE, votes))
    x = awkward((2, 2400))
    with ff.device("interpreter"):
        check_sort(x)
        check_topk(x, 70)
        if votes:
            check_topk(x, 600)
            check_unique(awkward(90, np.float64))
            check_searchsorted(np.sort(x[0]), x[1])
            check_mode(x[:, :50], 1)
            assert_same_bits(ops.masked_select(x, x[0] > 0), x[:, x[0] > 0].ravel())
            assert ops.median(np.arange(4, dtype=np.float32)) == 1.5
