"""Functions of matrices, against SciPy in f64. Errors are held to SciPy's own in the same precision."""

import numpy as np
import pytest
import scipy.linalg as sl
from linalg_support import assert_like_lapack, disguised, each_real, jordan, size, wide
from ops_support import assert_close, in_depth, lacks, normal

import fourfold as ff

la = ff.ops.linalg
pytestmark = pytest.mark.filterwarnings("ignore:.*may be inaccurate")


def in_the_right_half(n, dtype=np.float32):
    """Distinct eigenvalues, equal ones, and Jordan blocks, where Parlett's plain recurrence divides by 0."""
    return np.stack(
        [
            normal((n, n)) + (n**0.5 + 1) * np.eye(n),
            disguised(np.diag(1 + np.arange(n) % 2)),
            jordan(n, 2),
            disguised(jordan(n // 2, 2), jordan(n - n // 2, 0.5)),
        ]
    ).astype(dtype)


def assert_like_scipy(found, stack, function, dtype=np.float32):
    """The worst errors over a stack of f32. SciPy may hide work in f64, so a Schur form's is allowed."""

    def worst(results):
        return max(size(x - y) / size(y) for x, y in zip(results, map(function, wide(stack)), strict=True))

    through_schur = [z @ function(t) @ z.T for t, z in map(sl.schur, stack)]
    assert found.dtype == dtype
    assert_like_lapack(worst(found), worst(through_schur), np.float32)


def test_expm(device):
    stack = in_the_right_half(4) * np.float32([[[-1]], [[0.01]], [[-9]], [[3]]])
    assert_like_scipy(la.expm(stack), stack, sl.expm)


def test_roots_logarithms_and_signs(device):
    stack = in_the_right_half(4)
    assert_like_scipy(la.sqrtm(stack), stack, sl.sqrtm)
    assert_like_scipy(la.logm(stack), stack, sl.logm)
    mixed = disguised(jordan(2, 2), jordan(2, -1))[None].astype(np.float32)
    assert_close(la.signm(mixed)[0], disguised(np.eye(2), -np.eye(2)), scale=1)


def test_funm(device):
    stack = in_the_right_half(4)
    assert_like_scipy(la.funm(stack, np.exp), stack, sl.expm)


@pytest.mark.drivers_only
def test_larger_matrices(shader_device):
    stack = in_the_right_half(36)
    for name in "expm", "sqrtm", "logm":
        assert_like_scipy(getattr(la, name)(stack), stack, getattr(sl, name))
    assert_like_scipy(la.funm(stack, np.sin), stack, sl.sinm)


@in_depth
@each_real
def test_a_jordan_block_gives_the_derivatives(device, dtype):
    if lacks(device, dtype):
        return
    a = jordan(3, 4).astype(dtype)
    for found, taylor in (
        (la.expm(a), np.exp(4) * np.array([1, 1, 1 / 2])),
        (la.logm(a), [np.log(4), 1 / 4, -1 / 32]),
        (la.sqrtm(a), [2, 1 / 4, -1 / 64]),
        (la.fractional_matrix_power(a, -1.5), [1 / 8, -3 / 64, 15 / 1024]),
        (la.funm(a, np.cos), [np.cos(4), -np.sin(4), -np.cos(4) / 2]),
    ):
        assert_close(found, np.triu(sl.toeplitz(taylor)), dtype, abs(taylor[0]))


@in_depth
def test_negative_eigenvalues_give_complex_results(device):
    stack = disguised([[-4]], [[1, 2], [-2, 1]])[None].astype(np.float32)
    assert_like_scipy(la.sqrtm(stack), stack, sl.sqrtm, np.complex64)
    power = la.fractional_matrix_power(stack, 0.3)
    assert_like_scipy(power, stack, lambda a: sl.fractional_matrix_power(a, 0.3), np.complex64)


@in_depth
def test_whole_powers_need_no_eigenvalues(device):
    a = np.float32([[1, 1], [1, 0]])
    for power in 0, 11, -3:
        assert_close(la.fractional_matrix_power(a, power), np.linalg.matrix_power(wide(a), power))


@in_depth
def test_the_root_of_a_singular_matrix(device):
    for a in np.ones((4, 4), np.float32), np.float32([[0, 0], [0, 4]]), np.zeros((2, 2), np.float32):
        root = wide(la.sqrtm(a))
        assert size(root @ root - a) <= 32 * np.finfo(np.float32).eps * size(a)


@in_depth
def test_a_tiny_matrix_keeps_its_digits(device):
    a = normal((3, 3)) * np.float32(1e-30)
    assert_close(la.funm(a, np.sin), wide(a), scale=1e-30)
    assert_close(la.expm(a), np.eye(3) + wide(a))


@in_depth
def test_funm_of_a_device_array_calls_the_function_there(device):
    a = normal((3, 3))
    assert_close(la.funm(ff.asarray(a), lambda z: z * z + 1).numpy(), wide(a) @ a + np.eye(3), scale=size(a))


@in_depth
@pytest.mark.parametrize(
    ("op", "a", "args", "message"),
    [
        ("logm", [[1, 2], [2, 1]], (), "0, or real and negative"),
        ("sqrtm", [[0, 1], [0, 0]], (), "no principal square root"),
        ("signm", disguised([[0, 1], [-1, 0]], [[1]]), (), "imaginary axis"),
        ("fractional_matrix_power", [[0, 0], [0, 1]], (0.5,), "singular"),
        ("expm", [[1, np.nan], [0, 1]], (), "NaN or infinity"),
        ("expm", [[99, 1], [0, 1]], (), "overflowed"),
        ("funm", [[0, 1], [0, 0]], (np.sqrt,), "analytic"),
    ],
)
def test_no_answer_is_an_error(device, op, a, args, message):
    with pytest.raises(la.LinAlgError, match=message):
        getattr(la, op)(np.float32(a), *args)


def test_bad_arguments_are_named():
    a = np.eye(2, dtype=np.float32)
    assert la.logm(a[:0, :0]).shape == (0, 0)
    with pytest.raises(ValueError, match="expm: 'a' must be square"):
        la.expm(a[:1])
    with pytest.raises(ValueError, match="'t' must be a finite number"):
        la.fractional_matrix_power(a, np.inf)
    with pytest.raises(TypeError, match="'func' must be callable"):
        la.funm(a, "exp")
    with pytest.raises(ValueError, match="'func' must return an array"):
        la.funm(a, np.sum)
