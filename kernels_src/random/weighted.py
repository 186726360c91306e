"""Draws among weighted categories.

Weights are summed in a binary tree, whose node `i` has the children `2 i` and `2 i + 1`. A draw goes down it
with new random bits at each level, so a small weight keeps its share. A running sum in f32 would lose it.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32, u32

from ..arguments import as_rows, integer, row_length
from .calls import NUMBERS, Seed, Size, operands, seed_words, shape_of
from .counts import MAX_TRIALS, Law, draw_count
from .philox import quad_for
from .shuffles import NEVER, order_by
from .variates import open_uniform, standard_exponential

T = TypeVar("T")
# Nodes whose levels above one thread sums in one launch.
FAN_IN = 16
_LEAST_NORMAL, _INFINITY, _ONE = 1 << 23, 255 << 23, 127 << 23
_BAD_WEIGHT = "'probs' must not be negative, NaN or infinite in f32"
_BAD_SUM = "the sum of each row of 'probs' must be above 0 and finite in f32"


@ff.func
def checked_weight(value: Any) -> f32:
    """It tests bits, as WGSL may assume that there is no NaN. Subnormals are 0 on every device."""
    bits = ff.bitcast(f32(value), u32)
    if bits >= _INFINITY and bits != 0x80000000:
        ff.fail(ValueError, _BAD_WEIGHT)
    return f32(value) if _LEAST_NORMAL <= bits < _INFINITY else 0.0


@ff.kernel
def place_weights(probs: Array[T], tree: Array[f32]) -> None:
    """The leaves, which are the second half of each row of `tree`. Launch `(rows, leaves)` threads."""
    row, k = ff.global_id(0), ff.global_id(1)
    tree[row, tree.shape[1] // 2 + k] = checked_weight(probs[row, k]) if k < probs.shape[1] else 0.0


@ff.kernel
def sum_weights(tree: Array[f32], span: i32) -> None:
    """The nodes above each `span` of a level. Launch `(rows, the level's nodes / span)` threads."""
    row, top = ff.global_id(0), ff.grid_size(1) + ff.global_id(1)
    count = span // 2
    while count > 0:
        for node in range(top * count, (top + 1) * count):
            tree[row, node] = tree[row, 2 * node] + tree[row, 2 * node + 1]
        count //= 2
    if top == 1 and not 0 < ff.bitcast(tree[row, 1], u32) < _INFINITY:
        ff.fail(ValueError, _BAD_SUM)


@ff.func
def lighter_child(tree: Array[f32], row: i32, node: i32) -> tuple[bool, f32]:
    """Whether it is the right one, and its share. The other's share would round to 1."""
    left, right = tree[row, 2 * node], tree[row, 2 * node + 1]
    lesser = right if right <= left else left
    return right <= left, lesser / (left + right) if lesser > 0.0 else 0.0


@ff.kernel
def categorical_i32(tree: Array[f32], out: Array[i32], key0: u32, key1: u32) -> None:
    """Draws with replacement from each row's tree. Launch `out.shape` threads."""
    row, draw = ff.global_id(0), ff.global_id(1)
    leaves, node, block = tree.shape[1] // 2, 1, 0
    while node < leaves:
        for word in quad_for((key0, key1), row * out.shape[1] + draw, block, 0, False):
            if node < leaves:
                is_right, share = lighter_child(tree, row, node)
                node = 2 * node + i32(is_right == (open_uniform(word, f32) < share))
        block += 1
    out[row, draw] = node - leaves


@ff.kernel
def race_keys(probs: Array[T], keys: Array[u32], key0: u32, key1: u32) -> None:
    """Exponential waits over the weights, whose order is that of draws without replacement.

    A key is an f32 with a ninth bit of exponent, so it can't overflow. Launch `keys.shape` threads.
    """
    row, k = ff.global_id(0), ff.global_id(1)
    bits = ff.bitcast(checked_weight(probs[row, k]), u32)
    word = quad_for((key0, key1), row * keys.shape[1] + k, 0, 0, False)[0]
    wait = standard_exponential(word, f32) / ff.bitcast((bits & (_LEAST_NORMAL - 1)) | _ONE, f32)
    keys[row, k] = ff.bitcast(wait, u32) + (_INFINITY - (bits & _INFINITY)) if bits != 0 else NEVER


@ff.kernel
def multinomial_split(
    tree: Array[f32], out: Array[i32], key0: u32, key1: u32, trials: i32, span: i32
) -> None:
    """Shares the count of each `span` categories, which is kept in the first, between its halves.

    `tree` has one row. For each `span` from the number of its leaves down to 2, launch
    `(rows, ceil(categories / span))` threads.
    """
    row, first = ff.global_id(0), ff.global_id(1) * span
    node = (tree.shape[1] // 2 + first) // span
    count = trials if node == 1 else out[row, first]
    is_right, share = lighter_child(tree, 0, node)
    mean = f32(count) * share
    drawn = draw_count(Law(count, share, i32(mean), mean - ff.floor(mean)), (key0, key1), row, node, False)
    out[row, first] = count - drawn if is_right else drawn
    if first + span // 2 < out.shape[1]:
        out[row, first + span // 2] = drawn if is_right else count - drawn


place_weights_f32 = place_weights.specialize(T=f32)
race_keys_f32 = race_keys.specialize(T=f32)


def _with_weights(op: str, probs: Any, device: Any, out: Any) -> tuple[ff.Operands, ff.DeviceArray]:
    """Weights on the host are checked at once, and rounded there, as not every device has NumPy's types."""
    if isinstance(probs, list | tuple | np.ndarray):
        rounded = _host_weights(op, probs)
        if isinstance(probs, np.ndarray):
            probs = rounded
        else:
            probs = ff.asarray(rounded, device=operands(op, device, out).device)
    call = operands(op, device, out, probs=probs)
    if not row_length(op, "probs", call.arrays[0], NUMBERS):
        raise ValueError(f"{op}: 'probs' must have at least one category")
    return call, call.arrays[0]


def _host_weights(op: str, probs: Any) -> Any:
    with np.errstate(over="ignore"):
        try:
            weights = np.asarray(probs).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError):
            raise TypeError(f"{op}: 'probs' must be an array of real numbers") from None
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"{op}: {_BAD_WEIGHT}")
        if weights.size and not (np.isfinite(totals := weights.sum(-1)) & (totals > 0)).all():
            raise ValueError(f"{op}: {_BAD_SUM}")
    return weights


def _tree(call: ff.Operands, probs: ff.DeviceArray) -> ff.DeviceArray:
    rows, categories = probs.shape
    width = max(2, 1 << (categories - 1).bit_length())
    tree = call.empty((rows, 2 * width), f32)
    place_weights(probs, tree, threads=(rows, width))
    while width > 1:
        span = min(width, FAN_IN)
        width //= span
        sum_weights(tree, span, threads=(rows, width))
    return tree


def categorical(
    probs: Any,
    n: int = 1,
    replacement: bool = True,
    seed: Seed = None,
    *,
    device: Any = None,
    out: Any = None,
) -> Any:
    """`n` indices for each row of weights, as i32. Without replacement, they are in the order drawn."""
    op = "categorical"
    if not isinstance(replacement, bool | np.bool_):
        raise TypeError(f"{op}: 'replacement' must be a bool, not {type(replacement).__name__}")
    key = seed_words(op, "seed", seed, 2)
    call, probs = _with_weights(op, probs, device, out)
    n = integer(op, "n", n, 0, None if replacement else probs.shape[-1])
    result = call.output((*probs.shape[:-1], n), i32)
    if result.size:
        probs, result = as_rows(probs), as_rows(result)
        if replacement or n == 1:
            categorical_i32(_tree(call, probs), result, *key, threads=result.shape)
        else:
            race_keys(probs, keys := call.empty(probs.shape, u32), *key, threads=probs.shape)
            order_by(keys, result, key, True)
    return call.finish()


def multinomial(
    trials: int, probs: Any, size: Size = None, seed: Seed = None, *, device: Any = None, out: Any = None
) -> Any:
    """How often each of `k` weighted categories comes up in `trials` draws: i32 of shape `(*size, k)`."""
    op = "multinomial"
    trials, key = integer(op, "trials", trials, 0, MAX_TRIALS), seed_words(op, "seed", seed, 2)
    call, probs = _with_weights(op, probs, device, out)
    if probs.ndim != 1:
        raise ValueError(f"{op}: 'probs' must have one axis, not shape {probs.shape}")
    shape = tuple(getattr(out, "shape", ()))[:-1] if size is None else shape_of(op, "size", size)
    result = call.output((*shape, len(probs)), i32)
    if result.size:
        tree, result = _tree(call, probs[None]), as_rows(result)
        span = tree.shape[1] // 2
        while span > 1:
            multinomial_split(
                tree, result, *key, trials, span, threads=(len(result), math.ceil(len(probs) / span))
            )
            span //= 2
    return call.finish()
