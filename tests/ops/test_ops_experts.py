"""Mixtures of experts, against a stable argsort, and against autograd in f64."""

import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import each_float, in_depth, lacks, normal

import fourfold as ff
from fourfold import ops


def picks_of(tokens, picks, experts, seed=0):
    """An expert may be picked twice."""
    return np.random.default_rng(seed).integers(experts, size=(tokens, picks), dtype=np.int32)


def plan_of(idx, experts):
    flat = idx.reshape(-1).astype(np.int64)
    counts, slots = np.bincount(flat, minlength=experts), np.argsort(flat, kind="stable")
    plan = (
        counts,
        np.r_[0, counts.cumsum()],
        slots,
        slots // max(idx.shape[1], 1),
        flat[slots],
        slots.argsort(),
    )
    return [each.astype(np.int32) for each in plan]


def check_plan(idx, experts):
    for found, expected in zip(ops.moe_expert_plan(idx, experts), plan_of(idx, experts), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def route_weights(probs, idx):
    picked = probs.gather(1, idx)
    total = picked.sum(1, keepdim=True)
    return torch.where(total > 0, picked / torch.where(total > 0, total, 1), 0)


def gather(x, packed_token, inverse):
    return x[packed_token]


def combine(packed, gate, inverse, packed_slot):
    return (gate[..., None] * packed[inverse.reshape(gate.shape)]).sum(1)


def check_mixing(tokens, picks, cols, dtype=np.float32, check=check_backward):
    _, _, slots, packed_token, _, inverse = plan_of(picks_of(tokens, picks, 5), 5)
    x, packed, gate = (normal(s, dtype) for s in ((tokens, cols), (len(slots), cols), (tokens, picks)))
    check(ops.moe_gather, ops.moe_gather_backward, gather, x, packed_token, inverse)
    check(ops.moe_combine, ops.moe_combine_backward, combine, packed, gate, inverse, slots)


def check_weights(probs, idx, check=check_backward):
    check(ops.moe_route_weights, ops.moe_route_weights_backward, route_weights, probs, idx)


def test_a_plan_is_a_stable_sort(device):
    idx = picks_of(41, 3, 7)
    check_plan(idx, 9)
    check_plan(idx * 0 + 255, 256)


@in_depth
def test_plans_of_any_size_and_type(device):
    for tokens, picks, experts in (0, 2, 3), (2, 0, 3), (1, 1, 1), (9, 2, 257), (1300, 2, 5):
        check_plan(picks_of(tokens, picks, experts), experts)
    check_plan(picks_of(9, 4, 200).astype(np.int64)[::-1, ::2], 200)


def test_route_weights(device):
    probs, idx = abs(normal((19, 6))), picks_of(19, 3, 6)
    probs[0], probs[1], probs[2] = 0, -1, probs[2] * 1e30
    check_weights(probs, idx)


def test_gathering_and_combining(device):
    for tokens, picks, cols in (7, 3, 37), (1, 1, 1), (2, 2, 301):
        check_mixing(tokens, picks, cols)


@each_float
@in_depth
def test_each_type_on_wide_rows(device, dtype):
    if not lacks(device, dtype):
        check_mixing(2, 2, 1032 if dtype == np.float32 else 8, dtype)
        check_weights(abs(normal((5, 4), dtype)), picks_of(5, 2, 4).astype(np.uint32))


@in_depth
def test_empty_arrays(device):
    for tokens, picks, cols in (0, 2, 3), (2, 0, 3), (2, 2, 0):
        check_mixing(tokens, picks, cols)
    check_weights(normal((0, 4)), picks_of(0, 2, 4))


@in_depth
def test_a_layer_on_views_replays_with_other_picks(device):
    x, weight, probs = normal((9, 5)), normal((4, 3, 5), seed=1), abs(normal((9, 4), seed=2))
    tokens, weights, chances = (
        ff.asarray(x.T.copy()).T,
        ff.asarray(weight),
        ff.asarray(probs[::-1].copy())[::-1],
    )
    idx, out = ff.asarray(picks_of(9, 2, 4)), ff.zeros((9, 3), ff.f32)

    def layer():
        _, offsets, slots, packed_token, _, inverse = ops.moe_expert_plan(idx, 4)
        rows = ops.grouped_gemm_m(ops.moe_gather(tokens, packed_token, inverse), weights, offsets)
        ops.moe_combine(rows, ops.moe_route_weights(chances, idx), inverse, slots, out=out)

    with ff.capture() as graph:
        layer()
    idx[...] = chosen = picks_of(9, 2, 4, seed=1)
    graph.replay()
    gate = np.take_along_axis(probs, chosen, 1).astype(np.float64)
    expected = np.einsum("tk,tkoi,ti->to", gate / gate.sum(1, keepdims=True), weight[chosen], x)
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-5)


@in_depth
def test_indices_out_of_range(device):
    x, gate, maps = normal((2, 3)), normal((2, 1)), np.int32([0, 1])
    for bad in np.int32([0, 2]), np.int32([-1, 0]):
        for op, *arguments in (
            (ops.moe_expert_plan, bad[:, None], 2),
            (ops.moe_route_weights, normal((2, 2)), bad[:, None]),
            (ops.moe_route_weights_backward, gate, normal((2, 2)), bad[:, None]),
            (ops.moe_gather, x, bad, maps),
            (ops.moe_gather_backward, x, x, maps, bad),
            (ops.moe_combine, x, gate, bad, maps),
            (ops.moe_combine_backward, x, x, gate, bad, maps),
        ):
            with pytest.raises(IndexError, match="out of range"):
                op(*arguments)
    with pytest.raises(ValueError, match="'packed_slot' must undo 'inverse'"):
        ops.moe_combine_backward(x, x, gate, np.int32([0, 0]), maps)


def test_autograd():
    with ff.device("interpreter"):
        check_mixing(3, 2, 5, check=check_bridge)
        check_weights(abs(normal((5, 4))), picks_of(5, 2, 4), check_bridge)


ROWS, MAP = normal((6, 4)), np.arange(6, dtype=np.int32)


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("moe_expert_plan", (MAP, 6), ValueError, "'idx' must have shape"),
        ("moe_expert_plan", (ROWS, 6), TypeError, "'idx' must hold i32"),
        ("moe_expert_plan", (MAP[None], 0), ValueError, "'num_experts' must be from 1"),
        (
            "moe_route_weights",
            (ROWS, picks_of(6, 5, 4)),
            ValueError,
            "'idx' must have 6 rows of 1 to 4 picks",
        ),
        ("moe_route_weights_backward", (ROWS, ROWS, MAP[:, None]), ValueError, "'dy' must have shape"),
        ("moe_gather", (ROWS[:4], MAP, MAP), ValueError, "'packed_token' must have shape"),
        ("moe_gather", (ROWS, MAP, MAP[:5]), ValueError, "'inverse' must have shape"),
        ("moe_gather_backward", (ROWS[:3], ROWS[:3], MAP, MAP), ValueError, "'dy' must have shape"),
        ("moe_combine", (ROWS, ROWS, MAP, MAP), ValueError, "'gate' .* each of the 6 rows"),
        ("moe_combine", (ROWS, ROWS[:3, :2], MAP, None), TypeError, "'packed_slot' must be an array"),
        ("moe_combine_backward", (ROWS, ROWS, ROWS[:3, :2], MAP, MAP), ValueError, "'dy' must have shape"),
    ],
)
def test_bad_arguments(op, arguments, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=f"{op}: {message}"):
        getattr(ops, op)(*arguments)
