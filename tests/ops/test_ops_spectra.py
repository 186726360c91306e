"""SVD, eigh and what is built on them, against LAPACK's own error in the same precision."""

import numpy as np
import pytest
import scipy.linalg as sl
from ops_support import exact, in_depth, lacks, normal

import fourfold as ff
from fourfold.kernels_src.linalg import jacobi

linalg = ff.ops.linalg
EPS = float(np.finfo(np.float32).eps)


def with_spectrum(m, n, values, symmetric=False):
    k = min(m, n)
    left = np.linalg.qr(normal((m, k), np.float64, 1))[0]
    return (left * values) @ (left if symmetric else np.linalg.qr(normal((n, k), np.float64, 2))[0]).T


def hard_matrices(m, n, dtype=np.float32, symmetric=False):
    k, info, plain = min(m, n), np.finfo(dtype), normal((m, n), np.float64)
    spectra = [
        np.logspace(0, -1.5 * info.precision, k),
        np.arange(k) % 3 - 1,
        np.arange(k) < 2,
        1 + np.arange(k) * 4 * float(info.eps),
    ]
    matrices = [
        plain,
        *(with_spectrum(m, n, values, symmetric) for values in spectra),
        np.zeros((m, n)),
        np.ones((m, n)),
        np.eye(m, n, -1),
        np.eye(m, n) + np.eye(m, n, -1),
        sl.hilbert(max(m, n))[:m, :n],
        plain * np.logspace(-15, 15, n),
        plain * np.logspace(-15, 15, m)[:, None],
        plain * (np.arange(m) % 2)[:, None],
        plain * (float(info.max) / (8 * max(m, n))),
        plain * (float(info.tiny) / float(info.eps) * 1e3),
    ]
    stack = np.stack(matrices).astype(dtype)
    return np.tril(stack) + np.tril(stack, -1).mT if symmetric else stack


def errors(a, u, s, vh, true_values):
    """The residual, each factor's distance from orthogonality, and the values' error."""
    peak = float(np.abs(a).max()) or 1.0
    a, u, s, vh, k = exact(a) / peak, exact(u), exact(s) / peak, exact(vh), len(s)
    size = np.linalg.norm(a) or 1.0
    return np.array(
        [
            np.linalg.norm(u[:, :k] * s @ vh[:k] - a) / size,
            np.linalg.norm(u.T @ u - np.eye(u.shape[1])) / k**0.5,
            np.linalg.norm(vh @ vh.T - np.eye(len(vh))) / k**0.5,
            np.linalg.norm(s - true_values / peak) / size,
        ]
    )


def assert_like_lapack(stack, found, lapack, values_of):
    """Within four times the worst of LAPACK's errors on the stack, as it is exact on some by luck."""
    truths = values_of(exact(stack))
    ours = np.array([errors(a, *rest) for a, *rest in zip(stack, *found, truths, strict=True)])
    theirs = np.array([errors(a, *lapack(a), truth) for a, truth in zip(stack, truths, strict=True)])
    eps = np.finfo(stack.dtype).eps
    assert {each.dtype for each in found} == {stack.dtype}
    assert (ours <= 4 * max(theirs.max(), eps)).all(), (ours / eps, theirs.max() / eps)


def check_svd(stack, full=False):
    found = linalg.svd(stack, full_matrices=full)
    assert [each.shape for each in found] == [each.shape for each in np.linalg.svd(stack, full)]
    assert (np.diff(found.S) <= 0).all()
    assert (found.S >= 0).all()
    assert_like_lapack(stack, found, lambda a: sl.svd(a, full), np.linalg.svdvals)
    return found


def check_eigh(stack):
    def lapack(a):
        values, vectors = sl.eigh(a, driver="evd")
        return vectors, values, vectors.T

    values, vectors = linalg.eigh(stack)
    assert (np.diff(values) >= 0).all()
    assert_like_lapack(stack, (vectors, values, vectors.mT), lapack, np.linalg.eigvalsh)


def close(found, expected, ulps=64):
    assert (found.dtype, found.shape) == (np.float32, np.shape(expected))
    np.testing.assert_allclose(found, expected, 0, ulps * EPS * np.abs(expected).max(initial=0))


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a small matrix takes many, which spares the slow devices."""
    monkeypatch.setattr(jacobi, "HALVES", (4,))
    monkeypatch.setattr(jacobi, "GRAM_PARTS", 2)


@pytest.mark.parametrize("n", [7, 19])
def test_svd_of_hard_matrices(device, small_tiles, n):
    check_svd(hard_matrices(n + 2, n))


@pytest.mark.parametrize("n", [7, 19])
def test_eigh_of_hard_matrices(device, small_tiles, n):
    check_eigh(hard_matrices(n, n, symmetric=True))


@in_depth
@pytest.mark.parametrize(
    ("m", "n", "dtype"), [(1, 1, "f"), (1, 5, "f"), (2, 2, "f"), (9, 40, "f"), (10, 9, "d")]
)
def test_other_shapes_and_f64(device, m, n, dtype, monkeypatch):
    if lacks(device, np.dtype(dtype)):
        pytest.skip("the device has no f64")
    if dtype == "d":
        monkeypatch.setattr(jacobi, "HALVES", (4,))
    check_svd(hard_matrices(m, n, dtype))
    check_eigh(hard_matrices(m, m, dtype, symmetric=True))


@pytest.mark.parametrize("device", ["cuda-host", "cuda"], indirect=True)
@pytest.mark.parametrize("n", [32, 40])
def test_full_size_tiles(device, n):
    check_svd(hard_matrices(n, n)[:3])
    check_eigh(hard_matrices(n, n, symmetric=True)[:3])


@in_depth
def test_svd_options(device):
    stack = hard_matrices(5, 4)
    values = check_svd(stack, full=True).S
    check_svd(stack.mT, full=True)
    np.testing.assert_array_equal(linalg.svd(stack, compute_uv=False), values)


@in_depth
def test_diagonal_matrices_keep_their_values(device):
    values = np.float32([3, -1e-30, 7e5, 0])
    assert linalg.eigh(np.diag(values)).eigenvalues.tolist() == sorted(values.tolist())
    np.testing.assert_allclose(linalg.svd(np.diag(values)).S, np.sort(abs(values))[::-1], 4 * EPS)


@in_depth
def test_eigh_reads_one_triangle_of_a_view(device):
    a = normal((2, 3, 4, 8))
    a[..., 0, 2] = np.nan
    view, expected = ff.asarray(a)[..., ::2], np.linalg.eigvalsh(exact(a[..., ::2]))
    close(linalg.eigh(view).eigenvalues.numpy(), expected)
    close(linalg.eigh(view.mT, UPLO="U").eigenvalues.numpy(), expected)
    np.testing.assert_array_equal(view.numpy(), a[..., ::2])


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("n", [7, 19])
def test_what_is_not_finite_raises(device, small_tiles, bad, n):
    for op, stack in (linalg.svd, hard_matrices(n + 2, n)), (linalg.eigh, hard_matrices(n, n)):
        stack[:] = 0
        stack[3, 2, 1] = bad
        with pytest.raises(linalg.LinAlgError, match="NaN or infinity"):
            op(stack)


@in_depth
@pytest.mark.parametrize("n", [7, 19])
def test_running_out_of_sweeps_raises(device, small_tiles, monkeypatch, n):
    monkeypatch.setattr(jacobi, "MAX_SWEEPS", 1)
    for op in linalg.svd, linalg.eigh:
        with pytest.raises(linalg.LinAlgError, match="did not converge"):
            op(normal((n, n)))


def three_ranks(m, n):
    k = min(m, n)
    return np.float32([with_spectrum(m, n, np.linspace(4, 1, k) * (np.arange(k) < r)) for r in (k, 2, 0)])


def test_what_is_built_on_svd(device):
    m, n = 9, 7
    a, b = three_ranks(m, n), normal((3, m, 2))
    inverse = np.linalg.pinv(exact(a), 1e-5)
    close(linalg.pinv(a), inverse)
    x, residuals, rank, s = linalg.lstsq(a, b)
    close(x, inverse @ b)
    close(s, np.linalg.svdvals(exact(a)))
    assert residuals.shape == (0,)
    assert rank.tolist() == linalg.matrix_rank(a).tolist() == [min(m, n), 2, 0]
    u, p = linalg.polar(a)
    close(u[0], sl.polar(exact(a[0]))[0])
    close(p, [sl.polar(each)[1] for each in exact(a)])
    close(np.float32(exact(u) @ p), a)
    close(np.linalg.svdvals(u), np.ones((3, min(m, n))))
    np.testing.assert_array_equal(p, p.mT)
    np.testing.assert_allclose(linalg.cond(a)[::2], [4, np.inf], 64 * EPS)
    for order in "fro", "nuc", 2:
        close(linalg.norm(a, order, (1, 2)), np.linalg.norm(exact(a), order, (1, 2)))


@in_depth
def test_what_is_built_on_svd_of_wide_matrices(device):
    a, b = normal((4, 5)), normal(4)
    close(linalg.lstsq(a, b)[0], np.linalg.pinv(exact(a)) @ b)
    for found, expected in zip(linalg.polar(a, "left"), sl.polar(exact(a), "left"), strict=True):
        close(found, expected)


@in_depth
@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 0)])
def test_lstsq_follows_numpy(device, shape):
    a, b = three_ranks(5, 4)[0], normal(shape)
    found, expected = linalg.lstsq(a, b), np.linalg.lstsq(exact(a), exact(b))
    for k in 0, 1, 3:
        close(found[k], expected[k])
    assert found[2] == expected[2]


@in_depth
def test_cutoffs(device):
    a, b = three_ranks(5, 4)[0], normal(5)
    assert linalg.matrix_rank(a, 2.5) == 2
    assert linalg.matrix_rank(a * np.float32(1e-30)) == 4
    assert [linalg.matrix_rank(each) for each in (b, 0 * b)] == [1, 0]
    close(linalg.pinv(a, 0.3), np.linalg.pinv(exact(a), 0.3))
    close(linalg.lstsq(a, b, 0.6)[0], np.linalg.lstsq(exact(a), exact(b), 0.6)[0])
    close(linalg.pinv(0 * a, 0), np.zeros((4, 5)))
    close(linalg.pinv(a * np.float32(1e30)), np.linalg.pinv(exact(a) * 1e30))


@in_depth
def test_lstsq_of_an_ill_conditioned_matrix(device):
    a = np.float32(with_spectrum(30, 6, np.logspace(0, -5, 6)))
    b = a @ normal((6, 3))
    ours, theirs = (np.linalg.norm(exact(a) @ solve(a, b)[0] - b) for solve in (linalg.lstsq, sl.lstsq))
    assert ours <= 4 * theirs


@in_depth
@pytest.mark.parametrize("p", [None, 2, -2, 1, -1, np.inf, -np.inf, "fro", "nuc"])
def test_cond(device, p):
    a = three_ranks(4, 4)[::2]
    np.testing.assert_allclose(linalg.cond(a, p), [np.linalg.cond(exact(a[0]), p), np.inf], 64 * EPS)


@in_depth
def test_norms_follow_numpy(device):
    x = normal((3, 4, 5))
    x[0, 0, :2] = 0
    vectors = [(order, -1) for order in (None, 0, 1, 2, 3, 0.5, np.inf, -np.inf)] + [(-2, 1), (None, None)]
    matrices = [(order, (2, 0)) for order in (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)]
    for order, axis in vectors + matrices:
        with np.errstate(divide="ignore"):
            expected = np.linalg.norm(exact(x), order, axis, True)
        close(linalg.norm(x, order, axis, True), expected)
    close(linalg.norm(x[0], 1), np.linalg.norm(exact(x[0]), 1))
    out = ff.zeros(())
    assert linalg.norm(x[1, 0], 1, out=out) is out
    close(out.numpy(), np.abs(exact(x[1, 0])).sum())


def test_norms_neither_overflow_nor_vanish(device):
    x = normal((6, 3000)) * np.float32([1e-30, 1e30, 1, 0, 1, 1])[:, None]
    x[2, 7], x[4, 9], x[5, 9] = 1e35, -np.inf, np.nan
    np.testing.assert_allclose(linalg.norm(x, axis=1), np.linalg.norm(exact(x), axis=1), 8 * EPS)


@in_depth
def test_other_powers_neither_overflow_nor_vanish(device):
    x = normal((4, 30)) * np.float32([1e-30, 1e30, 0, 1])[:, None]
    x[3, 1] = np.inf
    for order in 4, -4:
        with np.errstate(divide="ignore"):
            expected = np.linalg.norm(exact(x), order, 1)
        np.testing.assert_allclose(linalg.norm(x, order, 1), expected, 32 * EPS)


@in_depth
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (0, 3, 3)])
def test_empty_matrices(device, shape):
    a = np.zeros(shape, np.float32)
    for full in False, True:
        for found, expected in zip(linalg.svd(a, full), np.linalg.svd(a, full), strict=True):
            close(found, expected)
    close(linalg.pinv(a), a.mT)
    close(linalg.polar(a)[1], a.mT @ a)
    np.testing.assert_array_equal(linalg.matrix_rank(a), np.zeros(shape[:-2], np.int32), strict=True)
    for order in "fro", "nuc", 1, 2, np.inf:
        close(linalg.norm(a, order, (-2, -1)), np.zeros(shape[:-2]))
    close(linalg.lstsq(a, np.ones((*shape[:-1], 2), np.float32))[0], np.zeros((*shape[:-2], shape[-1], 2)))
    if shape[-1] == shape[-2]:
        assert [each.shape for each in linalg.eigh(a)] == [shape[:-1], shape]


@in_depth
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: linalg.svd(a[0]), ValueError, "svd: 'a'"),
        (lambda a: linalg.pinv(a.astype(np.int32)), TypeError, "pinv: 'a'"),
        (lambda a: linalg.pinv(a, -1), ValueError, "'rcond'"),
        (lambda a: linalg.matrix_rank(a, "1"), TypeError, "'tol'"),
        (lambda a: linalg.eigh(a), ValueError, "square"),
        (lambda a: linalg.eigh(a[:2], "X"), ValueError, "'UPLO'"),
        (lambda a: linalg.polar(a, "up"), ValueError, "'side'"),
        (lambda a: linalg.lstsq(a, a[:2]), ValueError, "lstsq: 'b'"),
        (lambda a: linalg.lstsq(a, a.astype(np.float16)), TypeError, "lstsq: 'b'"),
        (lambda a: linalg.cond(a, 1), ValueError, "square"),
        (lambda a: linalg.cond(a, 3), ValueError, "'p'"),
        (lambda a: linalg.cond(a[:0]), ValueError, "cond: 'a'"),
        (lambda a: linalg.norm(a, 3), ValueError, "'ord'"),
        (lambda a: linalg.norm(a[0], "fro"), ValueError, "'ord'"),
        (lambda a: linalg.norm(a[None], 1), ValueError, "'axis'"),
        (lambda a: linalg.norm(a[:0], -2), ValueError, "nothing to reduce"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(normal((3, 2)))
