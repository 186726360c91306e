"""Matrix products against NumPy in f64. Small whole numbers make sums exact in any order."""

import math

import numpy as np
import pytest
from chosen_devices import on
from ops_support import BF16, assert_close, each_float, exact, normal

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.matmul import plans, tilings


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def assert_same(found, expected, dtype=np.float32):
    assert found.dtype == dtype
    np.testing.assert_array_equal(exact(found), exact(np.asarray(expected).astype(dtype)), strict=True)


# Tests of the host's logic need many variants of the kernels, and a driver takes seconds to compile each.
thorough = on("interpreter")


@on("interpreter", "cuda")
@each_float
def test_matmul_of_each_type(device, dtype):
    a, b = normal((37, 19), dtype), normal((19, 43), dtype, 1)
    assert_close(ops.matmul(a, b), exact(a) @ exact(b), dtype, scale=4.0)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((67, 1), (1, 131)),
        ((13, 47), (47, 1)),
        ((7,), (7, 5)),
        ((2, 5, 7), (7,)),
        ((7,), (2, 7, 5)),
        ((7,), (7,)),
        ((2, 3, 5, 7), (7, 9)),
        ((2, 3, 1, 7), (2, 1, 7, 9)),
        ((5, 7), (2, 3, 7, 9)),
        ((2, 1, 5, 7), (3, 7, 9)),
        ((2, 1, 2, 1, 2, 1, 3, 3), (2, 1, 2, 1, 2, 3, 3)),
        ((0, 7), (7, 5)),
        ((5, 7), (0, 7, 3)),
        ((5, 0), (0, 3)),
        ((2, 1, 5, 0), (3, 0, 3)),
        ((0,), (0,)),
    ],
    ids=str,
)
@thorough
def test_matmul_takes_the_shapes_that_numpy_does(device, left, right):
    a, b = whole(*left), whole(*right)
    assert_same(ops.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :9, :9].transpose(0, 1, 3, 2),
        lambda x: x[::-1, :, 1::2, 17::-2],
        lambda x: x[:, :, 3:12, 5:14].transpose(1, 0, 2, 3)[:2, :1],
        lambda x: x[0, 0, :9, :9].T,
    ],
    ids=["transposed", "stepped", "permuted", "matrix"],
)
@thorough
def test_views_are_not_copied(device, view, monkeypatch):
    host, plain = whole(2, 3, 18, 20), whole(9, 9)
    x, other = view(ff.asarray(host)), ff.asarray(plain)
    monkeypatch.setattr(ff.DeviceArray, "copy", None)
    assert_same(ops.matmul(x, x), view(host) @ view(host))
    assert_same(ops.matmul_bt(x, other), view(host) @ plain.T)


@thorough
def test_a_batch_that_the_caller_broadcast(device):
    a, b = whole(5, 7), whole(7, 9)
    left, right = (ff.lang.broadcast_to(ff.asarray(x), (3, *x.shape)) for x in (a, b))
    assert_same(ops.bmm(left, right), [a @ b] * 3)
    assert_same(ops.bmm(whole(3, 5, 7), right), whole(3, 5, 7) @ b)


def test_batched_products(device):
    a, b = whole(3, 37, 19), whole(3, 19, 43)
    assert_same(ops.bmm_tn(a.mT.copy(), b), a @ b)
    if device.backend == "interpreter" or device.kind == "gpu":
        assert_same(ops.bmm(a, b), a @ b)
        assert_same(ops.bmm_nt(a, b.mT.copy()), a @ b)


def test_linear(device):
    x, weight, bias = whole(2, 9, 24, dtype=BF16), whole(40, 24, dtype=BF16), whole(40, dtype=BF16)
    assert_same(ops.linear(x, weight, bias), exact(x) @ exact(weight).T + exact(bias), BF16)


@thorough
def test_bias_residual_and_an_out_that_is_an_input(device):
    a, b, bias, residual = whole(2, 5, 7), whole(7, 7), whole(7), whole(2, 5, 7) + 1
    assert_same(ops.linear(a, b), a @ b.T)
    assert_same(ops.matmul_bias(a, b, bias), a @ b + bias)
    assert_same(ops.matmul_bias(a[..., :0], b[:0], bias), np.broadcast_to(bias, a.shape))
    x = ff.asarray(a)
    assert ops.matmul_bias_residual(x, b, bias, residual, out=x) is x
    assert_same(x, a @ b + bias + residual)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def check_activation(name, dtype):
    a, b, bias = whole(9, 8, dtype=dtype), whole(8, 40, dtype=dtype), normal(40, dtype)
    bias[:2] = 300, -300
    expected = ACTIVATIONS[name](exact(a) @ exact(b) + exact(bias))
    assert_close(ops.matmul_bias_activation(a, b, bias, name), expected, dtype, scale=0.1)


@pytest.mark.parametrize("name", ACTIVATIONS)
@thorough
def test_each_activation(device, name):
    check_activation(name, np.float32)


@on("interpreter", "cuda")
def test_an_activation_of_a_narrow_type(device):
    check_activation("silu", np.float16)


def test_a_long_sum_is_split_among_blocks(device):
    a, b, bias, residual = whole(3, 1031), whole(1031, 5), whole(5), whole(3, 5)
    assert tilings.choose(device, tilings.Problem(1, 3, 5, 1031, 4))[1] > 1
    assert_same(ops.matmul_bias_residual(a, b, bias, residual), a @ b + bias + residual)


@on("webgpu", "cuda-host")
def test_large_ragged_products(device):
    a, b = whole(203, 211), whole(211, 199)
    small, large = (tilings.choose(device, tilings.Problem(1, rows, 199, 211, 4))[0] for rows in (3, 203))
    # A driver that imitates a GPU has a tiling for large products alone.
    assert small != large or device.kind == "gpu"
    assert_same(ops.matmul(a, b), a @ b)
    assert_same(ops.cdist(a, b.T, "cityblock"), np.abs(a[:, :, None] - b).sum(1))


SEMIRINGS = {
    "min_plus": lambda a, b: (a + b).min(-2, initial=math.inf),
    "max_plus": lambda a, b: (a + b).max(-2, initial=-math.inf),
    "max_min": lambda a, b: np.minimum(a, b).max(-2, initial=-math.inf),
    "min_max": lambda a, b: np.maximum(a, b).min(-2, initial=math.inf),
    "or_and": lambda a, b: np.logical_and(a > 2, b > 2).any(-2),
    "plus_max": lambda a, b: np.maximum(a, b).sum(-2),
}


@pytest.mark.parametrize("name", SEMIRINGS)
@thorough
def test_each_semiring(device, name):
    for shift, depth in (0, 11), (9, 11), (-9, 11), (0, 0):
        a, b = whole(2, 5, depth) + shift, whole(2, depth, 7) + shift
        given = (np.where(x > 2, -x, 0) if name == "or_and" else x for x in (a, b))
        assert_same(ops.semiring_matmul(*given, name), SEMIRINGS[name](a[..., None], b[:, None]))


def test_squaring_over_min_plus_finds_shortest_paths(device):
    from scipy.sparse.csgraph import floyd_warshall

    lengths = np.where(normal((35, 35)) > 1.2, abs(whole(35, 35)) + 1, np.float32(math.inf))
    np.fill_diagonal(lengths, 0)
    paths = lengths
    for _ in range(4):
        paths = ops.semiring_matmul(paths, paths, "min_plus")
    assert_same(paths, floyd_warshall(lengths))


def check_groups(sizes, cols, depth, dtype=np.float32, index=np.int32, has_bias=True):
    offsets, group = np.cumsum([0, *sizes]).astype(index), np.repeat(range(len(sizes)), sizes).astype(int)
    x, weight = whole(sum(sizes), depth, dtype=dtype), whole(len(sizes), cols, depth, dtype=dtype)
    bias = whole(len(sizes), cols, dtype=dtype)
    expected = np.zeros((len(x), cols))
    for each in range(len(sizes)):
        expected[group == each] = exact(x[group == each]) @ exact(weight[each]).T + has_bias * exact(
            bias[each]
        )
    found = (
        ops.grouped_linear_m(x, weight, bias, offsets) if has_bias else ops.grouped_gemm_m(x, weight, offsets)
    )
    assert_same(found, expected, dtype)


def test_groups_of_any_size(device):
    check_groups([0, 1, 70, 0, 32, 33, 0], 37, 19)


@thorough
def test_groups_without_a_bias_or_without_rows(device):
    for sizes in [1] * 9, [65], [0, 0], []:
        check_groups(sizes, 5, 7, index=np.uint32, has_bias=False)


@pytest.mark.parametrize("offsets", [[1, 2, 5], [0, 2, 4], [0, 6, 5], [0, -1, 5], [0, 2**32 + 2, 5]], ids=str)
@thorough
def test_wrong_offsets_are_refused_and_nothing_is_written(device, offsets):
    out, index = ff.zeros((5, 3)), np.int64 if max(offsets) > 9 else np.int32
    with pytest.raises(ValueError, match="'offsets' must run from 0"):
        ops.grouped_gemm_m(whole(5, 7), whole(2, 3, 7), np.array(offsets, index), out=out).numpy()
    assert not out.numpy().any()


@pytest.fixture
def forced(monkeypatch):
    def force(tiling, splits):
        plans.plan_product.cache_clear()
        monkeypatch.setattr(plans, "choose", lambda *_: (tiling, splits))

    yield force
    plans.plan_product.cache_clear()


@thorough
def test_swapped_tiles_and_several_bands(device, forced):
    a, b, bias = whole(2, 43, 9), whole(2, 9, 19), whole(19)
    for splits in 1, 4:
        forced(tilings.Tiling(4, 8, 4, 16, 1, swapped=True), splits)
        assert_same(ops.matmul_bias(a, b, bias), a @ b + bias)


@thorough
def test_padded_copies(device, monkeypatch, forced):
    monkeypatch.setattr(plans, "_pays_to_pad", lambda *_: True)
    forced(tilings.Tiling(8, 8, 4, 16, 1), 1)
    a, b = whole(2, 5, 7), whole(2, 7, 9)
    assert_same(ops.bmm(a, b), a @ b)
    assert_same(ops.bmm_nt(a, b.mT.copy()), a @ b)
    assert_same(ops.bmm_tn(a.mT.copy(), b), a @ b)


@on("cuda", "opencl", "webgpu")
def test_every_tiling_of_a_gpu(device, forced):
    if device.kind != "gpu":
        pytest.skip("needs a GPU")
    for dtype in (np.float32, BF16) if device.backend == "cuda" else (np.float32,):
        a, b, bias = whole(1100, 328, dtype=dtype), whole(520, 328, dtype=dtype), whole(520, dtype=dtype)
        expected = exact(a) @ exact(b).T + exact(bias)
        problem = tilings.Problem(1, 1100, 520, 328, np.dtype(dtype).itemsize)
        for number, tiling in enumerate(tilings.candidates(device, problem)):
            forced(tiling, 1 + number % 2 * 3)
            assert_same(ops.linear(a, b, bias), expected, dtype)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 4096), (4096, 520)),
        ((8, 0), (0, 64)),
        ((523, 1021), (1021, 769)),
        ((37, 83), (83, 19)),
        ((3, 1, 200, 72), (2, 72, 136)),
    ],
    ids=str,
)
@on("cuda")
def test_large_narrow_products_on_a_gpu(device, left, right):
    a, b = whole(*left, dtype=np.float16), whole(*right, dtype=np.float16)
    assert_same(ops.matmul(a, b), exact(a) @ exact(b), np.float16)


@on("cuda")
def test_large_narrow_groups_on_a_gpu(device):
    check_groups([700, 0, 1, 129, 2000], 1032, 264, BF16)
    check_groups([3, 0, 1, 20, 2], 520, 264, BF16)


M, V, OFFSETS = np.ones((3, 3), "f"), np.ones(3, "f"), np.array([0, 3], "i")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.matmul(M, M[:2]), ValueError, r"\(3, 3\) and \(2, 3\) don't match"),
        (lambda: ops.matmul(whole(2, 3, 3), whole(3, 3, 3)), ValueError, "can't be broadcast"),
        (lambda: ops.matmul(M, np.ones((), "f")), ValueError, "'b' must have at least one axis"),
        (lambda: ops.matmul(M, M.astype("e")), TypeError, "'b' must hold f32, not f16"),
        (lambda: ops.matmul(M.astype("i"), M), TypeError, "'a' must hold f32 or"),
        (lambda: ops.matmul(M, None), TypeError, "'b' must be an array"),
        (lambda: ops.matmul(M, M, out=V), ValueError, "'out' must have shape"),
        (lambda: ops.matmul_bias(M, M, None), TypeError, "'bias' must be an array"),
        (lambda: ops.matmul_bias(M, M, V[:2]), ValueError, r"'bias' must have shape \(3,\)"),
        (lambda: ops.matmul_bias_residual(M, M, V, V), ValueError, "'residual' must have shape"),
        (lambda: ops.matmul_bias_activation(M, M, V, "elu"), ValueError, "one of none, relu"),
        (lambda: ops.semiring_matmul(M, M, None), ValueError, "one of min_plus"),
        (lambda: ops.linear(M, V), ValueError, "'weight' must have 2 axes"),
        (lambda: ops.bmm(M, M), ValueError, "must have 3 axes"),
        (lambda: ops.grouped_gemm_m(M, M, OFFSETS), ValueError, "groups, outputs, inputs"),
        (lambda: ops.grouped_gemm_m(M, M[None], OFFSETS[:1]), ValueError, "'offsets' must have shape"),
        (lambda: ops.grouped_gemm_m(M, M[None], V[:2]), TypeError, "'offsets' must hold i32"),
        (lambda: ops.grouped_linear_m(M, M[None], V, OFFSETS), ValueError, "'bias' must have shape"),
        (lambda: ops.transpose(M, (0, 0)), ValueError, "each of 2 axes once"),
        (lambda: ops.transpose(M, (0, 2)), ValueError, "'axes' must be from -2 to 1"),
        (lambda: ops.transpose(M, 1), TypeError, "'axes' must be a sequence"),
    ],
)
def test_bad_arguments(call, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=message):
        call()


def check_transpose(shape, axes, dtype, view=...):
    """Random bits, which include every kind of NaN."""
    host = np.random.default_rng(0).integers(256, size=(*shape, np.dtype(dtype).itemsize), dtype=np.uint8)
    host = host.view(dtype)[..., 0]
    found, expected = ops.transpose(ff.asarray(host)[view], axes).numpy(), host[view].transpose(axes)
    assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, dtype, expected.tobytes())


def test_transpose(device):
    check_transpose((67, 131), None, BF16)


@thorough
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64], ids=str)
def test_transpose_of_each_width(device, dtype):
    check_transpose((67, 131), None, dtype)


@thorough
def test_transpose_of_any_axes(device):
    for axes in (0, 1, 2, 3), (0, 2, 3, 1), (-1, 1, 0, 2), (2, 0, 1, 3), (3, 2, 1, 0), None:
        check_transpose((9, 3, 11, 35), axes, np.float32)
    check_transpose((40, 3, 40), (2, 1, 0), np.float32, np.s_[::-1, 1:, 3::2])
    for shape in (), (5,), (0, 3), (1, 9, 1), (50, 2):
        check_transpose(shape, None, np.float32)
