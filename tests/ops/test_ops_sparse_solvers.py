"""Level scheduling, triangular solves, ILU(0) and IC(0), against SciPy and serial loops."""

import gc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from ops_support import assert_close, exact, in_depth, lacks, normal
from scipy.sparse.linalg import spsolve_triangular

import fourfold as ff
from fourfold.kernels_src.sparse import incomplete, levels, schedules, triangular
from fourfold.ops import sparse


def dominant(pattern, symmetric=False, dtype=np.float32):
    """Random values on a pattern and the diagonal, with which every factorisation is well conditioned."""
    a = sp.csr_array(pattern, dtype=np.float64)
    a.data = np.random.default_rng(1).uniform(-1, 1, a.nnz)
    a = a + a.T if symmetric else a
    return sp.csr_array(a + sp.diags_array(2 + abs(a).sum(axis=1)), dtype=dtype)


def scattered(n, per_row):
    return sp.random_array((n, n), density=min(per_row / n, 1), rng=0)


def chain(n):
    return sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(n, n))


def arrow(n, hubs):
    """Each hub has a whole row and a whole column."""
    a = sp.coo_array((np.ones(n * len(hubs)), (np.repeat(hubs, n), np.tile(range(n), len(hubs)))), (n, n))
    return a + a.T


def mixed():
    """Wide levels and narrow ones, of short rows and long."""
    blocks = scattered(1500, 0.5), chain(12), arrow(280, [0, 279]), scattered(40, 5)
    return sp.block_diag(blocks)


def check_levels(a, kind):
    n, a = a.shape[0], sp.csr_array(a)
    level = np.zeros(n, int)
    for i in reversed(range(n)) if kind == "upper" else range(n):
        cols = a.indices[a.indptr[i] : a.indptr[i + 1]]
        level[i] = 1 + level[cols[cols > i if kind == "upper" else cols < i]].max(initial=-1)
    level_ptr, rows = sparse.level_schedule(sparse.csr_array(a, dtype=ff.f32), kind)
    assert level_ptr.dtype == rows.dtype == np.int32
    assert level_ptr.tolist() == [0, *np.bincount(level).cumsum()]
    np.testing.assert_array_equal(rows.numpy(), np.argsort(level, kind="stable"))


def solution(a, b, lower=True, unit_diagonal=False):
    part = (sp.tril if lower else sp.triu)(a.astype(np.float64), format="csr")
    return spsolve_triangular(part, exact(b), lower, unit_diagonal=unit_diagonal)


def check_solve(a, columns=(), kind=sparse.csr_array, **options):
    b = normal((a.shape[0], *columns), a.dtype)
    expected = solution(a, b, **options)
    assert_close(sparse.spsolve_triangular(kind(a), b, **options), expected, a.dtype, abs(expected).max())


def check_pattern(found, expected):
    expected = sp.csr_array(expected)
    np.testing.assert_array_equal(found.indptr, expected.indptr)
    np.testing.assert_array_equal(found.indices, expected.indices)


def check_product(left, right, a):
    """`left @ right` is `a` on its pattern, within the rounding of each entry's sum."""
    a, left, right = sp.coo_array(a), sp.csr_array(left, dtype=float), sp.csc_array(right, dtype=float)
    found, size = ((x @ y).tocsr()[a.row, a.col] for x, y in ((left, right), (abs(left), abs(right))))
    assert (abs(found - a.data) <= 32 * np.finfo(a.dtype).eps * size).all()


def check_ilu(a, kind=sparse.csr_array):
    low, up = (each.to_scipy() for each in sparse.ilu0(kind(a)))
    check_pattern(low, sp.tril(a, -1))
    check_pattern(up, sp.triu(a))
    check_product(low + sp.eye_array(a.shape[0]), up, a)


def check_ic(a, kind=sparse.csr_array):
    low = sparse.ic0(kind(a)).to_scipy()
    check_pattern(low, sp.tril(a))
    check_product(low, low.T, sp.tril(a))


def small(rows):
    """Zeros are stored, and None is not."""
    row, col = np.nonzero([[value is not None for value in each] for each in rows])
    data = np.array([rows[i][j] for i, j in zip(row, col, strict=True)], np.float32)
    return sparse.csr_array(sp.csr_array((data, (row, col)), (len(rows), len(rows))))


def test_levels(device):
    check_levels(mixed(), "lower")


def test_solves(device):
    a = dominant(mixed())
    check_solve(a)
    check_solve(sp.csr_array(mixed() / 16, dtype=np.float32), lower=False, unit_diagonal=True)


def test_factors(device):
    pattern = sp.block_diag([scattered(1500, 0.5), chain(12), arrow(70, [0, 69]), scattered(40, 5)])
    check_ilu(dominant(pattern))
    check_ic(dominant(pattern, symmetric=True))


@in_depth
def test_many_long_rows_in_one_level(device):
    """They have many entries in one triangle, and many dependents in the other."""
    tall = np.ones((70, 6))
    pattern = sp.block_array([[sp.eye_array(70), tall], [tall.T, None]])
    check_levels(pattern, "upper")
    check_solve(dominant(pattern), (3,))
    check_ilu(dominant(pattern))


def test_bad_pivots_raise(device):
    ones = np.ones(2, np.float32)
    with pytest.raises(LinAlgError, match="diagonal holds a zero"):
        sparse.spsolve_triangular(small([[1, None], [1, 0]]), ones)
    for op in sparse.ilu0, sparse.ic0:
        for rows in [[1, 2], [2, 4]], [[1, 2], [2, np.nan]], [[1, 2], [2, np.inf]]:
            with pytest.raises(LinAlgError, match="pivot of row 1"):
                op(small(rows))


@pytest.mark.drivers_only
def test_a_chain_of_very_many_levels(shader_device):
    """In one launch, these would take more passes of a loop than lavapipe allows."""
    a = dominant(chain(24_000), symmetric=True)
    level_ptr, rows = sparse.level_schedule(sparse.csr_array(a), "upper")
    np.testing.assert_array_equal(level_ptr.numpy(), np.arange(24_001))
    np.testing.assert_array_equal(rows.numpy(), np.arange(24_000)[::-1])
    check_solve(a)
    check_ilu(a)


@pytest.mark.drivers_only
def test_one_very_long_row(shader_device):
    a = dominant(arrow(70_000, [69_999]), symmetric=True)
    check_solve(a)
    check_solve(a, lower=False)
    # With no fill, the factor is Cholesky's, which has a closed form here.
    diagonal, last = exact(a.diagonal()), exact(a[[-1]].toarray()[0, :-1])
    last /= np.sqrt(diagonal[:-1])
    found = sparse.ic0(sparse.csr_array(a)).data.numpy()
    assert_close(found, np.r_[np.sqrt(diagonal[:-1]), last, np.sqrt(diagonal[-1] - last @ last)])


@in_depth
def test_work_cut_into_many_launches_passes_the_checker(device, monkeypatch):
    """With a GPU's large blocks for narrow levels, and long rows that must be resumed."""
    dtype = np.float32 if lacks(device, np.float64) else np.float64
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    for module in levels, schedules, incomplete:
        monkeypatch.setattr(module, "PASSES", 400)
    for module in levels, schedules:
        monkeypatch.setattr(module, "narrow_threads", lambda device: min(1024, device.limits.max_block))
    pattern = sp.block_diag([chain(20), arrow(70, [0, 68, 69]), arrow(90, [89]), scattered(30, 4)])
    check_levels(pattern, "ilu")
    check_solve(dominant(pattern, dtype=dtype), (2,))
    check_ilu(dominant(pattern, dtype=dtype))
    check_ic(dominant(pattern, True, dtype))


@in_depth
def test_factors_without_fill_are_exact(device):
    a = dominant(chain(9), symmetric=True)
    low, up = (exact(each.to_dense().numpy()) for each in sparse.ilu0(sparse.csr_array(a)))
    np.testing.assert_allclose((np.eye(9) + low) @ up, a.toarray(), atol=1e-6)
    a = dominant(np.ones((9, 9)), symmetric=True)
    expected = np.linalg.cholesky(exact(a.toarray()))
    for given in a, sp.tril(a, format="csr"):
        assert_close(sparse.ic0(sparse.csr_array(given)).to_dense().numpy(), expected, scale=1)


@in_depth
def test_shifts(device):
    _, up = sparse.ilu0(small([[0, 1, None], [None, 0.25, 1], [None, 1, 4]]), diagonal_shift=0.5)
    assert up.to_dense().tolist() == [[0.5, 1, 0], [0, 0.25, 1], [0, 0, 0.5]]
    _, up = sparse.ilu0(small([[1e-12, 1], [None, 1]]), 2)
    assert up.data.tolist() == [2, 1, 1]
    indefinite = small([[1, 2], [2, 2]])
    with pytest.raises(LinAlgError, match="row 1 is not positive"):
        sparse.ic0(indefinite)
    assert sparse.ic0(indefinite, diagonal_shift=3).data.tolist() == [2, 1, 2]


@in_depth
def test_empty_rows_and_missing_diagonals(device):
    a, b = small([[2, None, None], [None, None, None], [3, 1, None]]), np.ones(3, np.float32)
    assert sparse.spsolve_triangular(a, b, unit_diagonal=True).tolist() == [1, 1, -3]
    for op, *args in (sparse.spsolve_triangular, b), (sparse.ilu0, 1.0), (sparse.ic0, 1.0):
        with pytest.raises(LinAlgError, match=r"row 1 .*no diagonal entry"):
            op(a, *args)
    assert sparse.spsolve_triangular(small([[0, 7], [2, 0]]), b[:2], True, True).tolist() == [1, -1]


@in_depth
def test_empty_matrices(device):
    for n in 0, 3:
        a = sp.csr_array((n, n), dtype=np.float32)
        check_levels(a, "lower")
        for b in normal(n), normal((n, 2)), normal((n, 0)):
            found = sparse.spsolve_triangular(sparse.csr_array(a), b, unit_diagonal=True)
            np.testing.assert_array_equal(found, b, strict=True)
    nothing = sparse.csr_array(np.zeros((0, 0), np.float32))
    assert [(each.shape, each.nnz) for each in (*sparse.ilu0(nothing), sparse.ic0(nothing))] == [
        ((0, 0), 0)
    ] * 3
    check_levels(sp.eye_array(5), "upper")
    check_ilu(dominant(sp.eye_array(5)))


@in_depth
@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_duplicates_and_unsorted_indices(device, format):
    def scrambled(a):
        """Each entry in two halves, and each row or column in no order."""
        a = a.tocoo()
        order = np.random.default_rng(2).permutation(2 * a.nnz) % a.nnz
        if format == "coo":
            return sparse.coo_array((a.data[order] / 2, (a.row[order], a.col[order])), a.shape)
        major, minor = (a.row, a.col) if format == "csr" else (a.col, a.row)
        order = order[np.argsort(major[order], kind="stable")]
        parts = a.data[order] / 2, minor[order], np.r_[0, 2 * np.bincount(major).cumsum()]
        return getattr(sparse, f"{format}_array")(parts, a.shape)

    a = dominant(scattered(20, 3))
    check_solve(a, kind=scrambled)
    check_solve(a, (35,), scrambled, lower=False)
    check_ilu(a, scrambled)
    check_ic(dominant(a, symmetric=True), scrambled)


@in_depth
def test_a_kept_plan_sees_new_values_and_can_be_captured(device):
    a, b = dominant(scattered(20, 3)), normal((20, 2))
    matrix, x = sparse.csr_array(a), ff.asarray(b)
    assert sparse.spsolve_triangular(matrix.T, x, out=x) is x
    assert_close(x.numpy(), solution(a.T, b), scale=1)
    column = ff.asarray(b)[::-1, 1]
    with ff.capture() as graph:
        x = sparse.spsolve_triangular(matrix.T, column)
    matrix.data *= 2
    graph.replay()
    assert_close(x.numpy(), solution(2 * a.T, b[::-1, 1]), scale=1)
    gc.collect()
    kept = len(triangular._plans)
    del matrix
    gc.collect()
    assert len(triangular._plans) == kept - 1


@in_depth
def test_bad_arguments(device):
    a, wide = small([[1]]), sparse.csr_array(np.ones((1, 2), np.float32))
    for error, message, op, *args in (
        *((ValueError, "square", op, wide) for op in (sparse.level_schedule, sparse.ilu0, sparse.ic0)),
        (ValueError, "square", sparse.spsolve_triangular, wide, normal(1)),
        (TypeError, "sparse arrays", sparse.ilu0, np.eye(2)),
        (ValueError, "'kind'", sparse.level_schedule, a, "both"),
        (ValueError, "'b' must have shape", sparse.spsolve_triangular, a, normal(2)),
        (ValueError, "'b' must have shape", sparse.spsolve_triangular, a, normal((1, 1, 1))),
        (TypeError, "'b' must hold f32", sparse.spsolve_triangular, a, normal(1, np.float16)),
        (ValueError, "'diagonal_shift'", sparse.ic0, a, -1),
        (ValueError, "'diagonal_shift'", sparse.ilu0, a, np.nan),
        (TypeError, "'diagonal_shift'", sparse.ilu0, a, "1"),
    ):
        with pytest.raises(error, match=message):
            op(*args)
