"""The passes over a row that the softmax family shares. A block takes each row.

The row's logits are `x`, or with a `mask` they are `x * scale + mask`. Only then does a row that is all -inf
give zeros, and not NaN.
"""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

# Elements that a thread loads at once from a long row.
CHUNK = 8


@ff.func
def _logit(x: Any, mask: Any, scale: Any, row: int, col: int) -> Any:
    # Every pass must round this alike, which a product that may or may not be fused would not.
    return x[row, col] if mask is None else ff.fma(x[row, col], scale, mask[row, col])


@ff.func
def _load_chunk(x: Any, mask: Any, scale: Any, start: int, past_end: Any, SHAPE: Const[Any]) -> Any:
    """This thread's share of the row from run `start` on. `SHAPE` counts threads, their runs, and elements.

    There is no branch between the loads, so all are in flight at once.
    """
    threads, runs, width = SHAPE
    row, end = ff.block_id(), x.shape[1] // width
    # Loads past the end go to a run of this thread's own, as `out` may be `x`.
    spare = min(ff.thread_id(), end - 1)
    chunk: Any = ()
    for k in ff.unroll(range(runs)):
        run = start + ff.thread_id() + k * threads
        for lane in ff.unroll(range(width)):
            value = _logit(x, mask, scale, row, (run if run < end else spare) * width + lane)
            chunk = (*chunk, value if run < end else past_end)
    return chunk


@ff.func
def _finite(peak: Any) -> Any:
    """Until something finite comes, there is nothing to subtract: -inf - -inf would be NaN."""
    return peak if peak > -math.inf else 0.0


@ff.func
def _shift(row_peak: Any, mask: Any) -> Any:
    return row_peak if mask is None else _finite(row_peak)


@ff.func
def _inverse(total: Any, mask: Any) -> Any:
    return 0.0 if mask is not None and total == 0.0 else 1.0 / total


@ff.func
def _add_terms(total: Any, weighted: Any, chunk: Any, peak: Any, weights: Any, LOG: Const[bool]) -> Any:
    """Adds each exp(logit - peak) to `total`. `weighted` gets each weight: times that term, unless `LOG`."""
    for k in ff.unroll(range(len(chunk))):
        term = ff.exp(chunk[k] - peak)
        total += term
        if weights is not None:
            weighted += weights[k] if LOG else term * weights[k]
    return total, weighted


@ff.func
def _long_sums(x: Any, mask: Any, scale: Any, dy: Any, SHAPE: Const[Any], LOG: Const[bool]) -> Any:
    """The row's peak and this thread's sums, in one pass. They are kept relative to its peak so far."""
    peak = -math.inf
    total = 0.0
    weighted = 0.0
    for start in range(0, x.shape[1] // SHAPE[2], SHAPE[0] * SHAPE[1]):
        chunk = _load_chunk(x, mask, scale, start, -math.inf, SHAPE)
        weights = None if dy is None else _load_chunk(dy, None, None, start, 0.0, SHAPE)
        new_peak = max(peak, *chunk)
        shift = _finite(new_peak)
        decay = ff.exp(peak - shift)
        carried = weighted if LOG else weighted * decay
        total, weighted = _add_terms(total * decay, carried, chunk, shift, weights, LOG)
        peak = new_peak
    row_peak = _shift(ff.block_max(peak), mask)
    decay = ff.exp(peak - row_peak)
    return row_peak, total * decay, weighted if LOG else weighted * decay


@ff.func
def _result(shifted: Any, factor: Any, LOG: Const[bool]) -> Any:
    return shifted - factor if LOG else ff.exp(shifted) * factor


@ff.func
def _normalize_short(x: Any, mask: Any, scale: Any, out: Any, BLOCK: Const[int], LOG: Const[bool]) -> None:
    """The compiler keeps the row in registers."""
    row, cols = ff.block_id(), x.shape[1]
    peak = -math.inf
    for col in range(ff.thread_id(), cols, BLOCK):
        peak = max(peak, _logit(x, mask, scale, row, col))
    row_peak = _shift(ff.block_max(peak), mask)
    total = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        total += ff.exp(_logit(x, mask, scale, row, col) - row_peak)
    factor = ff.log(ff.block_sum(total)) if LOG else _inverse(ff.block_sum(total), mask)
    for col in range(ff.thread_id(), cols, BLOCK):
        out[row, col] = _result(_logit(x, mask, scale, row, col) - row_peak, factor, LOG)


@ff.func
def _normalize_long(x: Any, mask: Any, scale: Any, out: Any, BLOCK: Const[int], LOG: Const[bool]) -> None:
    row, cols, span = ff.block_id(), x.shape[1], CHUNK * BLOCK
    peak, total, _ = _long_sums(x, mask, scale, None, (BLOCK, CHUNK, 1), LOG)
    factor = ff.log(ff.block_sum(total)) if LOG else _inverse(ff.block_sum(total), mask)
    # Backwards, as what was read last is likeliest to be in the cache still.
    for start in range((cols - 1) // span * span, -1, -span):
        chunk = _load_chunk(x, mask, scale, start, -math.inf, (BLOCK, CHUNK, 1))
        for k in ff.unroll(range(CHUNK)):
            col = start + ff.thread_id() + k * BLOCK
            if col < cols:
                out[row, col] = _result(chunk[k] - peak, factor, LOG)


@ff.func
def normalize(
    x: Any, mask: Any, scale: Any, out: Any, BLOCK: Const[int], LONG: Const[bool], LOG: Const[bool]
) -> None:
    (_normalize_long if LONG else _normalize_short)(x, mask, scale, out, BLOCK, LOG)


@ff.func
def _store_gradients(
    dx: Any, start: int, chunk: Any, weights: Any, sums: Any, SHAPE: Const[Any], LOG: Const[bool]
) -> None:
    threads, runs, width = SHAPE
    peak, factor, mean = sums
    row = ff.block_id()
    for k in ff.unroll(range(runs)):
        run = start + ff.thread_id() + k * threads
        if run < dx.shape[1] // width:
            for lane in ff.unroll(range(width)):
                term, dy = ff.exp(chunk[k * width + lane] - peak), weights[k * width + lane]
                dx[row, run * width + lane] = dy - term * mean if LOG else term * factor * (dy - mean)


@ff.func
def differentiate(
    dy: Any, x: Any, mask: Any, scale: Any, dx: Any, SHAPE: Const[Any], LONG: Const[bool], LOG: Const[bool]
) -> None:
    """It finds the softmax again, which moves no more memory than reading a saved one would.

    Unless the row is `LONG`, one chunk for each thread must cover it.
    """
    if LONG:
        peak, total, weighted = _long_sums(x, mask, scale, dy, SHAPE, LOG)
    else:
        chunk = _load_chunk(x, mask, scale, 0, -math.inf, SHAPE)
        weights = _load_chunk(dy, None, None, 0, 0.0, SHAPE)
        peak = _shift(ff.block_max(max(*chunk)), mask)
        total, weighted = _add_terms(type(peak)(0.0), type(peak)(0.0), chunk, peak, weights, LOG)
    total, weighted = ff.block_sum((total, weighted))
    inverse = _inverse(total, mask)
    sums = peak, inverse if mask is None else inverse * scale, weighted * inverse
    if LONG:
        span = SHAPE[0] * SHAPE[1]
        for start in range((x.shape[1] // SHAPE[2] - 1) // span * span, -1, -span):
            chunk = _load_chunk(x, mask, scale, start, -math.inf, SHAPE)
            weights = _load_chunk(dy, None, None, start, 0.0, SHAPE)
            _store_gradients(dx, start, chunk, weights, sums, SHAPE, LOG)
    else:
        _store_gradients(dx, 0, chunk, weights, sums, SHAPE, LOG)
