"""Moments and covariance against NumPy and SciPy, in f64."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops_support import BF16, assert_close, exact, in_depth, lacks, normal
from scipy import stats

import fourfold as ff
from fourfold import ops


@pytest.fixture(autouse=True)
def _quiet_oracles():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


def awkward_rows():
    x = np.random.default_rng(0).exponential(size=(12, 40))
    x[1], x[2], x[3], x[4], x[5] = x[1] + 1e4, x[2] - 3e6, x[3] * 1e15, x[4] * 1e-15, 0.1
    x[6, 0], x[7, 3], x[8, -1], x[9, 0] = 1e6, np.nan, np.inf, -np.inf
    return x.astype(np.float32)


def test_moments(device):
    x = awkward_rows()
    assert_close(ops.var(x, 1, ddof=1), exact(x).var(1, ddof=1))
    assert_close(ops.kurtosis(x, 1), stats.kurtosis(exact(x), 1), scale=3)


def test_correlation(device):
    x = awkward_rows().T.copy()
    assert_close(ops.corrcoef(x), np.corrcoef(exact(x), rowvar=False), scale=1)


@in_depth
def test_options(device):
    x = awkward_rows()
    for ddof in (0, 2.5, 40, 41):
        assert_close(ops.std(x, -1, ddof=ddof), exact(x).std(-1, ddof=ddof))
    for rows in (x, x[:, :3], x[:, :2]):
        for bias in (True, False):
            assert_close(ops.skew(rows, 1, bias), stats.skew(exact(rows), 1, bias), scale=3)
            expected = stats.kurtosis(exact(rows), 1, False, bias)
            assert_close(ops.kurtosis(rows, 1, False, bias), expected, scale=3)


@in_depth
def test_axes_and_strides(device):
    host = 1000 + normal((6, 5, 8))
    x, view = (each[::-1, :, ::2].transpose(1, 2, 0) for each in (host, ff.asarray(host)))
    for axis in (None, 0, (0, -1), ()):
        assert_close(ops.var(view, axis, keepdims=True).numpy(), exact(x).var(axis, keepdims=True))
    assert_close(ops.skew(view).numpy(), stats.skew(exact(x)), scale=1)
    out = ff.zeros((), ff.f32)
    assert ops.skew(view, None, out=out) is out
    assert_close(out.numpy(), stats.skew(exact(x), None), scale=1)


@in_depth
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, bool, np.uint8, np.int32, np.int64], ids=str)
def test_types(device, dtype):
    x = (abs(normal((30, 3))) * 9).astype(np.int32)
    x = x > 5 if dtype is bool else (x + (2**31 - 99 if dtype in (np.int32, np.int64) else 0)).astype(dtype)
    result = np.float64 if x.itemsize == 8 else np.float32 if x.dtype.kind in "biu" else dtype
    if not lacks(device, result):
        small = exact(x) - exact(x).min()
        assert_close(ops.var(x, 0), small.var(0), result)
        assert_close(ops.skew(x), stats.skew(small), result, scale=1)
        assert_close(ops.cov(x), np.cov(small, rowvar=False), result, scale=small.var())


@in_depth
def test_extreme_integers_and_complex_numbers(device):
    x = np.array([-(2**31), 2**31 - 1, 5], np.int32)
    assert_close(ops.std(x), x.std())
    z = (1e4 + normal((9, 4)) + 1j * normal((9, 4), seed=1)).astype(np.complex64)
    assert_close(ops.var(z, 0, ddof=1), z.astype(complex).var(0, ddof=1))


@in_depth
def test_covariance(device):
    x, y = 1e5 + normal((4101, 3)), normal(4101, seed=1)
    assert_close(ops.cov(x, y), np.cov(exact(x), exact(y), rowvar=False), scale=1)
    rows = x[:20].T.copy()
    for options in ({}, {"bias": True}, {"ddof": 3}, {"ddof": 20}):
        assert_close(ops.cov(rows, rowvar=True, **options), np.cov(exact(rows), **options), scale=1)
    assert_close(ops.cov(y), np.cov(exact(y)))
    assert_close(ops.corrcoef(y, -2 * y), np.array([[1.0, -1], [-1, 1]]))


@pytest.mark.drivers_only
def test_long_series_are_accurate(shader_device):
    length = 2**26 if shader_device.kind == "gpu" else 2**21
    host = np.resize(1e5 + normal(100_003), length)
    assert_allclose(ops.var(host), host.var(dtype=np.float64), 1e-6)


@in_depth
def test_the_exported_kernels_as_documented(device):
    from fourfold.kernels_src.reductions import rows

    x = 1e4 + normal((3, 50))
    origin, mean, scale, found = np.zeros((4, 3), np.float32)
    rows.mean_f32(x, origin, blocks=3)
    rows.var_f32(x, origin, 1.0, found, blocks=3)
    assert_close(found, exact(x).var(1, ddof=1))
    rows.mean_and_scale_f32(x, origin, mean, scale, blocks=3)
    rows.kurtosis_f32(x, origin, mean, scale, 1.0, -3.0, found, blocks=3)
    assert_close(found, stats.kurtosis(exact(x), 1), scale=3)


@in_depth
def test_empty_arrays(device):
    x = np.zeros((0, 3), np.float32)
    for op in (ops.var, ops.skew):
        assert_array_equal(op(x, 0), np.full(3, np.nan, np.float32), strict=True)
        assert op(x, 1).shape == (0,)
    for op in (ops.cov, ops.corrcoef):
        assert_array_equal(op(x), np.full((3, 3), np.nan, np.float32), strict=True)
        assert op(x.T).shape == (0, 0)


@in_depth
def test_bad_calls_name_their_cause(device):
    x = normal((4, 3))
    for call, error, message in [
        (lambda: ops.var(x, ddof="1"), TypeError, "var: 'ddof' must be a number"),
        (lambda: ops.skew(x, 2), np.exceptions.AxisError, "skew: axis 2"),
        (lambda: ops.kurtosis(x.astype(np.complex64)), TypeError, "kurtosis: 'x' must hold"),
        (lambda: ops.cov(x[None]), ValueError, "cov: 'x' must have 1 or 2 axes"),
        (lambda: ops.cov(x, x[:3]), ValueError, "'x' has 4 observations, but 'y' has 3"),
        (lambda: ops.corrcoef(x, x.astype(np.float16)), TypeError, "corrcoef: 'y' must hold float32"),
    ]:
        with pytest.raises(error, match=message):
            call()
