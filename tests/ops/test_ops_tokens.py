import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import BF16, assert_close, each_float, exact, in_depth, lacks, normal
from torch.nn import functional

import fourfold as ff
from fourfold import ops


def torch_embedding(weight, indices):
    return functional.embedding(indices, weight)


def torch_rope(x, heads, head_dim, base=10000.0, offset=0):
    """The angles are worked out in long double, so that distant positions keep their digits."""
    frequencies = np.longdouble(base) ** (-np.arange(0, head_dim, 2, dtype=np.longdouble) / head_dim)
    angles = (np.arange(x.shape[-2]) + offset)[:, None, None] * frequencies
    turn = torch.complex(*(torch.from_numpy(exact(part(angles))) for part in (np.cos, np.sin)))
    turned = torch.complex(*x.unflatten(-1, (heads, 2, head_dim // 2)).unbind(-2)) * turn
    return torch.stack([turned.real, turned.imag], -2).flatten(-3)


def tokens(shape, vocabulary, dtype=np.int32):
    """Low ones are common enough to fill whole chunks, and some never come."""
    return (np.random.default_rng(0).random(shape) ** 4 * vocabulary).astype(dtype)


def check_embedding(weight, indices):
    check_backward(ops.embedding, ops.embedding_backward, torch_embedding, weight, indices, ulps=8)


def check_rope(x, *options):
    check_backward(ops.rope, ops.rope_backward, torch_rope, x, *options, ulps=4)


def test_embedding(device):
    weight = normal((101, 12))
    for indices in (tokens((3, 111), 101), np.full((3, 111), 100, np.int32), tokens((3, 111), 4)):
        check_embedding(weight, indices)


@in_depth
@each_float
@pytest.mark.parametrize("cols", [1, 7, 16])
def test_embedding_of_any_type_and_width(device, dtype, cols, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    if not lacks(device, dtype):
        check_embedding(normal((9, cols), dtype), tokens(150, 9))


@in_depth
def test_embedding_with_any_indices(device):
    weight = normal((12, 9)).T[::-1]
    for dtype in (np.uint8, np.uint32, np.int64):
        check_embedding(weight, tokens((6, 5), 9, dtype).T[::2])
    for shape in ((), (1,), (0,), (2, 0), (32,), (64,)):
        check_embedding(weight, np.full(shape, 3, np.int32))
    check_embedding(normal((9, 0)), tokens(5, 9))
    np.testing.assert_array_equal(ops.embedding(weight, [[2, 0]]), weight[None, [2, 0]])


@pytest.mark.parametrize("bad", [-1, 101, 2**31 - 1])
def test_an_index_out_of_range_raises(device, bad):
    weight, indices = normal((101, 12)), tokens((3, 111), 101)
    indices[1, 5] = bad
    with pytest.raises(IndexError):
        ops.embedding(weight, indices)
    with pytest.raises(IndexError):
        ops.embedding_backward(normal((3, 111, 12)), weight, indices)


@pytest.mark.parametrize("offset", [0, 5, -3, 131072, 2**31 - 7])
def test_rope_is_as_accurate_at_any_position(device, offset):
    check_rope(normal((7, 3 * 16)), 3, 16, 10000.0, offset)


def test_rope_of_bf16_with_a_batch(device):
    check_rope(normal((2, 5, 2 * 32), BF16), 2, 32, 500000.0, 9)


@in_depth
@each_float
@pytest.mark.parametrize(
    ("shape", "heads"), [((1, 2), 1), ((5, 18), 3), ((2, 3, 32), 2), ((0, 8), 2)], ids=str
)
def test_rope_of_any_type_and_shape(device, dtype, shape, heads, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    if not lacks(device, dtype):
        check_rope(normal(shape, dtype), heads, shape[-1] // heads, 0.5 if heads == 3 else 100.0, 700)


@in_depth
def test_rope_of_a_view_and_in_place(device, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    x = normal((5, 41))
    packed, whole = ff.asarray(x), ff.asarray(x[:, 1:17].copy())
    ops.rope(packed[:, 1:17], 2, 8, out=packed[:, 1:17])
    ops.rope(whole, 2, 8, out=whole)
    expected = exact(x)
    expected[:, 1:17] = torch_rope(torch.tensor(expected[:, 1:17]), 2, 8)
    assert_close(packed.numpy(), expected, scale=0.1)
    assert_close(ops.rope_backward(whole, None, 2, 8).numpy(), exact(x[:, 1:17]), scale=0.2)


def test_a_graph_follows_the_token_and_its_position(device):
    weight = normal((9, 3 * 16))
    table, token, position = ff.asarray(weight), ff.zeros(1, ff.i32), ff.scalar(ff.i32)
    with ff.capture() as graph:
        # No other test has this base, so its frequencies are first made here.
        found = ops.rope(ops.embedding(table, token), 3, 16, 777.0, position)
    for step in (0, 4, 8):
        token[...] = step
        position.set(100 * step)
        graph.replay()
        expected = torch_rope(torch.tensor(exact(weight[[step]])), 3, 16, 777.0, 100 * step)
        assert_close(found.numpy(), expected.numpy(), scale=0.1)


def check_heads(x, batch, length, heads):
    size = x.shape[1] // heads
    expected = x.reshape(batch, length, heads, size).swapaxes(1, 2).reshape(batch * heads, length, size)
    split = ops.split_heads(x, batch, length, heads)
    np.testing.assert_array_equal(split, expected, strict=True)
    np.testing.assert_array_equal(ops.merge_heads(split, batch, length, heads), x, strict=True)
    # The gradient of a permutation is its inverse.
    np.testing.assert_array_equal(ops.split_heads_backward(split, x, batch, length, heads), x, strict=True)
    np.testing.assert_array_equal(
        ops.merge_heads_backward(x, split, batch, length, heads), expected, strict=True
    )


def test_heads_split_and_merge(device):
    check_heads(normal((2 * 5, 3 * 8)), 2, 5, 3)


@in_depth
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (1, 4, 3, 5), (3, 1, 2, 8), (2, 0, 3, 4), (2, 3, 4, 1)], ids=str
)
def test_heads_of_any_shape_and_strides(device, sizes):
    batch, length, heads, size = sizes
    check_heads(normal((heads * size, batch * length), BF16).T, batch, length, heads)


@in_depth
def test_through_pytorch(device):
    check_bridge(ops.embedding, None, torch_embedding, normal((9, 4)), tokens((2, 5), 9, np.int64))
    check_bridge(ops.rope, None, torch_rope, normal((5, 16)), 2, 8, 100.0, 3, thorough=True)
    x = normal((6, 8))
    check_bridge(
        ops.split_heads, None, lambda x, *_: x.view(2, 3, 4, 2).swapaxes(1, 2).flatten(0, 1), x, 2, 3, 4
    )
    check_bridge(
        ops.merge_heads, None, lambda x, *_: x.swapaxes(0, 1).flatten(1), x.reshape(4, 6, 2), 1, 6, 4
    )


@in_depth
def test_bad_arguments_are_named(device):
    x, indices, out = normal((4, 8)), np.arange(4, dtype=np.int32), np.zeros((4, 8), np.float32)
    for error, message, call in [
        (ValueError, "embedding: 'weight'", lambda: ops.embedding(x[0], indices, out=out)),
        (TypeError, "embedding: 'indices'", lambda: ops.embedding(x, x[:, 0], out=out)),
        (IndexError, "embedding: .*empty", lambda: ops.embedding(x[:0], indices, out=out)),
        (ValueError, "embedding_backward: 'dy'", lambda: ops.embedding_backward(x.T, x, indices, out=out)),
        (ValueError, "rope: 'head_dim' must be even", lambda: ops.rope(x[:, :6], 2, 3)),
        (ValueError, "rope: 'num_heads'", lambda: ops.rope(x, 0, 8, out=out)),
        (ValueError, r"rope: 'x' .*tokens, 16\)", lambda: ops.rope(x, 2, 8, out=out)),
        (ValueError, "rope: 'x'", lambda: ops.rope(x[0], 1, 8)),
        (ValueError, "rope: 'theta_base'", lambda: ops.rope(x, 1, 8, 0.0, out=out)),
        (ValueError, "rope: 'position_offset'", lambda: ops.rope(x, 1, 8, 1e4, 2**31 - 3, out=out)),
        (TypeError, "rope: 'position_offset'", lambda: ops.rope(x, 1, 8, 1e4, 1.5, out=out)),
        (TypeError, "rope: 'position_offset'", lambda: ops.rope(x, 1, 8, 1e4, ff.scalar(ff.f32), out=out)),
        (ValueError, "split_heads_backward: 'dy'", lambda: ops.split_heads_backward(x, x, 2, 2, 4, out=out)),
        (ValueError, "rope_backward: 'dy'", lambda: ops.rope_backward(x, x[1:], 1, 8, out=out)),
        (ValueError, "split_heads: 'x'", lambda: ops.split_heads(x, 2, 2, 3)),
        (ValueError, "merge_heads: 'x'", lambda: ops.merge_heads(x, 2, 2, 2, out=out)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()
