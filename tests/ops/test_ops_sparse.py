"""Sparse formats, products and merges, against SciPy. Small whole numbers make most results exact."""

import operator
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from ops_support import assert_close, in_depth, lacks, normal

import fourfold as ff
from fourfold.kernels_src.sparse import sparse_product, tiling
from fourfold.ops import sparse

FORMATS = ["coo", "csr", "csc"]
EMPTY_SHAPES = [(0, 0), (0, 5), (5, 0), (6, 5)]


def whole(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).choice([-3, -2, -1, 1, 2, 3], shape).astype(dtype)


def scattered(shape, count, seed=0, dtype=np.float32):
    """Unsorted, with duplicates, and with no entry in two rows of three."""
    random = np.random.default_rng(seed)
    row, col = random.integers(0, shape[0], count) // 3 * 3, random.integers(0, shape[1], count)
    return sp.coo_array((whole(count, seed, dtype), (row, col)), shape=shape)


def with_lengths(lengths, cols, seed=0, dtype=np.float32):
    """Each row has a run of columns, from a random start."""
    lengths = np.asarray(lengths)
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    starts = np.random.default_rng(seed).integers(0, cols - lengths + 1)
    indices = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], lengths)
    return sp.csr_array((whole(indptr[-1], seed, dtype), indices, indptr), shape=(len(lengths), cols))


def uneven(dtype=np.float32):
    """Empty rows at both ends and for over a tile, short rows, and rows longer than a tile."""
    short = np.random.default_rng(0).integers(0, 9, 500)
    lengths = [0, 0, 0, 0, 0, 2039, 1, *short, 4500, 128, 300, *[0] * 9000, 127, 129, *[1] * 700, 0, 0]
    return with_lengths(lengths, 5000, dtype=dtype)


def assert_same(found, expected):
    """The same format and the very same entries, in order."""
    assert (found.format, found.shape, found.nnz) == (expected.format, expected.shape, expected.nnz)
    np.testing.assert_array_equal(found.data.numpy(), expected.data, strict=True)
    for name in ("row", "col") if found.format == "coo" else ("indptr", "indices"):
        np.testing.assert_array_equal(getattr(found, name).numpy(), getattr(expected, name))


def stored(matrix):
    """Ones where there are entries, whatever their values."""
    matrix = matrix.tocsr()
    return sp.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape)


def on_pattern(pattern, dense):
    pattern = pattern.tocsr().sorted_indices().tocoo()
    values = dense[pattern.row, pattern.col].astype(np.float32)
    return sp.csr_array((values, (pattern.row, pattern.col)), shape=pattern.shape)


def test_conversions_sort_entries_and_sum_duplicates(device):
    host = scattered((300, 70), 2500)
    coo = sparse.coo_array(host)
    csr, csc = sparse.csr_array(coo), sparse.csc_array(coo)
    assert_same(coo, host)
    for found in csr, sparse.csr_array(csc), sparse.csr_array(sparse.coo_array(csc)):
        assert_same(found, host.tocsr())
    for found in csc, sparse.csc_array(csr), sparse.csc_array(sparse.coo_array(csr)):
        assert_same(found, host.tocsc())
    for matrix in coo, csr, csc:
        assert_same(matrix, matrix.to_scipy())
        assert_same(matrix.T, matrix.to_scipy().T)
        np.testing.assert_array_equal(matrix.to_dense().numpy(), host.toarray(), strict=True)


@in_depth
def test_long_sorts_with_wide_keys_and_a_long_run_of_duplicates(device):
    host = scattered((70_000, 2**25), 7000)
    host.row[1000:5500], host.col[1000:5500] = 66_001, 2**25 - 1
    assert_same(sparse.csr_array(host), host.tocsr())


def test_compressed_arrays_may_be_unsorted_and_are_copied(device):
    data, indices, indptr = whole(7), np.array([4, 0, 4, 2, 2, 1, 3]), np.array([0, 3, 3, 5, 7])
    expected = sp.csr_array((data, indices, indptr), shape=(4, 5)).tocoo().tocsr()
    assert_same(sparse.csr_array((data, indices, indptr), (4, 5)), expected)
    assert_same(sparse.csc_array((data, indices.tolist(), indptr.astype(np.uint8)), (5, 4)), expected.T)
    parts = [ff.asarray(each) for each in (expected.data, expected.indices, expected.indptr)]
    matrix = sparse.csr_array(tuple(parts), (4, 5))
    doubled = sparse.csr_array(matrix)
    doubled.data *= 2
    for part in parts:
        part[...] = 10**6
    assert_same(matrix, expected)
    assert_same(doubled, expected * 2)


@pytest.mark.parametrize(
    ("indices", "indptr", "error", "message"),
    [
        ([0, 1, 3], [0, 2, 3], IndexError, r"indices\[2\] is out of range for an axis of 3"),
        ([0, -1, 2], [0, 2, 3], IndexError, r"indices\[1\]"),
        ([2**32, 1, 2], [0, 2, 3], IndexError, r"indices\[0\]"),
        (np.array([0, 1, 2**63], np.uint64), [0, 2, 3], IndexError, r"indices\[2\]"),
        ([2, 1, 0], [1, 2, 3], ValueError, r"indptr\[0\]"),
        ([2, 1, 0], [0, 2, 2], ValueError, r"from 0 to 3.*indptr\[2\]"),
        ([2, 1, 0], [0, 10**9, 3], ValueError, r"indptr\[1\]"),
        ([2, 1, 0], [0, -(2**31), 3], ValueError, r"indptr\[1\]"),
        ([2, 1, 0], [0, 2, 2**32 + 3], ValueError, r"indptr\[2\]"),
        ([0, 1, 2], [0, 3], ValueError, "'indptr' must have 3 elements"),
        ([0, 1], [0, 1, 2], ValueError, r"'data' must have shape \(2,\)"),
        ([0.0, 1.0, 2.0], [0, 2, 3], TypeError, "'indices' must hold integers"),
        ([[0, 1, 2]], [0, 2, 3], ValueError, "'indices' must have one axis"),
    ],
)
def test_malformed_compressed_arrays_raise(device, indices, indptr, error, message):
    with pytest.raises(error, match=f"csr_array: .*{message}"):
        sparse.csr_array((whole(3), indices, indptr), (2, 3))
    with pytest.raises(error, match=f"csc_array: .*{message}"):
        sparse.csc_array((whole(3), indices, indptr), (3, 2))


def test_malformed_coordinates_and_scipy_matrices_raise(device):
    for row, col, message in ([0, 2], [0, 0], r"row\[1\].* of 2"), ([0, 1], [-1, 0], r"col\[0\].* of 3"):
        with pytest.raises(IndexError, match=message):
            sparse.coo_array((whole(2), (ff.asarray(row), col)), (2, 3))
    with pytest.raises(ValueError, match="one length, not 2 and 1"):
        sparse.csr_array((whole(2), ([0, 1], [0])), (2, 3))
    broken = with_lengths([2, 2], 4)
    broken.indices[3] = 4
    with pytest.raises(IndexError, match=r"indices\[3\]"):
        sparse.coo_array(broken)


@in_depth
def test_wide_indices_on_the_device_never_wrap(device):
    def make(last):
        return sparse.coo_array((whole(2), (ff.asarray(np.array([0, last], np.int64)), [1, 1])), (2, 2))

    assert make(1).row.tolist() == [0, 1]
    with pytest.raises(IndexError, match=r"row\[1\]"):
        make(2**32 + 1)


def test_from_dense_keeps_what_reaches_the_threshold(device):
    x = scattered((40, 33), 600).toarray()
    x[1, 1], x[2, 2] = -0.0, np.nan
    assert_same(sparse.csr_array(x), sp.csr_array(x))
    for form in FORMATS:
        expected = sp.csr_array(np.where(abs(x) < 2, 0, x)).asformat(form)
        assert_same(sparse.from_dense(ff.asarray(x), 2, form), expected)


def test_diagonals(device):
    host = scattered((20, 14), 300)
    for matrix in sparse.csr_array(host.tocsr()), sparse.csc_array(host.tocsc()):
        for k in 0, 3, -3, -19, 13, 14, -25:
            found = sparse.diagonal(matrix, k).numpy()
            np.testing.assert_array_equal(found, host.toarray().diagonal(k), strict=True)


@pytest.mark.parametrize("shape", EMPTY_SHAPES)
@in_depth
def test_every_op_takes_empty_matrices(device, shape):
    (rows, cols), zeros = shape, np.zeros(shape, np.float32)
    for form in FORMATS:
        make, host = getattr(sparse, f"{form}_array"), sp.csr_array(zeros)
        for source in zeros, host, host.tocoo(), host.tocsc():
            assert_same(matrix := make(source), host.asformat(form))
        np.testing.assert_array_equal(matrix.to_dense().numpy(), zeros, strict=True)
    assert sparse.diagonal(matrix).tolist() == [0] * min(shape)
    assert sparse.spmv(matrix, whole(cols), out=whole(rows)).tolist() == [0] * rows
    for width in 0, 4:
        np.testing.assert_array_equal(sparse.spmm(matrix, whole((cols, width))), np.zeros((rows, width)))
        np.testing.assert_array_equal(sparse.dsmm(whole((width, rows)), matrix), np.zeros((width, cols)))
    assert_same(sparse.spgemm(matrix, matrix.T), host @ host.T)
    for op in sparse.add, sparse.divide:
        assert_same(op(matrix, matrix), host.tocsc())


def test_a_matrix_with_no_entries_beside_one_with_some(device):
    host = with_lengths([2, 0, 3, 5, 1], 5)
    nothing = sp.csr_array((5, 5), dtype=np.float32)
    full, empty = sparse.csr_array(host), sparse.csr_array(nothing)
    assert sparse.spmv(empty, whole(5)).tolist() == [0] * 5
    assert_same(sparse.subtract(empty, full), -host)
    assert_same(sparse.add(full, empty), host)
    for op in sparse.multiply, sparse.spgemm:
        assert_same(op(full, empty), nothing)
        assert_same(op(empty, full), nothing)


def test_spmv_on_uneven_rows(device):
    host = uneven()
    matrix, x = sparse.csr_array(host), whole(5000)
    np.testing.assert_array_equal(sparse.spmv(matrix, x), host @ x, strict=True)
    x = normal(5000)
    assert_close(sparse.spmv(matrix, x), host.astype(float) @ x, scale=100)


@in_depth
def test_spmv_wherever_a_row_meets_a_cut(device):
    for lead in range(tiling.STEP - 3, tiling.STEP + 2):
        for lengths in [lead], [0, 0, 0, lead, 0, 0, 0, 0, 1], [lead, tiling.STEP, 0, 0, 0, 0, 0, 0]:
            host, x = with_lengths(lengths, 2100), whole(2100)
            np.testing.assert_array_equal(sparse.spmv(sparse.csr_array(host), x), host @ x)


def test_products_with_one_very_long_row(shader_device):
    """Its carries fill two blocks of SpMV's second kernel, and reach into a third."""
    cols = 2 * tiling.BLOCK * tiling.STEP + 30_000
    host, x = with_lengths([3, 5000, cols, 0, 7000, 2], cols), whole((cols, 4))
    matrix, expected = sparse.csr_array(host), host @ x
    np.testing.assert_array_equal(sparse.spmv(matrix, x[:, 0].copy()), expected[:, 0])
    np.testing.assert_array_equal(sparse.spmm(matrix, x), expected)


def test_nan_and_infinity_stay_in_their_rows(device):
    host, x = uneven(), whole((5000, 4))
    host.data[[0, 2039, 2500, 6000, -1]] = np.inf, np.nan, np.nan, -np.inf, np.inf
    matrix = sparse.csr_array(host)
    np.testing.assert_array_equal(sparse.spmv(matrix, x[:, 0].copy()), host @ x[:, 0])
    np.testing.assert_array_equal(sparse.spmm(matrix, x), host @ x)


def test_spmv_in_a_graph_and_onto_its_own_input(device):
    host, start = with_lengths([3] * 800, 800), whole(800)
    matrix, x = sparse.csr_array(host), ff.asarray(start)
    with ff.capture() as graph:
        assert sparse.spmv(matrix, x, out=x) is x
    graph.replay()
    matrix.data *= 2
    graph.replay()
    np.testing.assert_array_equal(x.numpy(), 2 * host @ (host @ start))


@in_depth
def test_products_take_any_format_and_strides(device):
    host, x, y = scattered((30, 20), 200), whole((40, 6)), whole((3, 30))
    for form in "coo", "csc":
        matrix, held = getattr(sparse, f"{form}_array")(host), ff.asarray(x)
        np.testing.assert_array_equal(sparse.spmv(matrix, held[::-2, 1]).numpy(), host @ x[::-2, 1])
        for key in np.s_[::2, 1:5], np.s_[:20, ::2], np.s_[:20, :1]:
            np.testing.assert_array_equal(sparse.spmm(matrix, held[key]).numpy(), host @ x[key])
        out = ff.empty((20, 3)).T
        assert sparse.dsmm(y, matrix, out=out) is out
        np.testing.assert_array_equal(out.numpy(), y @ host)


def test_spmm_and_dsmm_on_uneven_rows(device):
    host, x = uneven(), whole((5000, 8))
    matrix = sparse.csr_array(host)
    np.testing.assert_array_equal(sparse.spmm(matrix, x), host @ x, strict=True)
    np.testing.assert_array_equal(sparse.dsmm(x.T, matrix.T), (host @ x).T, strict=True)


@pytest.mark.parametrize(
    ("op", "pattern", "oracle"),
    [
        (sparse.add, operator.add, np.add),
        (sparse.subtract, operator.add, np.subtract),
        (sparse.multiply, operator.mul, np.multiply),
        (sparse.divide, operator.mul, np.divide),
    ],
)
def test_merges(device, op, pattern, oracle):
    a = with_lengths([0, 5, 0, 300, 2, 0, 40, 1, 0], 300)
    b = with_lengths([0, 0, 7, 150, 300, 0, 280, 1, 3], 300, seed=1)
    b.data = np.copysign(2 ** abs(b.data), b.data) / 2
    with np.errstate(all="ignore"):
        expected = on_pattern(pattern(stored(a), stored(b)), oracle(a.toarray(), b.toarray()))
    assert op not in (sparse.add, sparse.subtract) or (expected.data == 0).any()
    assert_same(op(sparse.csr_array(a), sparse.csr_array(b)), expected)
    assert_same(op(sparse.csc_array(a.tocsc()), sparse.csr_array(b)), expected.tocsc())


def assert_product(a, b):
    expected = on_pattern(stored(a) @ stored(b), (a @ b).toarray())
    assert (expected.data == 0).any()
    assert_same(sparse.spgemm(sparse.csr_array(a), sparse.csr_array(b)), expected)


def test_spgemm_on_short_rows(device, monkeypatch):
    monkeypatch.delattr(sparse_product, "_by_sorting")
    lengths = np.random.default_rng(0).integers(0, 9, 200)
    assert_product(with_lengths([*lengths, 0], 60), with_lengths([*lengths[:59], 0], 30, seed=1))


@in_depth
@pytest.mark.parametrize("longest", [9, 32, 33])
def test_spgemm_at_each_number_of_ways(device, longest):
    assert tiling.merge_ways(4, longest, 3) == {9: 16, 32: 32, 33: None}[longest]
    assert_product(with_lengths([longest, 0, 8, longest - 1] * 4, 40), with_lengths([3, 2, 0, 3] * 10, 12, 1))


def uneven_factors():
    a = with_lengths([0, 0, 3, 120, 0, 20, 20, 1, 20, 0], 120)
    return a, with_lengths([0, 30, 2, 90] * 30, 300, seed=1)


def test_spgemm_on_uneven_rows(device):
    assert_product(*uneven_factors())


@in_depth
def test_spgemm_in_batches_that_one_row_outgrows(device, monkeypatch):
    monkeypatch.setattr(sparse_product, "batch_products", lambda device: 1500)
    assert_product(*uneven_factors())


@in_depth
def test_f64_keeps_its_precision(device):
    host = scattered((30, 30), 400, dtype=np.float64) / 3
    if lacks(device, host.dtype):
        with pytest.raises(TypeError, match=r"lacks; pass dtype=ff\.f32"):
            sparse.csr_array(host)
        return
    matrix, dense, x = sparse.csr_array(host), host.toarray(), normal((30, 4), np.float64)
    band = with_lengths([3] * 30, 30, dtype=np.float64) / 3
    for found, expected in [
        (sparse.spmv(matrix, x[:, 0]), dense @ x[:, 0]),
        (sparse.spmm(matrix, x), dense @ x),
        (sparse.spgemm(matrix, matrix).to_dense().numpy(), dense @ dense),
        (sparse.spgemm(sparse.csr_array(band), matrix).to_dense().numpy(), band @ dense),
        (sparse.subtract(matrix, matrix.T).to_dense().numpy(), dense - dense.T),
        (sparse.from_dense(dense).to_dense().numpy(), dense),
    ]:
        assert_close(found, expected, np.float64, scale=10)


def test_types_and_devices_are_chosen_as_a_matrix_is_made(device):
    host, other = sp.eye_array(4, dtype=np.int64, format="dia"), ff.device("interpreter")
    matrix = sparse.csr_array(host, dtype=ff.f32, device=other)
    assert (matrix.dtype, matrix.device) == (np.float32, other)
    assert sparse.spmv(matrix, np.arange(4, dtype=np.float32)).tolist() == [0, 1, 2, 3]
    moved = sparse.csr_array(matrix, device=device)
    assert moved.device is moved.indptr.device is device
    assert_same(moved, host.tocsr().astype(np.float32))
    if device is not other:
        with pytest.raises(ff.DeviceError, match="spmv: the sparse matrix is on interpreter"):
            sparse.spmv(matrix, ff.zeros(4))
        with pytest.raises(ff.DeviceError, match="add: 'a' is on interpreter"):
            sparse.add(matrix, moved)


@in_depth
def test_wrong_arguments_are_named(device):
    host = with_lengths([1, 2], 3)
    a, parts = sparse.csr_array(host), (host.data, host.indices, host.indptr)
    for error, message, call in [
        (TypeError, "'a' must be one of fourfold's sparse arrays, not scipy", lambda: sparse.spmv(host, 0)),
        (TypeError, "'x' must hold f32, not i32", lambda: sparse.spmv(a, np.ones(3, np.int32))),
        (TypeError, "'x' must be an array", lambda: sparse.spmm(a, None)),
        (ValueError, r"'x' must have shape \(3,\)", lambda: sparse.spmv(a, whole(2))),
        (ValueError, r"'out' must have shape \(2,\)", lambda: sparse.spmv(a, whole(3), out=whole(3))),
        (ValueError, r"'x' must have shape \(3, 4\)", lambda: sparse.spmm(a, whole((2, 4)))),
        (ValueError, r"'x' must have shape \(rows, 2\)", lambda: sparse.dsmm(whole(2), a)),
        (ValueError, r"'b' must have shape \(3, columns\)", lambda: sparse.spgemm(a, a)),
        (ValueError, r"'b' must have shape \(2, 3\)", lambda: sparse.add(a, a.T)),
        (TypeError, "'b' must be one of", lambda: sparse.multiply(a, 2.0)),
        (ValueError, "'shape' must be a pair", lambda: sparse.csr_array(parts)),
        (ValueError, "'shape' must be from 0 to", lambda: sparse.csr_array(parts, (2, 2**31))),
        (ValueError, r"'shape' is \(3, 3\)", lambda: sparse.csr_array(host, (3, 3))),
        (TypeError, r"must be \(data, \(row, col\)\)$", lambda: sparse.coo_array(parts, (2, 3))),
        (TypeError, "'data' must hold f32 or f64", lambda: sparse.csr_array(host.astype(np.int32))),
        (TypeError, "must hold real numbers", lambda: sparse.csr_array(host * 1j, dtype=ff.f32)),
        (TypeError, "'dtype' must be f32 or f64", lambda: sparse.csr_array(host, dtype=ff.i32)),
        (ValueError, "'matrix' must have two axes", lambda: sparse.csc_array(whole(3))),
        (ValueError, "'threshold' must be at least 0", lambda: sparse.from_dense(whole((2, 2)), np.nan)),
        (ValueError, "'format' must be", lambda: sparse.from_dense(whole((2, 2)), format="dia")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_scipy_is_optional(tmp_path):
    script = (
        "import sys; sys.modules['scipy'] = None; import fourfold as ff\n"
        "with ff.device('interpreter'): print(ff.ops.sparse.coo_array(([2.0], ([0], [1])), (1, 2)).nnz)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")
