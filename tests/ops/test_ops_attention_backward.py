"""The gradients of attention, against autograd in f64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import BF16, each_float, exact, in_depth, lacks, normal
from test_ops_attention import operands, stretch

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.attention import backward, flash_gradients
from fourfold.kernels_src.attention.tiling import Tiling
from fourfold.lang import broadcast_to


def reference(q, k, v, mask=None, scale=None, causal=False):
    mask = torch.zeros((), dtype=q.dtype) if mask is None else mask
    if causal:
        mask = mask + torch.full((q.shape[-2], k.shape[-2]), -torch.inf).triu(1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        mask = mask.expand(*q.shape[:-1], k.shape[-2])
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=q.ndim > 2
        )


def causal_reference(q, k, v, scale=None):
    return reference(q, k, v, None, scale, True)


def check(q, k, v, *mask, op=None, **options):
    """With narrow types the forward result and the weights are rounded, each by half an ulp."""
    ulps = float(ml_dtypes.finfo(q.dtype).eps) / 2**-23 if q.itemsize == 2 else 64
    op = op or ops.scaled_dot_product_attention_backward
    check_backward(None, op, reference, q, k, v, *mask, constant=(3,), ulps=ulps, **options)


def test_causal_with_grouped_heads_and_any_lengths(device):
    for queries, keys in (37, 37), (41, 19), (17, 50):
        arrays = operands((2, 4), queries * stretch(device), keys * stretch(device), 16, key_heads=2)
        check_backward(None, ops.flash_attention_causal_backward, causal_reference, *arrays)


@each_float
@in_depth
def test_each_type(device, dtype):
    if not lacks(device, dtype):
        check(*operands((2,), 35 * stretch(device), 19 * stretch(device), 32, dtype), causal=dtype == BF16)


@in_depth
def test_any_leading_axes(device):
    for heads in (), (2, 1, 3):
        check(*operands(heads, 19, 21, 16))
    check(*operands((6,), 1, 2, 16, key_heads=1), scale=0.7)


@pytest.mark.parametrize(("size", "width"), [(1, 1), (33, 7), (256, 256)])
@in_depth
def test_head_sizes(device, size, width):
    check(*operands((2,), 7, 5, size, width=width))


@in_depth
def test_masks_broadcast_and_may_hide_whole_rows(device):
    queries, keys = 21 * stretch(device), 19 * stretch(device)
    q, k, v = operands((2, 2, 2), queries, keys, 16, key_heads=1)
    for shape in (queries, keys), (2, 2, 2, queries, keys), (2, 1, 1, keys):
        mask = normal(shape, seed=5)
        mask[mask < -0.5] = -np.inf
        mask[..., ::3, : keys - 3] = mask[..., 4:5, :] = -np.inf
        check(q, k, v, mask)


@in_depth
def test_extreme_masks_and_scales(device):
    q, k, v = operands((2,), 20, 21, 16)
    mask = np.where(normal((20, 21)) > 0, np.finfo(np.float32).min, np.float32(0))
    mask[3] = np.finfo(np.float32).min
    check(q, k, v, mask, causal=True)
    for scale in 0.0, -0.5:
        check(q, k, v, scale=scale)


@in_depth
def test_scores_far_below_zero_ignore_the_keys_past_the_end(device):
    q, k, v = (np.round(x) for x in operands((2,), 5, 5, 16))
    q[..., 0], k[..., 0] = 32, -32
    check_backward(None, ops.scaled_dot_product_attention_backward, reference, q, k, v, ulps=64 * 32)


@in_depth
def test_views_of_one_projection(device):
    def launch(dy, packed):
        q, k, v = ff.asarray(packed).transpose(2, 0, 3, 1, 4)
        gradients = ops.flash_attention_causal_backward(ff.asarray(dy.mT.copy()).mT, q, k, v)
        return np.stack([each.numpy() for each in gradients]).transpose(1, 3, 0, 2, 4)

    check_backward(
        None, launch, lambda x: causal_reference(*x.permute(2, 0, 3, 1, 4)), normal((2, 9, 3, 2, 16))
    )


@in_depth
def test_saved_values_change_nothing(device):
    q, k, v = operands((2,), 20, 21, 16)
    dy, out = broadcast_to(ff.asarray(np.float32([2])), q.shape), ops.flash_attention_causal(q, k, v)
    scores = np.where(np.tri(20, 21), exact(q) @ exact(k).mT / 4, -np.inf)
    lse, before = np.log(np.exp(scores).sum(-1)).astype(np.float32), out.copy()
    expected = ops.flash_attention_causal_backward(np.full_like(q, 2), q, k, v)
    for found, wanted in zip(
        ops.flash_attention_causal_backward(dy, q, k, v, out=out, lse=lse), expected, strict=True
    ):
        np.testing.assert_array_equal(found.numpy(), wanted)
    np.testing.assert_array_equal(out, before)


@in_depth
def test_the_tiles_of_matrix_units_with_dk_and_dv_apart(device, monkeypatch):
    monkeypatch.setattr(backward, "choose_gradient_tiling", lambda *_: (Tiling(64, 16, 16, 16, 128), True))
    check(*operands((2,), 70, 67, 16, BF16, key_heads=1), causal=True)


@in_depth
def test_empty_arrays(device):
    for heads, queries, keys in ((0,), 3, 4), ((2,), 0, 4), ((2,), 3, 0):
        arrays = operands(heads, queries, keys, 8)
        for found, x in zip(ops.flash_attention_causal_backward(arrays[0], *arrays), arrays, strict=True):
            np.testing.assert_array_equal(found, np.zeros_like(x), strict=True)


@in_depth
def test_the_exported_kernels_take_any_number_of_blocks(device):
    def launch(dy, q, k, v):
        dq, dk, dv, statistics = *map(np.empty_like, (q, k, v)), np.empty((1, 2, 3, 17), np.float32)
        out, inputs = ops.flash_attention_causal(q, k, v, 0.2), (q, k, v, q, dy)
        flash_gradients.attention_causal_dq_f32(*inputs, out, statistics, dq, 0.2, blocks=(1, 2, 2))
        flash_gradients.attention_causal_dkv_f32(*inputs, statistics, dk, dv, 0.2, blocks=(1, 2, 1))
        return dq, dk, dv

    check_backward(None, launch, lambda *x: causal_reference(*x, 0.2), *operands((1, 2), 17, 9, 20))


@pytest.mark.parametrize("size", [64, 100, 128, 256, 512])
def test_head_sizes_on_a_gpu(device, size):
    if device.kind != "gpu":
        pytest.skip("needs a GPU, for which these tiles are chosen")
    check(*operands((2, 6), 300, 300, size, BF16, key_heads=2), causal=True)
    if size == 128:
        check(*operands((1, 4), 130, 700, size, np.float16), normal((130, 700), np.float16))


def test_autograd():
    q, k, v = operands((2,), 5, 7, 16, key_heads=1)
    pair = ops.scaled_dot_product_attention, ops.scaled_dot_product_attention_backward
    with ff.device("interpreter"):
        check_bridge(*pair, reference, q, k, v, normal((5, 7)), constant=(3,), scale=0.3)
        check_bridge(
            ops.flash_attention_causal, ops.flash_attention_causal_backward, causal_reference, q, k, v
        )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dy": normal((4, 3, 9))}, ValueError, "'dy' must have shape"),
        ({"dy": None}, TypeError, "'dy' must be an array"),
        ({"out": normal((4, 3, 8), np.float16)}, TypeError, "'out' must hold f32"),
        ({"lse": normal((4, 5))}, ValueError, "'lse' must have shape"),
        ({"k": normal((3, 5, 8))}, ValueError, "3 heads of 'k' must divide"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip("qkv", operands((4,), 3, 5, 8, key_heads=2), strict=True), dy=normal((4, 3, 8)))
    with ff.device("interpreter"), pytest.raises(error, match=message):
        ops.scaled_dot_product_attention_backward(**arguments | change)
