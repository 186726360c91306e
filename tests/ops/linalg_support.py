"""Hard matrices, and the bound that the tests of dense linear algebra share."""

import numpy as np
import pytest
import scipy.linalg as sl
from ops_support import normal

each_real = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def wide(x):
    return np.asarray(x).astype(np.result_type(x, np.float64))


def size(x):
    return np.abs(wide(x)).sum(-1).max(initial=0)


def assert_like_lapack(error, lapacks, dtype):
    assert error <= 4 * max(lapacks, np.finfo(dtype).eps)


def graded(shape, decades, dtype=np.float32, rank=None):
    """Singular values fall evenly through so many powers of ten, and are zero past `rank`."""
    u, values, vh = np.linalg.svd(normal(shape, np.float64, 1), full_matrices=False)
    values = np.logspace(0, -decades, values.shape[-1])
    values[rank or len(values) :] = 0
    return ((u * values) @ vh).astype(dtype)


def jordan(n, value):
    return value * np.eye(n) + np.eye(n, k=1)


def disguised(*blocks):
    """The block diagonal matrix, in a random orthogonal basis."""
    a = sl.block_diag(*blocks)
    basis = graded(a.shape, 0, np.float64)
    return basis @ a @ basis.T
