"""Softmax's relatives and gradients. Softmax itself is tested with the norms."""

import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import BF16, assert_close, each_float, exact, in_depth, lacks, normal
from scipy import special

import fourfold as ff
from fourfold import ops

LONG = 50257
each_length = pytest.mark.parametrize("cols", [200, LONG])


def torch_softmax(x, axis=-1):
    return torch.softmax(x, axis)


def torch_log_softmax(x, axis=-1):
    return torch.log_softmax(x, axis)


def torch_masked(scores, mask, scale=1.0):
    is_hidden = mask.isneginf().all(-1, keepdim=True)
    return torch.softmax(scores * scale + mask.masked_fill(is_hidden, 0), -1).masked_fill(is_hidden, 0)


def mask_for(x, dtype=np.float32):
    mask = normal(x.shape, seed=1)
    return np.where(mask < -0.5, -np.inf, mask).astype(dtype)


def check_plain(x, *axis):
    check_backward(ops.softmax, ops.softmax_backward, torch_softmax, x, *axis, ulps=32)
    check_backward(ops.log_softmax, ops.log_softmax_backward, torch_log_softmax, x, *axis, ulps=32)


def check_masked(x, mask):
    op, backward = ops.softmax_scaled_masked, ops.softmax_scaled_masked_backward
    check_backward(op, backward, torch_masked, x, mask, 0.3, constant=[1], ulps=32)


def check_awkward_rows(cols):
    x = 2 * normal((7, cols))
    x[0, ::2] = -np.inf
    x[1, :-2] = -np.inf
    x[2] += 1e4
    x[3] = np.linspace(-10, 10, cols)
    x[4] = -x[3]
    x[5, 1] = -300
    check_backward(ops.softmax, ops.softmax_backward, torch_softmax, x, ulps=32)
    assert_close(ops.log_softmax(x), special.log_softmax(exact(x), -1), scale=1.0)
    # In sixteenths, so that the row's sum, which mostly cancels, is exact in any order.
    dy = np.round(16 * normal(x.shape, seed=1)) / 16
    expected = dy - special.softmax(exact(x), -1) * exact(dy).sum(-1, keepdims=True)
    assert_close(ops.log_softmax_backward(dy, x), expected, scale=1.0)


def check_awkward_masks(cols):
    x = 2 * normal((5, cols))
    mask = mask_for(x)
    mask[0] = -np.inf
    mask[1, :-2], mask[1, -2:] = -np.inf, 0
    mask[2, 1:], mask[2, 0] = -np.inf, 0
    mask[3] = np.where(np.arange(cols) < 9, 0, np.finfo(np.float32).min)
    check_masked(x, mask)


def test_awkward_rows_and_masks(device):
    check_awkward_rows(56)
    check_awkward_masks(56)


def test_a_long_gradient_in_bf16(device):
    x, backward = normal((2, 16392), BF16), ops.softmax_scaled_masked_backward
    check_backward(None, backward, torch_masked, x, mask_for(x), 0.3, constant=[1], ulps=32)


@in_depth
def test_long_awkward_rows_and_masks(device):
    check_awkward_rows(LONG)
    check_awkward_masks(LONG)


@in_depth
def test_bf16_with_an_f32_mask(device):
    x = normal((3, 2048), BF16)
    check_masked(x, mask_for(x))


@in_depth
@each_float
@pytest.mark.parametrize("shape", [(3, 1), (7,), (2, 3, 66)], ids=str)
def test_any_type_and_shape(device, dtype, shape, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    if not lacks(device, dtype):
        check_plain(x := normal(shape, dtype))
        check_masked(x, mask_for(x, dtype))


@in_depth
@pytest.mark.parametrize("cols", [1024, 1028, 16384, 16388])
def test_rows_where_the_kernels_change(device, cols, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    check_plain(x := normal((2, cols)))
    check_masked(x, mask_for(x))


@in_depth
def test_other_axes_strides_and_empty_arrays(device):
    x = normal((5, 7, 14))
    for axis in (0, -2):
        check_plain(x, axis)
    for view in (x.T[::-2], x[:0], x[..., :0]):
        check_plain(view)
    check_masked(x[:, ::2, 1:], np.broadcast_to(mask_for(x[0, ::2, 1:]), (5, 4, 13)))
    assert ops.softmax_scaled_masked_backward(x[:0], x[:0], x[:0]).shape == (0, 7, 14)


@in_depth
@each_length
def test_out_may_be_an_input(device, cols, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    hosts = normal((2, 2, cols))
    for op in (ops.softmax_backward, ops.softmax_scaled_masked):
        for which in range(2):
            arrays = [ff.asarray(each) for each in hosts]
            np.testing.assert_array_equal(op(*arrays, out=arrays[which]).numpy(), op(*hosts))


def test_logsumexp(device):
    x = 3 * normal((8, 1000))
    x[0] += 1e4
    x[1] -= 1e30
    x[2, ::2] = -np.inf
    x[3] = -np.inf
    x[4, 5:7] = np.inf
    x[5, 9] = np.nan
    x[6] = np.finfo(np.float32).max
    assert_close(ops.logsumexp(x, -1), torch.logsumexp(torch.tensor(exact(x)), -1).numpy())


@in_depth
@each_float
def test_logsumexp_over_any_axes(device, dtype):
    if lacks(device, dtype):
        return
    x = normal((5, 1, 301), dtype)
    for axis, keepdims in [(None, False), (0, True), (1, False), ((0, -1), False)]:
        expected = special.logsumexp(exact(x), axis, keepdims=keepdims)
        assert_close(ops.logsumexp(x, axis, keepdims=keepdims), expected, dtype, 1.0)
    assert_close(ops.logsumexp(x[:, 0, :0], 1), np.full(5, -np.inf), dtype)


def torch_logsumexp(x, axis=None, keepdims=False):
    return x.logsumexp(tuple(range(x.ndim)) if axis is None else axis, keepdims)


@each_float
def test_the_gradient_of_logsumexp(device, dtype):
    if lacks(device, dtype):
        return
    x = (normal((5, 3, 7)) + (1e4 if dtype == np.float32 else 0)).astype(dtype)
    for axis, keepdims in [(None, False), (0, True), (-1, False), ((2, 0), False)]:
        check_backward(None, ops.logsumexp_backward, torch_logsumexp, x, axis, keepdims=keepdims)
    assert ops.logsumexp_backward(x[0, 0, :5], x[:, 0, :0], 1).shape == (5, 0)


@in_depth
def test_through_pytorch(device):
    x = normal((3, 8))
    check_bridge(ops.logsumexp, None, torch_logsumexp, x, 0)
    check_bridge(ops.softmax, None, torch_softmax, x, 0)
    check_bridge(ops.log_softmax, None, torch_log_softmax, x)
    check_bridge(ops.softmax_scaled_masked, None, torch_masked, x, mask_for(x), 0.3, constant=[1])


@in_depth
def test_bad_arguments_are_named(device):
    x, out = normal((3, 8)), np.zeros((3, 8), np.float32)
    masked, half = ops.softmax_scaled_masked, x.astype(np.float16)
    for error, message, call in [
        (ValueError, "log_softmax: 'axis'", lambda: ops.log_softmax(x, 2, out=out)),
        (ValueError, "softmax_backward: 'dy'", lambda: ops.softmax_backward(x[0], x, out=out)),
        (TypeError, "log_softmax_backward: 'dy'", lambda: ops.log_softmax_backward(half, x, out=out)),
        (TypeError, "logsumexp: 'x'", lambda: ops.logsumexp(x.view(np.int32))),
        (ValueError, "logsumexp: axis 2", lambda: ops.logsumexp(x, 2)),
        (ValueError, "masked: 'mask'", lambda: masked(x, x[0], out=out)),
        (TypeError, "masked: 'mask' must hold f32, not bool", lambda: masked(x, x > 0, out=out)),
        (TypeError, "masked: 'mask' must be an array", lambda: masked(x, None, out=out)),
        (TypeError, "masked: 'scale'", lambda: masked(x, x, None, out=out)),
        (ValueError, "masked_backward: 'dy'", lambda: ops.softmax_scaled_masked_backward(x.T, x, x, out=out)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()
