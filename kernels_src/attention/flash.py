"""Flash attention: the softmax is taken a tile of keys at a time, so the scores are never stored."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32, f64, tile

T = TypeVar("T", bound=float)
M = TypeVar("M", bound=float)
R = TypeVar("R", bound=float)

LOG2_E = math.log2(math.e)
_MAX_F32, _MAX_F64 = 3.4028234663852886e38, sys.float_info.max
# After its sums, a row of partial results has its greatest score and its total weight, padded to a vector.
EXTRA_COLUMNS = 4


@ff.func
def lowest(x: Any) -> Any:
    """Where a running maximum starts. It is finite, so that a score of -inf less it is not NaN."""
    return f64(-_MAX_F64) if x.dtype is f64 else f32(-_MAX_F32)


@ff.func
def reciprocal(total: Any) -> Any:
    """A query that sees no key gives zeros."""
    return 0.0 if total == 0.0 else 1.0 / total


@ff.func
def mask_tile(
    mask: Any, batch: int, head: int, first: int, start: int, QUERIES: Const[int], KEYS: Const[int]
) -> Any:
    """Extents of 1 stretch here, as a broadcast view could have more elements than an array may."""
    row = min(first + tile.rows(QUERIES), mask.shape[2] - 1)
    outer = min(batch, mask.shape[0] - 1), min(head, mask.shape[1] - 1)
    return tile.gather(mask, (outer[0], outer[1], row, start + tile.cols(KEYS)))


@ff.kernel(block="THREADS", fast_math=True)
def attend(
    q: Array[T],
    k: Array[T],
    v: Array[T],
    mask: Array[M],
    out: Array[R],
    scale: T,
    QUERIES: Const[int],
    KEYS: Const[int],
    DEPTH: Const[int],
    WIDTH: Const[int],
    THREADS: Const[int],
    CAUSAL: Const[bool] = False,
    MASKED: Const[bool] = False,
    SPLIT: Const[bool] = False,
) -> None:
    """out = softmax(scale * q @ k.T + mask) @ v, for arrays of (batch, heads, length, head size).

    Launch (batch, heads, splits, ceil(length / QUERIES)) blocks. Head sizes are at most DEPTH for q and k,
    and WIDTH for v. Without MASKED, scale must be above 0. Without SPLIT, splits is 1.
    The mask is (batch, heads, queries, keys), and any but the last may be 1.
    """
    batch, head, split, part = ff.block_id(0), ff.block_id(1), ff.block_id(2), ff.block_id(3)
    key_head = head // (q.shape[1] // k.shape[1])
    # Later queries see more keys. Going both ways by turns spreads the work evenly.
    first = (ff.grid_size(3) - 1 - part if CAUSAL and head % 2 == 0 else part) * QUERIES
    length = k.shape[2]
    steps = ((min(length, first + QUERIES) if CAUSAL else length) + KEYS - 1) // KEYS
    share = (steps + ff.grid_size(2) - 1) // ff.grid_size(2)
    # What turns a difference of scores into a power of 2.
    rate = LOG2_E if MASKED else scale * LOG2_E
    queries = tile.load(q, (batch, head, first, 0), (QUERIES, DEPTH))
    peak = tile.full((QUERIES, 1), lowest(q))
    total = tile.zeros((QUERIES, 1), q.dtype)
    acc = tile.zeros((QUERIES, WIDTH), q.dtype)
    for step in range(split * share if SPLIT else 0, min(steps, (split + 1) * share) if SPLIT else steps):
        start = step * KEYS
        scores = tile.dot(queries, tile.load(k, (batch, key_head, start, 0), (KEYS, DEPTH)).T)
        if MASKED:
            scores = scores * scale + mask_tile(mask, batch, head, first, start, QUERIES, KEYS)
        if start + KEYS > (min(length, first + 1) if CAUSAL else length):
            last = min(first + tile.rows(QUERIES), length - 1) if CAUSAL else length - 1
            scores = scores if tile.cols(KEYS) <= last - start else -math.inf
        new_peak = max(peak, tile.max(scores, 1))
        weights = ff.exp2((scores - new_peak) * rate)
        fade = ff.exp2((peak - new_peak) * rate)
        total = total * fade + tile.sum(weights, 1)
        peak = new_peak
        values = tile.load(v, (batch, key_head, start, 0), (KEYS, WIDTH))
        acc = tile.dot(q.dtype(weights), values, acc * fade)
    if SPLIT:
        tile.store(out, (batch, head, split, first, 0), acc)
        tile.store(out, (batch, head, split, first, WIDTH), peak)
        tile.store(out, (batch, head, split, first, WIDTH + 1), total)
    else:
        # In a variable, so that it is worked out once for each row.
        norm = reciprocal(total)
        tile.store(out, (batch, head, first, 0), acc * norm)


@ff.kernel(fast_math=True)
def merge_splits(parts: Array[R], out: Array[T], rate: T) -> None:
    """Join what `attend` found for each split of the keys. Launch a thread for each element of `out`."""
    batch, head, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    width = parts.shape[4] - EXTRA_COLUMNS
    peak = lowest(parts)
    for split in range(parts.shape[2]):
        peak = max(peak, parts[batch, head, split, row, width])
    total = 0.0
    acc = 0.0
    for split in range(parts.shape[2]):
        fade = ff.exp2((parts[batch, head, split, row, width] - peak) * rate)
        total += parts[batch, head, split, row, width + 1] * fade
        acc += parts[batch, head, split, row, col] * fade
    out[batch, head, row, col] = acc * reciprocal(total)


_portable = {"QUERIES": 16, "KEYS": 16, "DEPTH": 64, "WIDTH": 64, "THREADS": 64, "M": f32}
attention_f32 = attend.specialize(T=f32, R=f32, **_portable)
attention_masked_f32 = attend.specialize(T=f32, R=f32, MASKED=True, **_portable)
attention_causal_f16 = attend.specialize(T=f16, R=f16, CAUSAL=True, **_portable)
attention_causal_bf16 = attend.specialize(T=bf16, R=bf16, CAUSAL=True, **_portable)
attention_split_f32 = attend.specialize(T=f32, R=f32, SPLIT=True, **_portable)
merge_splits_f32 = merge_splits.specialize(R=f32, T=f32)
