"""Inputs and comparisons that the op tests share."""

import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from chosen_devices import on

import fourfold as ff

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BF16, np.dtype(np.float64)]
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
# For tests of many large kernels, which take the CPU drivers too long to compile.
in_depth = on(*os.environ.get("FOURFOLD_TEST_IN_DEPTH", "interpreter,cuda").split(","))


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exact(array):
    return np.asarray(array).astype(np.float64)


def lacks(device, dtype):
    return dtype == np.float64 and "f64" not in device.limits.wide_types


def assert_close(found, expected, dtype=np.float32, scale=0.0):
    """Arithmetic may cost 32 ulps of the value, or of `scale` where terms cancel; a store, half an ulp."""
    assert found.dtype == dtype
    arithmetic = 32 * float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)
    stored = ml_dtypes.finfo(dtype)
    rtol, atol = arithmetic + float(stored.eps) / 2, arithmetic * scale + float(stored.smallest_subnormal)
    np.testing.assert_allclose(exact(found), expected, rtol, atol, strict=True)


def allocated_by(device, work):
    """The result, and all the bytes asked of the driver. A capture allocates but runs nothing."""
    device.pool.release()
    with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate, ff.capture():
        result = work()
    return result, sum(call.args[0] for call in allocate.call_args_list)
