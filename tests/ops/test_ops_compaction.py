import numpy as np
import pytest
from ops_support import BF16, assert_close, exact, in_depth, normal
from scipy import stats
from sorting_support import (
    assert_same_bits,
    awkward,
    check_mode,
    check_searchsorted,
    check_unique,
    comparable,
    each_dtype,
    stable_order,
)

from fourfold import ops

# Compaction and search


@pytest.mark.parametrize("share", [0.0, 0.01, 0.5, 1.0])
def test_compaction_keeps_the_order(device, share):
    x = awkward((3, 7, 801))
    mask = np.random.default_rng(1).random(x.shape) < share
    assert_same_bits(ops.masked_select(x, mask), x[mask])
    np.testing.assert_array_equal(ops.argwhere(mask), np.argwhere(mask).astype(np.int32), strict=True)


def test_unique_values_with_inverse_and_counts(device):
    check_unique(awkward((7, 9)))
    check_unique(awkward(8191))


@in_depth
def test_unique_across_tiles(device):
    x = np.random.default_rng(0).integers(-90, 90, 8200).astype(np.int8)
    check_unique(x)
    assert_same_bits(ops.unique(x[:99]), np.unique(x[:99]))


def test_searchsorted_takes_either_side(device):
    values = awkward((20, 10))
    check_searchsorted(values[:10].flat[stable_order(values[:10].reshape(-1))], values)


@in_depth
@each_dtype
def test_every_type_is_compacted_searched_and_counted(device, dtype):
    x = awkward((6, 20), dtype)
    np.testing.assert_array_equal(ops.argwhere(x), np.argwhere(comparable(x)))
    mask = awkward(20, bool)
    assert_same_bits(ops.masked_select(x, mask), x[:, mask].ravel())
    check_unique(x)
    check_searchsorted(x[0][stable_order(x[0])], x)
    check_mode(x, 1)
    for method in ("lower", "higher", "nearest"):
        expected = np.quantile(
            comparable(x).astype(np.uint8) if dtype.kind == "b" else comparable(x), 0.4, 0, method=method
        )
        np.testing.assert_array_equal(comparable(ops.quantile(x, 0.4, 0, method=method)), expected)


@in_depth
def test_complex_numbers_are_selected_and_found(device):
    z = np.array([0, complex(-0.0, -0.0), 1j, -2, complex(0, np.nan)], np.complex64)
    np.testing.assert_array_equal(ops.argwhere(z), [[2], [3], [4]])
    mask = awkward((3, 5), bool)
    assert_same_bits(ops.masked_select(z, mask), np.broadcast_to(z, mask.shape)[mask])


@in_depth
def test_a_number_is_searched_for_at_its_exact_value(device):
    floats, integers = (
        np.array([-np.inf, 0.1, 0.7, 1, np.inf, np.nan], "f4"),
        np.array([-128, 2, 2, 3, 127], "i1"),
    )
    for sequence in (floats, integers):
        for number in (0.1, 0.7, 1, 2, 2.5, -128, -128.5, 127, 300, 1e300, -np.inf, np.nan, np.float32(0.1)):
            for side in ("left", "right"):
                expected = np.searchsorted(exact(sequence), float(number), side)
                assert ops.searchsorted(sequence, number, side) == expected, (number, side)


# Statistics


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles(device, method):
    x, q = normal((5, 61)), [0, 0.125, 1 / 3, 0.5, 0.99, 1]
    x[2, 7] = np.nan
    expected = np.quantile(exact(x), q, axis=1, method=method)
    assert_close(ops.quantile(x, q, 1, method=method), expected, scale=1.0)


def test_mode_takes_the_least_of_the_commonest(device):
    x = np.random.default_rng(0).integers(-4, 4, (9, 61)).astype(np.float32)
    x[3, :20], x[4] = np.nan, np.arange(61, 0, -1)
    value, count = ops.mode(x, 1)
    expected = stats.mode(x, 1)
    np.testing.assert_array_equal(value, expected.mode, strict=True)
    np.testing.assert_array_equal(count, expected.count)


@in_depth
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_statistics_over_any_axes(device, axis, keepdims):
    x, q = (3 * normal((4, 3, 6))).round(), np.array([[10, 55.5]])
    assert_close(ops.median(x, axis, keepdims=keepdims), np.median(exact(x), axis, keepdims=keepdims))
    expected = np.percentile(exact(x), q, axis, keepdims=keepdims)
    assert_close(ops.percentile(x, q, axis, keepdims=keepdims), expected, scale=1.0)
    if axis != ():
        for found, wanted in zip(
            ops.mode(x, axis, keepdims=keepdims), stats.mode(x, axis, keepdims=keepdims), strict=True
        ):
            assert found.shape == np.shape(wanted)
            np.testing.assert_array_equal(found, wanted)


@in_depth
@pytest.mark.parametrize(
    "given, result",
    [("f2", "f2"), (BF16, BF16), ("f8", "f8"), ("i1", "f4"), ("u4", "f4"), ("i8", "f8"), ("?", "f4")],
    ids=str,
)
def test_the_type_of_a_median(device, given, result):
    x = np.abs(40 * normal((3, 10))).astype(given)
    assert_close(ops.median(x, 1), np.median(exact(x), 1), np.dtype(result))


@in_depth
def test_medians_at_the_ends_of_the_range(device):
    big = np.finfo(np.float32).max
    x = np.array([[big, big], [-big, big], [1, np.inf], [np.inf, np.inf], [-np.inf, 1]], np.float32)
    np.testing.assert_array_equal(ops.median(x, 1), [big, 0, np.inf, np.inf, -np.inf])
