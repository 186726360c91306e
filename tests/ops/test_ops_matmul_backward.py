"""The gradients of matrix products, against autograd in f64."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import BF16, each_float, in_depth, lacks, normal
from torch.nn import functional

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.matmul import grouped, runs, tilings
from fourfold.lang import broadcast_to

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def activated(a, b, bias, activation):
    return ACTIVATIONS[activation](a @ b + (bias if b.ndim > 1 else bias[0]))


def grouped_linear(x, weight, bias, offsets):
    spans = enumerate(itertools.pairwise(offsets))
    return torch.cat([x[start:end] @ weight[e].T + bias[e] for e, (start, end) in spans])


def grouped_gemm(x, weight, offsets):
    return grouped_linear(x, weight, [0] * len(weight), offsets)


def operands(*shapes, dtype=np.float32):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


@each_float
@in_depth
def test_linear(device, dtype):
    if not lacks(device, dtype):
        arrays = operands((2, 19, 37), (11, 37), (11,), dtype=dtype)
        check_backward(None, ops.linear_backward, functional.linear, *arrays)


@in_depth
def test_linear_without_a_bias_on_any_rows(device):
    for rows in (), (1,), (0,), (3, 0), (300,):
        check_backward(None, ops.linear_backward, functional.linear, *operands((*rows, 5), (3, 5)))
    dx, dw, dbias = ops.linear_backward(*operands((0, 3), (0, 5), (3, 5), (3,)))
    assert dx.shape == (0, 5)
    np.testing.assert_array_equal(np.c_[dw, dbias], np.zeros((3, 6)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 5, 7), (7,)),
        ((2, 3, 5, 7), (7, 9)),
        ((5, 7), (2, 3, 7, 9)),
        ((2, 1, 5, 7), (3, 7, 9)),
        ((2, 3, 1, 7), (2, 3, 7, 1)),
        ((1, 5, 7), (0, 7, 3)),
        ((5, 0), (0, 3)),
    ],
    ids=str,
)
@in_depth
def test_matmul_sums_over_what_was_broadcast(device, left, right):
    check_backward(None, ops.matmul_backward, torch.matmul, *operands(left, right))


@in_depth
def test_views(device):
    dy, a, b = operands((3, 1, 9), (7, 10, 3), (9, 7))
    views = broadcast_to(ff.asarray(dy), (3, 5, 9)), ff.asarray(a).T[:, ::-2], ff.asarray(b).T
    expected = ops.matmul_backward(*(view.numpy().copy() for view in views))
    for found, wanted in zip(ops.matmul_backward(*views), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-5)


def test_a_fused_activation(device):
    arrays = operands((37, 19), (19, 43), (43,))
    check_backward(None, ops.matmul_bias_activation_backward, activated, *arrays, activation="gelu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@in_depth
def test_each_activation_at_zero_and_far_from_it(device, activation):
    a, b, bias = operands((2, 5, 7), (7, 9), (9,))
    a[0, 0] = 0
    bias[:5] = 0, 200, -200, 1e30, -1e30
    check_backward(None, ops.matmul_bias_activation_backward, activated, a, b, bias, activation=activation)


@in_depth
def test_an_activation_on_narrow_types_and_vectors(device):
    # The gradient before the activation is rounded too, as it would be between two ops.
    ulps = float(ml_dtypes.finfo(BF16).eps) / 2**-23
    arrays = operands((9, 600), (600, 8), (8,), dtype=BF16)
    check_backward(
        None, ops.matmul_bias_activation_backward, activated, *arrays, activation="silu", ulps=ulps
    )
    for shapes in ((5, 7), (7,), (1,)), ((7,), (7, 3), (3,)):
        check_backward(
            None, ops.matmul_bias_activation_backward, activated, *operands(*shapes), activation="silu"
        )


def test_grouped_linear_with_empty_and_ragged_groups(device):
    arrays = operands((75, 37), (5, 35, 37), (5, 35))
    for offsets in [0, 0, 41, 42, 75, 75], [0, 75, 75, 75, 75, 75]:
        check_backward(None, ops.grouped_linear_m_backward, grouped_linear, *arrays, np.array(offsets))


@each_float
@in_depth
def test_grouped_gemm(device, dtype):
    if not lacks(device, dtype):
        arrays = operands((21, 16), (3, 8, 16), dtype=dtype)
        check_backward(None, ops.grouped_gemm_m_backward, grouped_gemm, *arrays, np.uint32([0, 9, 10, 21]))


@in_depth
def test_groups_with_the_tiles_of_a_gpu(device, monkeypatch):
    swapped = tilings.Tiling(16, 64, 32, 128, 1, swapped=True)
    kernel = runs.run_products.specialize(**swapped.constants)
    monkeypatch.setattr(grouped, "_run_products", lambda *_: (kernel, swapped))
    monkeypatch.setattr(runs, "_CPU_SUMS", runs._GPU_SUMS)
    arrays = operands((75, 9), (2, 19, 9), (2, 19))
    check_backward(None, ops.grouped_linear_m_backward, grouped_linear, *arrays, np.int32([0, 70, 75]))


@in_depth
def test_groups_keep_to_their_own_rows(device):
    dy, x, weight, bias = operands((9, 3), (9, 5), (2, 3, 5), (2, 3))
    if device.backend != "webgpu":
        x[4], dy[4] = np.nan, np.inf
        _, dw, dbias = ops.grouped_linear_m_backward(dy, x, weight, bias, np.int32([0, 4, 9]))
        np.testing.assert_allclose(np.c_[dw[0], dbias[0]], dy[:4].T @ np.c_[x[:4], np.ones(4)], atol=1e-5)
    _, dw, dbias = ops.grouped_linear_m_backward(dy[:0], x[:0], weight, bias, np.int32([0, 0, 0]))
    np.testing.assert_array_equal(np.c_[dw.reshape(2, 15), dbias], np.zeros((2, 18)))
    for offsets in [0, 2**31 - 1, 9], [-5, 4, 9], [0, 4, 8]:
        with pytest.raises(ValueError, match="'offsets' must run from 0"):
            ops.grouped_linear_m_backward(dy, x, weight, bias, np.int32(offsets))


def test_autograd():
    x, weight, bias, stack = operands((6, 5), (3, 5), (3,), (2, 3, 5))
    fused = ops.matmul_bias_activation
    with ff.device("interpreter"):
        check_bridge(ops.linear, ops.linear_backward, functional.linear, x, weight, bias)
        check_bridge(ops.linear, ops.linear_backward, functional.linear, x, weight)
        check_bridge(ops.matmul, ops.matmul_backward, torch.matmul, stack, x.T)
        check_bridge(
            fused, ops.matmul_bias_activation_backward, activated, x, weight.T, bias, activation="tanh"
        )


@pytest.mark.parametrize(
    ("name", "reference", "count"),
    [("grouped_gemm_m", grouped_gemm, 2), ("grouped_linear_m", grouped_linear, 3)],
)
def test_autograd_through_groups(name, reference, count):
    custom = ff.torch_op(getattr(ops, name))

    def backward(dy, *arrays):
        *floats, offsets = map(torch.from_numpy, arrays)
        result = custom(*(each.requires_grad_() for each in floats), offsets)
        return tuple(each.numpy() for each in torch.autograd.grad(result, floats, torch.from_numpy(dy)))

    with ff.device("interpreter"):
        check_backward(
            None, backward, reference, *operands((6, 5), (2, 3, 5), (2, 3))[:count], np.array([0, 2, 6])
        )


@pytest.mark.parametrize(
    ("op", "shapes", "rest", "message"),
    [
        ("matmul_backward", ((2, 4), (2, 3), (3, 5)), (), r"'dy' must have shape \(2, 5\)"),
        ("matmul_backward", ((2, 5), (2, 3), (4, 5)), (), "don't match"),
        ("linear_backward", ((2, 5), (2, 3), (5, 3), (3,)), (), "'bias' must have shape"),
        ("linear_backward", ((2, 5), (2, 3), (1, 5, 3)), (), "'weight' must have 2 axes"),
        ("matmul_bias_activation_backward", ((2, 5), (2, 3), (3, 5), (5,)), ("elu",), "'activation' must be"),
        ("grouped_gemm_m_backward", ((2, 4), (2, 3), (1, 5, 3)), (np.int32([0, 2]),), "'dy' must have shape"),
    ],
)
def test_bad_arguments(op, shapes, rest, message):
    with ff.device("interpreter"), pytest.raises(ValueError, match=f"{op}: .*{message}"):
        getattr(ops, op)(*operands(*shapes), *rest)
