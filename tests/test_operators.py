"""The operators, methods and indexing of device arrays, against NumPy's."""

import operator
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fourfold as ff

A = np.random.default_rng(0).integers(-9, 9, (3, 4), np.int32)
B = np.int32([1, 2, 3, 5])
X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.fixture(autouse=True)
def _checked_interpreter(monkeypatch):
    """All this is host code, but for the ops, which have their own tests on every device."""
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with ff.device("interpreter"):
        yield


def assert_same(found, expected):
    assert type(found) is ff.DeviceArray
    assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_binary_operators(name):
    function, a, b = getattr(operator, name), ff.asarray(A), ff.asarray(B)
    for left, right in [(a, b), (A, b), (a, B), (a, B.tolist())]:
        assert_same(function(left, right), function(A, B))
    assert_same(function(a, 3), function(A, 3))
    for number in (3, np.int32(3)):
        assert_same(function(number, b), function(3, B))
    if name in ARITHMETIC:
        assert getattr(operator, f"i{name.rstrip('_')}")(a, b) is a
        assert_same(a, function(A, B))


def test_other_operators():
    a, b, x = ff.asarray(A), ff.asarray(B), ff.asarray(X)
    for function in (operator.neg, operator.pos, operator.abs, operator.invert):
        assert_same(function(a), function(A))
    assert_same(~(a > 0) | (a == 5), ~(A > 0) | (A == 5))
    assert_allclose(1 / b / 2, np.float32(1 / B / 2), strict=True)
    for found, expected in zip(divmod(a, b) + divmod(7, b), divmod(A, B) + divmod(7, B), strict=True):
        assert_same(found, expected)
    assert_same(x[0, 0] @ x[1, 0].T, X[0, 0] @ X[1, 0].T)
    assert_same(X[0, 0] @ x[1, 0].T, X[0, 0] @ X[1, 0].T)
    square = x[0, 0, :, :4]
    square @= square
    assert_same(x[0, 0, :, :4], X[0, 0, :, :4] @ X[0, 0, :, :4])


def test_a_program_on_each_device(device):
    host = X[0].reshape(12, 5).copy()
    x = ff.asarray(host)
    for each in (host, x):
        each[1:] -= each[:-1] * 2
        each[each < -30] = 0
        each[[7, 0, -1]] += each[2]
    assert_same(x[x > 1], host[host > 1])
    assert_same(x, host)


def test_in_place_keeps_the_type():
    half, whole, z = ff.asarray(np.float16([1, 2])), ff.asarray([1, 2]), ff.asarray([1j, 2])
    half /= ff.asarray([4.0, 8.0])
    z *= z
    z.imag += 1
    assert_same(half, np.float16([0.25, 0.25]))
    assert_same(z, np.complex64([-1 + 1j, 4 + 1j]))
    with pytest.raises(TypeError, match="the result is f32, so 'out' can't hold i32"):
        whole /= 2
    with pytest.raises(ValueError, match="must have shape"):
        whole += ff.zeros((2, 2), int)
    assert_same(whole, np.int32([1, 2]))


def test_foreign_operands():
    class Other:
        def __radd__(self, left):
            return "mine"

    a = ff.asarray(A)
    assert a + Other() == "mine"
    assert operator.eq(a, None) is False
    assert A[0, 0] in a and 99 not in a and None not in a
    with pytest.raises(TypeError, match="unsupported operand"):
        a - "1"
    with pytest.raises(TypeError, match="not defined for float32"):
        ff.zeros(3) << 1
    with pytest.raises(TypeError, match="unhashable"):
        hash(a)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(a == a)


def test_a_graph_follows_a_scalar():
    x, step = ff.asarray([1.0, 2.0]), ff.scalar(ff.f32, 1)
    with ff.capture() as graph:
        x += step * (x * step)
        x[x > 9] = 0
    step.set(2)
    graph.replay()
    assert_same(x, np.float32([5, 0]))


@pytest.mark.parametrize(
    "use",
    [
        *map(operator.methodcaller, ["sum", "mean", "max", "min", "any", "all", "cumsum", "conj", "flatten"]),
        lambda x: x.prod(1),
        lambda x: x.std(axis=0, ddof=1, keepdims=True),
        lambda x: x.argmax(1).astype(np.int32),
        lambda x: x.argmin().astype(np.int32),
        lambda x: x[0].argsort().astype(np.int32),
        lambda x: x.cumprod(0),
        lambda x: x.clip(max=2).astype(np.int8),
        lambda x: (x / 3).round(1),
        lambda x: x.take([2, 0], 1).repeat(2, 0),
        lambda x: x.T.ravel(),
        lambda x: x[None, :1].squeeze(),
        lambda x: x[None, :1].squeeze(-2).mT,
        lambda x: x[None].swapaxes(0, -1),
        lambda x: np.var(x, 0) + np.mean(x) + np.max(np.clip(x, 0, 3)),
    ],
)
def test_methods(use):
    host = A.astype(np.float32)
    found = use(ff.asarray(host))
    assert type(found) is ff.DeviceArray
    assert_allclose(found.numpy(), use(host), 1e-6, strict=True)


def test_what_is_a_view_and_what_a_copy():
    a = ff.asarray(A)
    for copy in (a.flatten(), a.astype(int), +a, a[[0, 1]], a.T.ravel()):
        copy.fill(99)
    a.sort(0)
    assert_same(a, np.sort(A, 0))
    a.ravel().fill(1)
    assert a.astype(int, copy=False) is a
    assert a.tolist() == [[1] * 4] * 3
    with pytest.raises(ValueError, match="must have one element"):
        a.squeeze(0)


def test_iteration_and_single_numbers():
    a = ff.asarray(A)
    assert [[int(each) for each in row] for row in a] == A.tolist()
    assert list(range(ff.asarray(3))) == [0, 1, 2]
    assert f"{a.mean():.2f}" == f"{A.mean():.2f}"
    with pytest.raises(TypeError, match="no axes"):
        iter(a[0, 0])
    with pytest.raises(TypeError, match="only an integer"):
        range(ff.asarray(3.0))


def random_key(random):
    """Parts of every kind, for `X`. The integer arrays broadcast together, unless a mask is among them."""
    parts, axis = [], 0
    while axis < X.ndim and (not parts or random.random() < 0.8):
        extent, kind = X.shape[axis], random.integers(9)
        mask = random.random(X.shape[axis : axis + random.integers(1, 4)]) < 0.5
        indices = random.integers(-extent, extent, [(), (2,), (3, 1), (3, 2), (0, 1, 1)][random.integers(5)])
        kinds = [
            indices,
            indices,
            indices,
            mask,
            mask,
            slice(None, None, -2),
            -1,
            None,
            random.random() < 0.8,
        ]
        parts.append(kinds[kind])
        axis += mask.ndim if kind in (3, 4) else kind < 7
    if axis < X.ndim and random.random() < 0.3:
        parts += [..., [4, 0]]
    return tuple(parts)


@pytest.mark.parametrize("seed", range(4))
def test_integer_arrays_and_masks(seed):
    random = np.random.default_rng(seed)
    for key in [random_key(random) for _ in range(12)]:
        host, x = X.copy(), ff.asarray(X)
        ours = tuple(ff.asarray(part) if isinstance(part, np.ndarray) and seed % 2 else part for part in key)
        try:
            expected = host[key]
        except IndexError:
            with pytest.raises(IndexError, match="broadcast"):
                x[ours]
            continue
        assert_same(x[ours], expected)
        shape = np.shape(expected)
        for value in (-1, random.standard_normal(shape[random.integers(2) :])):
            host[key] = x[ours] = value
            assert_same(x, host)


def test_writing_reads_its_operands_first():
    host = np.int32([3, 0, 1, 2])
    x = ff.asarray(host)
    x[x] = x[::-1]
    host[host.copy()] = host[::-1].copy()
    assert_same(x, host)
    z = ff.zeros((2, 2), complex)
    z[[True, False]] = 1j
    z[[1], [0]] = ff.asarray([[[2]]])
    assert_same(z, np.complex64([[1j, 1j], [2, 0]]))


def test_bad_indices():
    a = ff.asarray(A)
    for key, message in [
        ([0, 3], "index 3 is out of range for an axis of 3"),
        (np.uint64([2**63]), "out of range"),
        (ff.asarray([0, -4]), "out of range"),
        (([0, 1], ff.asarray([0, 4])), "out of range"),
        ([True, False], r"a mask of shape \(2,\) does not match axes of \(3,\)"),
        (([0, 1], [0, 1, 2]), "don't broadcast"),
        (([0], [0], [0]), "too many indices"),
        (ff.zeros(1), "not float32"),
    ]:
        with pytest.raises(IndexError, match=message):
            a[key].numpy()
        with pytest.raises(IndexError, match=message):
            a[key] = 77
            ff.synchronize()
        assert_same(a, A)
    with pytest.raises(ValueError, match=r"values of shape \(3,\) into \(2, 4\)"):
        a[[0, 1]] = [1, 2, 3]


def test_importing_fourfold_loads_no_op():
    code = "import sys, fourfold; print([each for each in sys.modules if 'kernels_src' in each])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"
