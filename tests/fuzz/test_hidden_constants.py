"""A driver may find a constant where fourfold sees a variable. PoCL then deleted the code around maths."""

import math
from typing import TypeVar

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array

T = TypeVar("T")
NAMES = ("floor", "ceil", "trunc", "round", "exp", "exp2", "expm1", "sinh")
FUNCTIONS = tuple(getattr(ff, name) for name in NAMES)
VALUES = (1e30, -math.inf, math.nan)


@ff.kernel
def apply_to_constants(out: Array[T]):
    own = ff.local(T, 1)
    for row in ff.unroll(range(len(FUNCTIONS))):
        for column in ff.unroll(range(len(VALUES))):
            if ff.global_id() == row * len(VALUES) + column:
                own[0] = VALUES[column]
                out[row, column] = FUNCTIONS[row](own[0])


@pytest.mark.parametrize("device", ["opencl"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_on_constants_that_only_the_driver_sees(device, dtype):
    out = np.full((len(FUNCTIONS), len(VALUES)), 77, dtype)
    apply_to_constants(out, threads=out.size)
    with np.errstate(all="ignore"):
        expected = [getattr(np, name)(np.array(VALUES, dtype)) for name in NAMES]
    np.testing.assert_array_equal(out, expected)
