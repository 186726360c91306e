"""Awkward inputs and NumPy's answers, for the tests of the sorting family."""

import numpy as np
import pytest
from ops_support import BF16, exact

from fourfold import ops

DTYPES = [*map(np.dtype, ["f4", "f2", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]), BF16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def is_float(dtype):
    return dtype.kind == "f" or dtype == BF16


def awkward(shape, dtype=np.float32, seed=0):
    """Random bits, many ties, and each special value of the type with its neighbours."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    unsigned, width = np.dtype(f"u{dtype.itemsize}"), 8 * dtype.itemsize
    bits = random.integers(2**width, size=shape, dtype=unsigned)
    centres = [0, 2 ** (width // 2), int(np.array(np.inf, dtype).view(unsigned)) if is_float(dtype) else 100]
    special = [(c + d + s) % 2**width for c in centres for d in (-1, 0, 1) for s in (0, 2 ** (width - 1))]
    pool = np.concatenate([np.array(special, unsigned), bits.reshape(-1)[:10]])
    return np.where(random.random(shape) < 0.5, bits, random.choice(pool, shape)).view(dtype)


def comparable(x):
    with np.errstate(invalid="ignore"):
        return exact(x) if is_float(x.dtype) else x


def stable_order(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(comparable(x), axis, kind="stable").astype(np.int32)
    return x.shape[axis] - 1 - np.flip(stable_order(np.flip(x, axis), axis), axis)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(a.reshape(-1).copy().view(np.uint8) for a in (found, expected)))


def check_sort(x, axis=-1, descending=False):
    values, indices = ops.sort(x, axis, descending, return_indices=True)
    expected = stable_order(x, axis, descending)
    np.testing.assert_array_equal(indices, expected, strict=True)
    assert_same_bits(values, np.take_along_axis(x, expected, axis))


def check_topk(x, k, axis=-1, largest=True):
    values, indices = ops.topk(x, k, axis, largest)
    expected = np.take(stable_order(x, axis, largest), range(k), axis)
    np.testing.assert_array_equal(indices, expected, strict=True)
    assert_same_bits(values, np.take_along_axis(x, expected, axis))


def check_unique(x):
    found = ops.unique(x, return_inverse=True, return_counts=True)
    _, firsts, inverse, counts = np.unique(comparable(x), True, True, True)
    assert_same_bits(found[0], x.reshape(-1)[firsts])
    np.testing.assert_array_equal(found[1], inverse.astype(np.int32).reshape(x.shape), strict=True)
    np.testing.assert_array_equal(found[2], counts.astype(np.int32), strict=True)


def check_searchsorted(sequence, values):
    for side in ("left", "right"):
        expected = np.searchsorted(comparable(sequence), comparable(values), side).astype(np.int32)
        np.testing.assert_array_equal(ops.searchsorted(sequence, values, side), expected, strict=True)


def check_mode(x, axis):
    value, count = ops.mode(x, axis)
    lines = comparable(x).reshape(1, -1) if axis is None else np.moveaxis(comparable(x), axis, -1)
    assert value.dtype == x.dtype
    assert count.dtype == np.int32
    for place, line in enumerate(lines.reshape(-1, lines.shape[-1])):
        distinct, counts = np.unique(line, return_counts=True)
        np.testing.assert_array_equal(comparable(value).flat[place], distinct[counts.argmax()])
        assert count.flat[place] == counts.max()
