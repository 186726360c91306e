"""The gradients of flash attention. The scores are worked out again, a tile at a time.

With weights P, the scores' gradient is P * (dy @ v.T - drift), where a row's drift is dot(dy, out). One
kernel sums that over the keys and another over the queries, so neither needs atomics, and the bits repeat.

Arrays are as for `attend`. Each kernel's outer loop lets any number of blocks share its tiles. That loop asks
for one stage, which leaves shared memory to the operands that change at each step.
"""

from __future__ import annotations

import math
from typing import TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, tile

from .flash import LOG2_E, lowest, mask_tile, reciprocal

T = TypeVar("T", bound=float)
M = TypeVar("M", bound=float)
R = TypeVar("R", bound=float)

# What is kept of each query: its greatest score, log2 of its total weight, and its drift. The first two are
# apart, as a mask of the lowest finite value would swallow the second in a log-sum-exp.
PEAK, LOG_TOTAL, DRIFT = range(3)
STATISTICS = 3


@ff.kernel(block="THREADS", fast_math=True)
def query_gradients(
    q: Array[T],
    k: Array[T],
    v: Array[T],
    mask: Array[M],
    dy: Array[T],
    out: Array[T],
    statistics: Array[R],
    dq: Array[T],
    scale: T,
    QUERIES: Const[int],
    KEYS: Const[int],
    DEPTH: Const[int],
    WIDTH: Const[int],
    THREADS: Const[int],
    CAUSAL: Const[bool] = False,
    MASKED: Const[bool] = False,
) -> None:
    """Writes dq, and `statistics`, which is (batch, heads, 3, queries), from the forward result `out`.

    Launch (batch, heads, ceil(queries / QUERIES)) blocks.
    """
    batch, head = ff.block_id(0), ff.block_id(1)
    key_head = head // (q.shape[1] // k.shape[1])
    length, parts = k.shape[2], (q.shape[2] + QUERIES - 1) // QUERIES
    rate = LOG2_E if MASKED else scale * LOG2_E
    for part in tile.range(ff.block_id(2), parts, ff.grid_size(2), stages=1):
        first = (parts - 1 - part if CAUSAL and head % 2 == 0 else part) * QUERIES
        queries = tile.load(q, (batch, head, first, 0), (QUERIES, DEPTH))
        incoming = tile.load(dy, (batch, head, first, 0), (QUERIES, WIDTH))
        drift = tile.sum(incoming * tile.load(out, (batch, head, first, 0), (QUERIES, WIDTH)), 1)
        peak = tile.full((QUERIES, 1), lowest(q))
        total = tile.zeros((QUERIES, 1), q.dtype)
        acc = tile.zeros((QUERIES, DEPTH), q.dtype)
        for start in range(0, min(length, first + QUERIES) if CAUSAL else length, KEYS):
            keys = tile.load(k, (batch, key_head, start, 0), (KEYS, DEPTH))
            scores = tile.dot(queries, keys.T)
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
            pulls = tile.dot(incoming, tile.load(v, (batch, key_head, start, 0), (KEYS, WIDTH)).T)
            acc = tile.dot(q.dtype(weights * (pulls - drift)), keys, acc * fade)
        norm = reciprocal(total) * scale
        tile.store(dq, (batch, head, first, 0), acc * norm)
        row = first + tile.rows(QUERIES)
        tile.scatter(statistics, (batch, head, PEAK, row), peak)
        tile.scatter(statistics, (batch, head, LOG_TOTAL, row), 0.0 if total == 0.0 else ff.log2(total))
        tile.scatter(statistics, (batch, head, DRIFT, row), drift)


@ff.kernel(block="THREADS", fast_math=True)
def key_gradients(
    q: Array[T],
    k: Array[T],
    v: Array[T],
    mask: Array[M],
    dy: Array[T],
    statistics: Array[R],
    dk: Array[T],
    dv: Array[T],
    scale: T,
    KEYS: Const[int],
    QUERIES: Const[int],
    DEPTH: Const[int],
    WIDTH: Const[int],
    THREADS: Const[int],
    CAUSAL: Const[bool] = False,
    MASKED: Const[bool] = False,
    OF_KEYS: Const[bool] = True,
    OF_VALUES: Const[bool] = True,
) -> None:
    """Writes dk and dv, after `query_gradients`. Launch (batch, heads of k, ceil(keys / KEYS)) blocks.

    Its tiles have a row for each key, so that each product feeds the next from registers.
    """
    batch, key_head = ff.block_id(0), ff.block_id(1)
    group, parts = q.shape[1] // k.shape[1], (k.shape[2] + KEYS - 1) // KEYS
    rate = LOG2_E if MASKED else scale * LOG2_E
    for part in tile.range(ff.block_id(2), parts, ff.grid_size(2), stages=1):
        first = (parts - 1 - part if CAUSAL and key_head % 2 == 1 else part) * KEYS
        keys = tile.load(k, (batch, key_head, first, 0), (KEYS, DEPTH))
        values = tile.load(v, (batch, key_head, first, 0), (KEYS, WIDTH))
        key_acc, value_acc = tile.zeros((KEYS, DEPTH), q.dtype), tile.zeros((KEYS, WIDTH), q.dtype)
        for head in range(key_head * group, (key_head + 1) * group):
            for start in range(first if CAUSAL else 0, q.shape[2], QUERIES):
                key, query = first + tile.rows(KEYS), start + tile.cols(QUERIES)
                # These arrive while the first product runs. Queries past the end get no weight.
                peak = tile.gather(statistics, (batch, head, PEAK, query), -lowest(q))
                log_total = tile.gather(statistics, (batch, head, LOG_TOTAL, query))
                drift = tile.gather(statistics, (batch, head, DRIFT, query))
                queries = tile.load(q, (batch, head, start, 0), (QUERIES, DEPTH))
                scores = tile.dot(keys, queries.T)
                if MASKED:
                    outer = min(batch, mask.shape[0] - 1), min(head, mask.shape[1] - 1)
                    scores = scores * scale + tile.gather(mask, (*outer, min(query, mask.shape[2] - 1), key))
                if CAUSAL and start < first + KEYS:
                    scores = scores if key <= query else -math.inf
                weights = ff.exp2((scores - peak) * rate - log_total)
                incoming = tile.load(dy, (batch, head, start, 0), (QUERIES, WIDTH))
                if OF_VALUES:
                    value_acc = tile.dot(q.dtype(weights), incoming, value_acc)
                if OF_KEYS:
                    pulls = tile.dot(values, incoming.T)
                    key_acc = tile.dot(q.dtype(weights * (pulls - drift)), queries, key_acc)
        if OF_KEYS:
            tile.store(dk, (batch, key_head, first, 0), key_acc * scale)
        if OF_VALUES:
            tile.store(dv, (batch, key_head, first, 0), value_acc)


# With more threads, loads leave their loops, and SwiftShader takes minutes to compile so many branches.
_portable = {"T": f32, "M": f32, "R": f32, "DEPTH": 64, "WIDTH": 64, "THREADS": 32, "CAUSAL": True}
attention_causal_dq_f32 = query_gradients.specialize(QUERIES=8, KEYS=8, **_portable)
attention_causal_dkv_f32 = key_gradients.specialize(KEYS=8, QUERIES=8, **_portable)
