"""Diagonals, triangles and Kronecker products, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg as sl
from ops_support import in_depth

import fourfold as ff

la = ff.ops.linalg


def whole(shape, dtype=np.float32):
    """Small integers, whose products and sums are exact."""
    real, imag = np.random.default_rng(0).integers(-9, 10, (2, *shape))
    return np.asarray(real + 1j * imag if dtype == np.complex64 else real).astype(dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def test_each_op(device):
    a = whole((5, 7))
    for k in -9, -2, 0, 3, 2**30:
        assert_same(la.triu(a, k), np.triu(a, k))
        assert_same(la.tril(a, k), np.tril(a, k))
    assert_same(la.diag(a, -1), np.diag(a, -1))
    assert_same(la.diagflat(a[:2], 2), np.diagflat(a[:2], 2))
    assert_same(la.trace(a, 1), np.trace(a, 1))
    assert_same(la.kron(a, a[:3]), np.kron(a, a[:3]))
    assert_same(la.khatri_rao(a, a[:3]), sl.khatri_rao(a, a[:3]))


@in_depth
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.uint32, np.complex64])
def test_types_and_views(device, dtype):
    host = whole((2, 6, 4), dtype)
    a, view = ff.asarray(host)[:, ::-1].mT, host[:, ::-1].mT
    assert_same(la.tril(a, 1).numpy(), np.tril(view, 1))
    for k in -5, -3, 0, 5, 6:
        assert_same(la.diag(a[1], k).numpy(), np.diag(view[1], k))
        assert_same(la.diag(a[1, 2], k).numpy(), np.diag(view[1, 2], k))
    assert_same(la.kron(a[0], a[1]).numpy(), np.kron(view[0], view[1]))
    if dtype != np.float16:
        assert (la.trace(a, -1).numpy() == np.trace(view, -1, 1, 2).astype(la.trace(a).dtype)).all()
    assert la.triu(a, out=a) is a
    assert_same(a.numpy(), np.triu(view))


@in_depth
@pytest.mark.parametrize(
    ("a", "b"),
    [((), ()), ((3,), (2, 2)), ((2, 1, 3), (4,)), ((0, 2), (3, 3)), ((2, 2, 2, 2, 3), (3, 2, 2, 2, 2))],
)
def test_kron_of_any_ranks(device, a, b):
    a, b = whole(a), whole(b)
    assert_same(la.kron(a, b), np.kron(a, b))


@in_depth
def test_empty_matrices(device):
    a = whole((0, 3))
    for op in "triu", "diag", "diagflat", "trace":
        assert_same(getattr(la, op)(a, 1), getattr(np, op)(a, 1))
    assert la.khatri_rao(a, whole((2, 3))).shape == (0, 3)


@in_depth
@pytest.mark.parametrize(
    ("op", "args", "error", "message"),
    [
        ("trace", (whole((3,)),), ValueError, "'a' must have at least two axes"),
        ("triu", (whole((3, 3)), 0.5), TypeError, "'k' must be an integer"),
        ("diag", (whole((2, 2, 2)),), ValueError, "'v' must have one or two axes"),
        ("diagflat", (None,), TypeError, "'v' must be an array"),
        ("kron", (whole((2,)), whole((2,), np.int32)), TypeError, "'b' must hold f32"),
        (
            "khatri_rao",
            (whole((2, 3)), whole((3, 2))),
            ValueError,
            "'a' and 'b' must be matrices with as many",
        ),
    ],
)
def test_bad_arguments_are_named(device, op, args, error, message):
    with pytest.raises(error, match=f"{op}: {message}"):
        getattr(la, op)(*args)
