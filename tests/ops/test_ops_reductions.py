"""Totals, extremes and scans against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops_support import BF16, assert_close, exact, in_depth, lacks, normal

import fourfold as ff
from fourfold import ops
from fourfold.runtime.fusion import stages

WIDER = {"bool": np.int32, "int8": np.int32, "int16": np.int32, "uint8": np.uint32, "uint16": np.uint32}


def exclusive(x, axis=None, dtype=None):
    return np.cumsum(x, axis, dtype) - (x.ravel() if axis is None else x).astype(dtype or x.dtype)


def integers(shape, dtype=np.int32, seed=0):
    """Any bits at all, so that sums and products overflow."""
    values = np.random.default_rng(seed).integers(0, 2**64, shape, np.uint64)
    return values % 2 == 1 if dtype is bool else values.astype(dtype)


def with_special_values():
    x = normal((8, 24)).round()
    x[0, [5, 17]], x[1, 0], x[2, -1] = np.nan, np.nan, -np.nan
    x[3, [2, 9]], x[4], x[5], x[6] = np.inf, -np.inf, 0.0, [-0.0, 0.0] * 12
    x[5, 7] = 1e-42
    return x


def test_totals(device):
    x = normal((8, 24))
    for name, scale in (("sum", 24), ("mean", 1), ("prod", 0), ("cumsum", 24), ("cumprod", 0)):
        assert_close(getattr(ops, name)(x, 1), getattr(np, name)(exact(x), 1), scale=scale)


def test_extremes_take_the_first_tie_or_nan(device):
    x = with_special_values()
    for name in ("any", "all"):
        assert_array_equal(getattr(ops, name)(x, 1), getattr(np, name)(x, 1), strict=True)
    x[5, 7] = 0
    for name in ("max", "min"):
        assert_array_equal(getattr(ops, name)(x, 1), getattr(np, name)(x, 1), strict=True)
    for name in ("argmax", "argmin"):
        assert_array_equal(getattr(ops, name)(x, 1), getattr(np, name)(x, 1).astype(np.int32), strict=True)


def test_integers_wrap(device):
    x = integers((8, 24)) | 1
    for op, oracle in ((ops.sum, np.sum), (ops.prod, np.prod), (ops.exclusive_scan, exclusive)):
        assert_array_equal(op(x, 1), oracle(x, 1, np.int32), strict=True)


def test_complex_numbers(device):
    z = (normal((8, 24)) + 1j * normal((8, 24), seed=1)).astype(np.complex64)
    for name in ("sum", "mean", "prod", "cumsum", "cumprod")[: 5 if device.backend == "interpreter" else 2]:
        found = getattr(ops, name)(z, 0)
        assert found.dtype == np.complex64
        assert_allclose(found, getattr(np, name)(z.astype(complex), 0), 1e-5, 1e-6)


@pytest.fixture(params=["gpu", "cpu"])
def either_tuning(request, monkeypatch):
    monkeypatch.setattr(stages, "TUNINGS", dict.fromkeys(("cpu", "gpu"), stages.TUNINGS[request.param]))


@in_depth
def test_long_axes(device, either_tuning):
    # Plans are kept by shape, so each tuning has its own.
    length = 9001 if stages.TUNINGS["cpu"].scanned_row == 64 else 9003
    x = integers(length)
    assert_array_equal(ops.exclusive_scan(x), exclusive(x, 0, np.int32), strict=True)
    columns = x[: length // 6 * 6].reshape(-1, 6)[: length % 9000 + 100]
    assert_array_equal(ops.exclusive_scan(columns, 0), exclusive(columns, 0, np.int32), strict=True)
    assert ops.sum(x) == x.sum(dtype=np.int32)
    ties = (x % 50).astype(np.float32)
    assert (ops.argmax(ties), ops.max(ties), ops.any(ties == 49)) == (ties.argmax(), 49, True)
    assert ops.argmin(ties[:8192]) == ties.argmin() and ops.sum(x[:8192]) == x[:8192].sum(dtype=np.int32)
    ties[[8000, 8500, -1]] = np.nan
    assert ops.argmax(ties) == 8000 and np.isnan(ops.max(ties))


@in_depth
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.uint16, np.uint32, np.int64], ids=str)
def test_integer_types(device, dtype):
    x = integers((3, 5), dtype)
    if x.itemsize == 8 and "i64" not in device.limits.wide_types:
        return
    total = WIDER.get(x.dtype.name, dtype)
    for given in (x, ff.asarray(x)):
        for name in ("sum", "prod", "cumsum"):
            assert_array_equal(getattr(ops, name)(given, 1), getattr(np, name)(x, 1, total), strict=True)
        for name in ("max", "all"):
            assert_array_equal(getattr(ops, name)(given, 1), getattr(np, name)(x, 1), strict=True)
        assert_array_equal(ops.argmin(given, 1), x.argmin(1))
        mean_type = np.float64 if x.itemsize == 8 else np.float32
        assert_close(ops.mean(given, 1), x.mean(1), mean_type, scale=abs(exact(x)).max())


@in_depth
@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64], ids=str)
def test_float_types(device, dtype):
    x = (1 + normal((3, 40)) / 8).astype(dtype)
    for given in () if lacks(device, dtype) else (x, ff.asarray(x)):
        for name in ("sum", "mean", "cumprod", "min"):
            assert_close(getattr(ops, name)(given, -1), getattr(np, name)(exact(x), -1), dtype)
        assert_array_equal(ops.argmax(given, -1), exact(x).argmax(-1))


@in_depth
def test_dtype_chooses_the_total(device):
    x, halves = integers(40), np.full(40, 60_000, np.float16)
    assert_array_equal(ops.sum(x, dtype=np.int64), x.sum(dtype=np.int64), strict=True)
    assert_array_equal(ops.cumsum(x, dtype=ff.u8), x.cumsum(dtype=np.uint8), strict=True)
    assert_array_equal(ops.sum(ff.asarray(halves), dtype=float), np.float32(2_400_000), strict=True)
    assert_array_equal(ops.mean(halves), np.float16(60_000), strict=True)


@in_depth
def test_random_axes_and_strides(device):
    random = np.random.default_rng(0)
    for name in ("sum", "max", "any", "min", "all", "prod", "sum", "max"):
        host = integers(random.choice([1, 2, 3, 8, 13], random.integers(1, 5)), seed=random.integers(99)) % 5
        key = tuple(slice(None, None, step) for step in random.choice([1, 1, 2, -1], host.ndim))
        order = random.permutation(host.ndim)
        x, view = (each[key].transpose(order) for each in (host, ff.asarray(host)))
        axes = tuple(int(k) - x.ndim for k in random.permutation(x.ndim) if random.random() < 0.6)
        keepdims, axis = random.random() < 0.5, random.choice([None, *range(x.ndim)])
        found = getattr(ops, name)(view, axes, keepdims=keepdims).numpy()
        assert_array_equal(
            found, getattr(np, name)(x, axes, keepdims=keepdims).astype(found.dtype), strict=True
        )
        found = ops.argmax(view, axis, keepdims=keepdims).numpy()
        assert_array_equal(found, x.argmax(axis, keepdims=keepdims).astype(np.int32), strict=True)
        assert_array_equal(ops.exclusive_scan(view, axis), exclusive(x, axis, np.int32), strict=True)


@in_depth
def test_empty_arrays_and_single_numbers(device):
    x = np.zeros((0, 3), np.float32)
    for name in ("sum", "prod", "any", "all", "cumsum"):
        for axis in (0, 1, None):
            assert_array_equal(getattr(ops, name)(x, axis), getattr(np, name)(x, axis), strict=True)
    assert np.isnan(ops.mean(x, 0)).all() and ops.argmax(x, 1).shape == (0,)
    assert ops.prod(x.astype(np.complex64)) == 1
    one = np.array(3, np.float32)
    assert (ops.sum(one), ops.argmin(one), ops.cumsum(one).tolist()) == (3, 0, [3])


@in_depth
def test_out(device):
    host = integers((4, 6)) % 9
    x, expected = ff.asarray(host), host.cumsum(1)
    assert ops.cumsum(x, 1, out=x) is x
    ops.max(x, 0, out=x[1])
    expected[1] = expected.max(0)
    assert_array_equal(x.numpy(), expected)
    out = np.zeros((4, 2), np.int32)[:, :1]
    assert ops.sum(host, 1, keepdims=True, out=out) is out
    assert_array_equal(out, host.sum(1, keepdims=True))


@pytest.mark.drivers_only
def test_long_sums_are_accurate_and_repeat(shader_device):
    length = 2**26 if shader_device.kind == "gpu" else 2**22
    host = np.resize(np.random.default_rng(0).random(100_003, np.float32), length)
    x = ff.asarray(host)
    assert_allclose(ops.sum(x).item(), host.sum(dtype=np.float64), 3e-7)
    assert ops.sum(x).item() == ops.sum(x.copy()).item()


@in_depth
def test_bad_calls_name_their_cause(device):
    x = normal((2, 3))
    for call, error, message in [
        (lambda: ops.sum(x, 2), np.exceptions.AxisError, "sum: axis 2 is out of bounds"),
        (lambda: ops.sum(x, (0, -2)), ValueError, "repeated axis"),
        (lambda: ops.max(x, 1.0), TypeError, "max: an axis must be an integer"),
        (lambda: ops.argmax(x, (0, 1)), TypeError, "argmax: an axis must be an integer"),
        (lambda: ops.cumsum(x, (0,)), TypeError, "cumsum: an axis must be an integer"),
        (lambda: ops.min(x[:0]), ValueError, "min: there is nothing to reduce"),
        (lambda: ops.argmin(x[:, :0], 1), ValueError, "argmin: there is nothing to reduce"),
        (lambda: ops.sum([1, 2]), TypeError, "sum: 'x' must be a device array"),
        (lambda: ops.cumsum(None), TypeError, "cumsum: 'x' must be an array"),
        (lambda: ops.max(x.astype(np.complex64)), TypeError, "max: 'x' must hold"),
        (lambda: ops.mean(x, dtype=int), TypeError, "mean: 'dtype' must be one of f32"),
        (lambda: ops.sum(x, out=np.zeros((), np.float16)), TypeError, "sum: 'out' must hold f32"),
        (lambda: ops.any(x, 0, out=np.zeros(2, bool)), ValueError, r"any: 'out' must have shape \(3,\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
