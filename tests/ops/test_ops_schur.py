"""Schur forms, QZ and general eigenproblems. Errors are held to LAPACK's own, in the same precision."""

import numpy as np
import pytest
import scipy.linalg as sl
import torch
from linalg_support import assert_like_lapack, disguised, each_real, graded, jordan, size, wide
from ops_support import in_depth, lacks, normal

import fourfold as ff
from fourfold.kernels_src.linalg import schur

la = ff.ops.linalg


def hard(n, dtype=np.float32):
    """The cyclic shift is where the usual shifts of the QR iteration make no progress."""
    return np.stack(
        [
            normal((n, n)),
            graded((n, n), 6),
            graded((n, n), 1, rank=2),
            disguised(np.diag(1 + np.arange(n) % 2)),
            disguised(jordan(n // 2, 2), jordan(n - n // 2, -1)),
            jordan(n, 2).T,
            np.roll(np.eye(n), 1, 0),
            np.zeros((n, n)),
        ]
    ).astype(dtype)


def assert_factors(stack, found, lapacks):
    """Each of the two is a list of (left, middle, right), whose products should be the stack."""

    def errors(triples):
        residuals, skews = [], []
        for a, (left, middle, right) in zip(stack, triples, strict=True):
            residuals.append(size(wide(left) @ middle @ right.conj().T - a) / (size(a) or 1))
            skews += (size(wide(x).conj().T @ x - np.eye(len(a))) for x in (left, right))
        return max(residuals), max(skews)

    for error, bound in zip(errors(found), errors(lapacks), strict=True):
        assert_like_lapack(error, bound, stack.dtype)


def pair_rows(t):
    """The first rows of the 2 by 2 blocks of a matrix that must have nothing else under its diagonal."""
    (rows,) = np.nonzero(np.diag(t, -1))
    assert not np.tril(t, -2).any() and (np.diff(rows) > 1).all()
    return rows


def assert_same_values(found, expected, tolerance):
    gaps = np.abs(np.subtract.outer(found, expected))
    assert max(gaps.min(0).max(), gaps.min(1).max()) <= tolerance


def check_schur(stack, output="real"):
    forms, bases = la.schur(stack, output)
    lapacks = [sl.schur(a, output) for a in stack]
    assert (forms.dtype, bases.dtype) == (lapacks[0][0].dtype,) * 2
    found = list(zip(bases, forms, bases, strict=True))
    assert_factors(stack, found, [(z, t, z) for t, z in lapacks])
    for t in forms:
        for k in pair_rows(t):
            assert output == "real" and t[k, k] == t[k + 1, k + 1]
            assert np.sign(t[k, k + 1]) == -np.sign(t[k + 1, k])


def check_qz(first, second):
    s, t, q, z = la.qz(first, second)
    lapacks = [sl.qz(a, b) for a, b in zip(first, second, strict=True)]
    for k, (stack, forms) in enumerate(((first, s), (second, t))):
        assert_factors(stack, list(zip(q, forms, z, strict=True)), [(x[2], x[k], x[3]) for x in lapacks])
    assert not np.tril(t, -1).any() and (np.diagonal(t, 0, 1, 2) >= 0).all()
    for upper, triangle in zip(s, t, strict=True):
        for k in pair_rows(upper):
            assert triangle[k, k + 1] == 0


def check_eig(stack):
    def worst(pairs):
        return max(
            size(wide(a) @ v - wide(v) * w) / (size(a) or 1) for a, (w, v) in zip(stack, pairs, strict=True)
        )

    values, vectors = la.eig(stack)
    assert values.dtype == vectors.dtype == np.result_type(stack, np.complex64)
    assert_like_lapack(worst(zip(values, vectors, strict=True)), worst(map(sl.eig, stack)), stack.dtype)
    np.testing.assert_allclose(np.linalg.norm(wide(vectors), axis=1), 1, 8 * np.finfo(stack.dtype).eps)
    for w in values:
        np.testing.assert_array_equal(np.sort(w), np.sort(w.conj()))


def test_schur(device):
    check_schur(hard(5))


def test_eig(device):
    check_eig(hard(5))


def test_qz(device):
    """A singular second matrix gives infinite eigenvalues."""
    stack = hard(4)[:3]
    check_qz(stack, stack[[2, 0, 1]])


@in_depth
@each_real
def test_every_form_in_either_precision(device, dtype):
    if not lacks(device, dtype):
        stack = hard(3, dtype)
        check_schur(stack, "complex")
        check_eig(stack)
        check_qz(stack, np.roll(stack, 3, 0))


@pytest.mark.drivers_only
def test_matrices_that_take_many_launches(shader_device):
    stack = hard(70)
    check_schur(stack)
    check_eig(stack)
    check_qz(stack, np.roll(stack, 1, 0))


@in_depth
def test_a_launch_may_stop_after_any_move(device, monkeypatch):
    a = normal((4, 4))
    expected = la.schur(a)
    monkeypatch.setattr(schur, "PASSES", 1)
    np.testing.assert_array_equal(la.schur(a), expected)


@in_depth
def test_eigenvalues_are_numpys_at_any_scale(device):
    a, grades = normal((4, 4), np.float64, 3), np.logspace(0, 12, 4)
    scales = np.array([1, 1e30, 1e-30, 1])
    stack = (np.stack([a, a, a, a * grades / grades[:, None]]) * scales[:, None, None]).astype(np.float32)
    for values, scale in zip(la.eig(stack)[0], scales, strict=True):
        assert_same_values(wide(values) / scale, np.linalg.eigvals(a), 1e-5)


@in_depth
def test_a_pencils_eigenvalues_are_scipys(device):
    a, b = normal((4, 4)), normal((4, 4), seed=1)
    b[:, 1] = 0
    *_, alpha, beta = la.qz(a, b, eigenvalues=True)
    expected = sl.eigvals(wide(a), wide(b))
    assert np.count_nonzero(beta == 0) == 1
    assert_same_values(alpha[beta > 0] / beta[beta > 0], expected[np.abs(expected) < 1e9], 1e-4)


@in_depth
def test_rsf2csf(device):
    a = normal((5, 5))
    real = sl.schur(a)
    assert len(pair_rows(real[0]))
    (t, z), (lapacks_t, lapacks_z) = la.rsf2csf(*real), sl.rsf2csf(*real)
    assert t.dtype == np.complex64 and not np.tril(t, -1).any()
    assert_factors(a[None], [(z, t, z)], [(lapacks_z, lapacks_t, lapacks_z)])
    with pytest.raises(ValueError, match="'t' must be upper triangular"):
        la.rsf2csf(a, a)


@in_depth
def test_results_are_of_the_kind_given(device):
    turn = np.float32([[0, -2], [2, 0]])
    for values in la.eig(ff.asarray(turn).mT)[0].numpy(), la.eig(torch.from_numpy(turn))[0].numpy():
        np.testing.assert_array_equal(values, np.complex64([2j, -2j]), strict=True)
    np.testing.assert_array_equal(la.eig(np.float32([[3]]))[1], [[1]])
    for shape in (0, 0), (0, 2, 2):
        empty = np.zeros(shape, np.float32)
        assert [x.shape for x in (*la.eig(empty), *la.qz(empty, empty))] == [shape[:-1], *[shape] * 5]


@in_depth
def test_what_cannot_converge_raises(device, monkeypatch):
    for bad in np.nan, np.inf:
        with pytest.raises(la.LinAlgError, match="NaN or infinity"):
            la.eig(np.float32([[1, bad], [2, 3]]))
    monkeypatch.setattr(schur, "MAX_SWEEPS", 2)
    with pytest.raises(la.LinAlgError, match="did not converge"):
        la.schur(np.roll(np.eye(4, dtype=np.float32), 1, 0))


def test_bad_arguments_are_named():
    a = np.eye(3, dtype=np.float32)
    with pytest.raises(ValueError, match="eig: 'a' must be square"):
        la.eig(a[:2])
    with pytest.raises(ValueError, match="schur: 'output' must be"):
        la.schur(a, "r")
    with pytest.raises(ValueError, match="qz: 'b' must have shape"):
        la.qz(a, a[:2, :2])
