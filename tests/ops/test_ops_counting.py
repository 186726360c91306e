"""`histogram` and `bincount`, which must count exactly as NumPy does."""

import dataclasses

import numpy as np
import pytest
from ops_support import BF16, assert_close, exact, in_depth, normal
from test_ops_shapes import assert_same

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.indexing import counting


def check_histogram(x, *args):
    counts, edges = ops.histogram(x, *args)
    with np.errstate(all="ignore"):
        expected = np.histogram(x.astype(np.float32) if x.dtype == BF16 else x, *args)
    assert_same(edges, expected[1])
    assert_same(counts, expected[0].astype(np.int32))


def around_edges(bins, bounds, dtype=np.float32):
    """Every edge, its neighbours, and values that no bin holds."""
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, bounds).astype(dtype)
    spread = np.random.default_rng(0).uniform(float(edges[0]), float(edges[-1]), 501).astype(dtype)
    tiny = np.finfo(dtype).smallest_subnormal
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny], dtype)
    return np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), spread, special])


def test_values_at_the_edges(device):
    for bins, bounds in (
        (10, (0, 1)),
        (256, (-3.7, 4.1)),
        (1, (-1, 0)),
        (3, (2, 2)),
        (1000, (1e6, 1e6 + 100)),
        (7, (-1e-38, 1e-38)),
        (50, (-1e38, 1.5e38)),
        (30, (np.float64(0.1), np.float64(0.7))),
    ):
        check_histogram(around_edges(bins, bounds), bins, bounds)
    for edges in [-np.inf, -1, 0, 0, 0.1, 0.3, 7, 7], np.geomspace(1e-9, 1e3, 300), [0, 1, 2, 5]:
        check_histogram(around_edges(np.clip(edges, -9, None), None), edges)


def test_the_default_range(device):
    x = normal((50, 101))
    for values in x, x[:0], x * 0 + 3, -np.abs(x):
        check_histogram(values, 17)
    for bad in np.nan, np.inf:
        x[20, 7] = bad
        with pytest.raises(ValueError, match="not finite"):
            ops.histogram(x)


def test_more_bins_than_shared_memory_holds(device):
    check_histogram(around_edges(1000, (-1, 1)), 100_000, (-1, 1))


def test_numpys_default_integers(device):
    x = np.random.default_rng(0).integers(-50, 51, 999)
    check_histogram(x, 20, (-30, 50))
    assert_same(ops.bincount(x + 50, minlength=120), np.bincount(x + 50, minlength=120).astype(np.int32))
    for bad, message in (-1, "negative"), (-(2**32), "negative"), (2**32, "larger than"):
        with pytest.raises(ValueError, match=message):
            ops.bincount(np.append(x + 50, bad))
    x[3] = 2**32
    if "f64" in device.limits.wide_types:
        check_histogram(x, 20, (-30, 50))
    else:
        with pytest.raises(OverflowError, match="does not fit in i32"):
            ops.histogram(x, 20, (-30, 50))


def test_weights(device):
    x, weights = np.random.default_rng(0).integers(40, size=2003).astype(np.int32), normal(2003)
    assert_close(ops.bincount(x, weights), np.bincount(x, exact(weights)), scale=7)


@in_depth
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64], ids=str)
def test_each_float(device, dtype):
    check_histogram(normal(3001, dtype), 20)
    check_histogram(
        around_edges(24, (-3, 3), np.float32 if dtype == BF16 else dtype).astype(dtype), 24, (-3, 3)
    )
    x, weights = normal((40, 30)), normal((40, 30), dtype, 1)
    found, _ = ops.histogram(ff.asarray(x).T, 9, weights=ff.asarray(weights).T)
    expected, _ = np.histogram(x, 9, weights=exact(weights))
    assert_close(found.numpy(), expected, np.float64 if dtype == np.float64 else np.float32, scale=16)


@in_depth
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint32, np.uint64], ids=str)
def test_each_integer(device, dtype):
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**52)
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.integers(low, high, 500), np.arange(200), [low, high]]).astype(dtype)
    check_histogram(x, 13)
    check_histogram(x[500:700], 199)
    for bounds in (0, 256), (-1e10, 1e10), (0.5, 9.5), (1e17, 2e17), (-2e17, -1e17), (high, high + 64):
        check_histogram(x, 16, bounds)


@in_depth
def test_integers_that_f64_rounds(device):
    x = 2**60 + np.arange(-600, 600)
    check_histogram(x, 2**60 + np.array([-3, 0, 1, 500]))
    check_histogram(x, 2)


@in_depth
def test_bools_and_nothing(device):
    flags = normal(100) > 0
    assert_same(ops.bincount(flags), np.bincount(flags).astype(np.int32))
    assert_same(ops.histogram(flags, 2)[0], np.bincount(flags).astype(np.int32))
    assert_same(ops.bincount(np.int32([]), minlength=3), np.zeros(3, np.int32))
    assert_same(ops.bincount(np.int32([])), np.zeros(0, np.int32))


@in_depth
def test_a_range_that_was_first_met_in_a_capture(device):
    x = ff.asarray(host := normal(100))
    with ff.capture() as graph:
        captured, _ = ops.histogram(x, 11, (-1, 1.25))
    check_histogram(host, 11, (-1, 1.25))
    graph.replay()
    assert_same(captured, np.histogram(host, 11, (-1, 1.25))[0].astype(np.int32))


@pytest.mark.parametrize("device", ["cuda-host"], indirect=True)
def test_the_large_tables_of_a_gpu(device, monkeypatch):
    """Each thread makes many passes, too."""
    hopper = {"max_shared_bytes": 227 * 1024}
    monkeypatch.setattr(device, "limits", dataclasses.replace(device.limits, **hopper))
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, multiprocessors=2, **hopper))
    monkeypatch.setattr(counting, "_plan", counting._plan.__wrapped__)
    check_histogram(normal(300_001), 20_000, (-3, 3))


V = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.histogram(V, 0), ValueError, "'bins' must be from 1"),
        (lambda: ops.histogram(V, "auto"), TypeError, "'bins' must be an integer"),
        (lambda: ops.histogram(V, [1, 0]), ValueError, "edges that don't descend"),
        (lambda: ops.histogram(V, [0, np.nan]), ValueError, "edges that don't descend"),
        (lambda: ops.histogram(V, 2, (1, 0)), ValueError, "histogram: max must be larger"),
        (lambda: ops.histogram(V, 2, (0, np.inf)), ValueError, "not finite"),
        (lambda: ops.histogram(V, 2, 5), TypeError, "'range' must be two numbers"),
        (lambda: ops.histogram(V.view(np.complex64)), TypeError, "not complex64"),
        (lambda: ops.histogram(V, weights=V[:1]), ValueError, "'weights' must have shape"),
        (lambda: ops.bincount(V), TypeError, "'x' must hold i32"),
        (lambda: ops.bincount(np.int32([[1]])), ValueError, "'x' must have one axis"),
        (lambda: ops.bincount(np.int32([1]), np.int32([1])), TypeError, "'weights' must hold f32"),
        (lambda: ops.bincount(np.int32([1]), minlength=-1), ValueError, "'minlength' must be at least 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=message):
        call()
