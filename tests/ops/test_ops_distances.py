"""Distances against SciPy, in f64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops_support import BF16, assert_close, exact, in_depth, lacks, normal
from scipy.spatial import distance

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.distances import condensed, pairs

METRICS = ["sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "hamming", "jaccard"]


def oracle(x, y, metric="euclidean", **options):
    x, y = (each != 0 if metric == "jaccard" else exact(each) for each in (x, y))
    return distance.cdist(x, y, metric, **options)


def with_close_points(rows, depth):
    x = normal((rows, depth))
    x[1], x[-1] = x[0], x[2] + 1e-4 * x[3]
    return x


def test_close_points_keep_their_accuracy(device):
    x = with_close_points(70, 52)
    assert_close(ops.cdist(x, x[:40]), oracle(x, x[:40]))
    far = x + 1e4
    assert_close(ops.cdist(far, far[:40]), oracle(far, far[:40]))


def test_pdist_and_squareform(device):
    x = normal((37, 3))
    found = ops.pdist(x, "cityblock")
    assert_close(found, distance.pdist(exact(x), "cityblock"))
    square = ops.squareform(found)
    assert_array_equal(square, distance.squareform(found), strict=True)
    assert_array_equal(ops.squareform(square), found, strict=True)


def test_minkowski_stays_within_range(device):
    x = normal((6, 5)) * np.array([[1], [1], [1e-9], [1e-9], [1e9], [0]], np.float32)
    for p in (0.5, 3, 20):
        assert_close(ops.cdist(x, x, "minkowski", p=p), oracle(x, x, "minkowski", p=p))


@in_depth
@pytest.mark.parametrize("metric", METRICS)
def test_each_metric(device, metric):
    x, y = normal((35, 9)).round(), normal((5, 9), seed=1).round()
    x[0], x[1], y[0] = 0, 3, 0
    assert_close(ops.cdist(x, y, metric), oracle(x, y, metric), scale=metric.startswith("co") / 32)


@in_depth
def test_nearly_parallel_points(device):
    x = with_close_points(36, 48)
    for points, metric in ((x, "cosine"), (x + 1000, "correlation")):
        assert_allclose(ops.pdist(points, metric), distance.pdist(exact(points), metric), 2e-3, 1e-14)


@in_depth
def test_norms_by_their_power(device):
    x = normal((4, 3))
    for options in ({}, {"p": 1}, {"p": 2}, {"p": math.inf}, {"p": 1.5}):
        assert_close(ops.pdist(x, "minkowski", **options), distance.pdist(exact(x), "minkowski", **options))


@in_depth
def test_special_values(device):
    x = normal((6, 52))
    x[0, 0], x[1, 1], x[2:4] = np.nan, np.inf, 1e19
    y = x[2:4]
    expected = oracle(x, y)
    # Squares of such gaps pass the range of f32.
    expected[4:] = np.inf
    assert_array_equal(ops.cdist(x, y), expected.astype(np.float32))
    assert np.isnan(ops.cdist(x[:1], y, "chebyshev")).all()


@in_depth
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, bool, np.uint8], ids=str)
def test_types(device, dtype):
    x = abs(normal((5, 3)) * 2).round().astype(dtype)
    if not lacks(device, dtype):
        result = np.float32 if x.dtype.kind in "bu" else dtype
        assert_close(ops.cdist(x, x), oracle(x, x), result)
        square = x[:3] != x[:3].T if dtype is bool else (x[:3] + x[:3].T) * ~np.eye(3, dtype=bool)
        assert_array_equal(ops.squareform(ops.squareform(square)), square, strict=True)


@in_depth
def test_hamming_tells_large_integers_apart(device):
    x = 2**30 + np.array([[0, 1, 2], [0, 2, 3]], np.int32)
    assert_close(ops.pdist(x, "hamming"), np.array([2 / 3]))


@in_depth
def test_views_out_and_empty_arrays(device):
    host = normal((8, 8))
    x = ff.asarray(host)
    assert ops.cdist(x.T, x[::-1], out=x) is x
    assert_close(x.numpy(), oracle(host.T, host[::-1]))
    assert ops.cdist(host[:0], host).shape == (0, 8) and ops.pdist(host[:1]).shape == (0,)
    assert_array_equal(ops.cdist(host[:, :0], host[:, :0]), np.zeros((8, 8), np.float32), strict=True)
    assert ops.squareform(host[0, :0]).tolist() == [[0]] and ops.squareform(host[:1, :1] * 0).shape == (0,)


on_the_cuda_harness = pytest.mark.parametrize("device", ["cuda-host"], indirect=True)


@on_the_cuda_harness
def test_long_rows_are_accurate(device):
    x = np.stack([np.zeros(20_001, np.float32), np.full(20_001, 0.1, np.float32)])
    assert_allclose(ops.pdist(x, "cityblock"), distance.pdist(exact(x), "cityblock"), 2048 * 2.0**-26)


@on_the_cuda_harness
def test_the_tiles_of_a_gpu(device, monkeypatch):
    for tile, depth in (((128, 128, 16), 52), ((128, 128, 4), 3), ((8, 64, 32), 9)):
        monkeypatch.setattr(pairs, "_tiling", lambda *_, tile=tile: (tile, 128))
        x = with_close_points(140, depth)
        assert_close(ops.cdist(x, x[:132]), oracle(x, x[:132]))


@in_depth
def test_the_last_pair_of_the_most_points(device):
    @ff.kernel
    def last(out: ff.Array[ff.i32], points: int):
        out[ff.global_id()] = condensed.condensed_index(points - 2, points - 1, points)

    last(out := np.zeros(1, np.int32), 65_280, threads=1)
    assert out[0] == 65_280 * 65_279 // 2 - 1


@in_depth
def test_bad_calls_name_their_cause(device):
    x = normal((3, 3))
    assert_array_equal(ops.squareform(x, checks=False), x[np.triu_indices(3, 1)])
    for call, error, message in [
        (lambda: ops.cdist(x, x[:, :2]), ValueError, "have 3 elements, but those of 'y' have 2"),
        (lambda: ops.cdist(x, x[0]), ValueError, "cdist: 'y' must have 2 axes"),
        (lambda: ops.cdist(x, x > 0), TypeError, "cdist: 'y' must hold float32"),
        (lambda: ops.pdist(x, "manhattan"), ValueError, "pdist: 'metric' must be one of"),
        (lambda: ops.pdist(x, p=3), ValueError, "'p' is only for"),
        (lambda: ops.pdist(np.zeros((0, 2**24 + 1), bool), "jaccard"), ValueError, "at most 16777216"),
        (lambda: ops.pdist(x, "minkowski", p=math.nan), ValueError, "'p' must be above 0"),
        (lambda: ops.squareform(x[0, :2]), ValueError, "length of 'x'"),
        (lambda: ops.squareform(x[:2]), ValueError, "a square matrix"),
        (lambda: ops.squareform(x - np.diag(x.diagonal())), ValueError, "symmetric"),
        (lambda: ops.squareform(x + x.T), ValueError, "zeros on its diagonal"),
    ]:
        with pytest.raises(error, match=message):
            call()
