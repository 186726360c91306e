"""Softmax, with a block for each row."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32

from ..arguments import FLOATS, as_rows, integer, row_length
from .blocks import choose_block

__all__ = ["softmax"]

T = TypeVar("T")
# Elements that a thread loads at once from a long row.
CHUNK = 8


@ff.kernel(block="BLOCK")
def softmax_rows(x: Array[T], out: Array[T], BLOCK: Const[int]) -> None:
    """The softmax of each row. Launch a block for each."""
    row = ff.block_id()
    cols = x.shape[1]
    peak = -math.inf
    for col in range(ff.thread_id(), cols, BLOCK):
        peak = max(peak, x[row, col])
    row_peak = ff.block_max(peak)
    total = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        total += ff.exp(x[row, col] - row_peak)
    scale = 1.0 / ff.block_sum(total)
    for col in range(ff.thread_id(), cols, BLOCK):
        out[row, col] = ff.exp(x[row, col] - row_peak) * scale


@ff.func
def load_chunk(x: Array[T], row: int, first: int, stride: int) -> Any:
    """Loads with no branch between them, so all are in flight at once. Past the end they give -inf."""
    # Loads past the end go to a column of this thread's own, as `out` may be `x`.
    spare = min(ff.thread_id(), x.shape[1] - 1)
    chunk: Any = ()
    for k in ff.unroll(range(CHUNK)):
        col = first + k * stride
        value = x[row, col if col < x.shape[1] else spare]
        chunk = (*chunk, value if col < x.shape[1] else -math.inf)
    return chunk


@ff.kernel(block="BLOCK")
def softmax_long_rows(x: Array[T], out: Array[T], BLOCK: Const[int]) -> None:
    """The softmax of rows too long for registers, reading each only twice. Launch a block for each."""
    row = ff.block_id()
    cols = x.shape[1]
    span = CHUNK * BLOCK
    # The sum is kept relative to the greatest element so far.
    peak = -math.inf
    total = 0.0
    for start in range(0, cols, span):
        chunk = load_chunk(x, row, start + ff.thread_id(), BLOCK)
        new_peak = max(peak, *chunk)
        # Until something finite comes, there is nothing to subtract: -inf - -inf would be NaN.
        shift = new_peak if new_peak > -math.inf else 0.0
        total *= ff.exp(peak - shift)
        for value in chunk:
            total += ff.exp(value - shift)
        peak = new_peak
    row_peak = ff.block_max(peak)
    scale = 1.0 / ff.block_sum(total * ff.exp(peak - row_peak))
    # Backwards, as what was read last is likeliest to be in the cache still.
    for start in range((cols - 1) // span * span, -1, -span):
        chunk = load_chunk(x, row, start + ff.thread_id(), BLOCK)
        for k in ff.unroll(range(CHUNK)):
            col = start + ff.thread_id() + k * BLOCK
            if col < cols:
                out[row, col] = ff.exp(chunk[k] - row_peak) * scale


softmax_f32 = softmax_rows.specialize(T=f32, BLOCK=256)
softmax_f16 = softmax_rows.specialize(T=f16, BLOCK=256)
softmax_bf16 = softmax_rows.specialize(T=bf16, BLOCK=256)
softmax_long_f32 = softmax_long_rows.specialize(T=f32, BLOCK=256)


def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along an axis. A row that holds NaN or +inf, or only -inf, gives NaN."""
    call = ff.Operands("softmax", x=x, out=out)
    (x,) = call.arrays
    row_length("softmax", "x", x, FLOATS)
    rank = x.ndim
    axis = integer("softmax", "axis", axis, -rank, rank - 1) % rank
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size and axis == rank - 1:
        _launch(x, result)
    elif x.size:
        order = (*range(axis), *range(axis + 1, rank), axis)
        moved = x.transpose(order)
        _launch(moved, scratch := call.empty(moved.shape, x.dtype))
        result.transpose(order)[...] = scratch
    return call.finish()


def _launch(x: ff.DeviceArray, result: ff.DeviceArray) -> None:
    x = as_rows(x)
    rows, cols = x.shape
    block, is_long = choose_block(x.device, cols)
    (softmax_long_rows if is_long else softmax_rows)(x, as_rows(result), block, blocks=rows)
