"""RMS and layer normalisation, with a block for each row."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32

from ..arguments import FLOATS, as_rows, row_length
from .blocks import choose_block
from .parameters import epsilon, optional_vector

__all__ = ["layer_norm", "rms_norm"]

T = TypeVar("T", bound=float)


@ff.kernel(block="BLOCK")
def rms_norm_rows(
    x: Array[T], weight: Array[T], out: Array[T], eps: T, BLOCK: Const[int], WEIGHTED: Const[bool] = True
) -> None:
    """out = x / sqrt(mean(x * x) + eps) * weight, along each row. Launch a block for each."""
    row = ff.block_id()
    cols = x.shape[1]
    squares = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        squares += x[row, col] * x[row, col]
    scale = ff.rsqrt(ff.block_sum(squares) / cols + eps)
    for col in range(ff.thread_id(), cols, BLOCK):
        value = x[row, col] * scale
        if WEIGHTED:
            value *= weight[col]
        out[row, col] = value


@ff.kernel(block="BLOCK")
def layer_norm_rows(
    x: Array[T],
    weight: Array[T],
    bias: Array[T],
    out: Array[T],
    eps: T,
    BLOCK: Const[int],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
    LONG: Const[bool] = False,
) -> None:
    """out = (x - mean) / sqrt(variance + eps) * weight + bias, along each row. Launch a block for each."""
    row = ff.block_id()
    cols = x.shape[1]
    # The moments are taken about a centre near the mean, so that a large mean cancels no digits.
    if LONG:
        # An even sample comes near enough, and saves reading the row a third time.
        centre = ff.block_sum(x[row, ff.thread_id() * (cols // BLOCK)]) / BLOCK
        # `out` may be `x`, and other threads write the sampled columns.
        ff.barrier()
    else:
        total = 0.0
        for col in range(ff.thread_id(), cols, BLOCK):
            total += x[row, col]
        centre = ff.block_sum(total) / cols
    offsets = 0.0
    squares = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        offset = x[row, col] - centre
        offsets += offset
        squares += offset * offset
    row_offsets, row_squares = ff.block_sum((offsets, squares))
    mean_offset = row_offsets / cols
    scale = ff.rsqrt(max(row_squares / cols - mean_offset * mean_offset, 0.0) + eps)
    for col in range(ff.thread_id(), cols, BLOCK):
        value = (x[row, col] - centre - mean_offset) * scale
        if WEIGHTED:
            value *= weight[col]
        if BIASED:
            value += bias[col]
        out[row, col] = value


rms_norm_f32 = rms_norm_rows.specialize(T=f32, BLOCK=256)
rms_norm_f16 = rms_norm_rows.specialize(T=f16, BLOCK=256)
rms_norm_bf16 = rms_norm_rows.specialize(T=bf16, BLOCK=256)
layer_norm_f32 = layer_norm_rows.specialize(T=f32, BLOCK=256)
layer_norm_f16 = layer_norm_rows.specialize(T=f16, BLOCK=256)
layer_norm_bf16 = layer_norm_rows.specialize(T=bf16, BLOCK=256)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis."""
    op = "rms_norm"
    call = ff.Operands(op, x=x, weight=weight, out=out)
    x, weight = call.arrays
    cols, eps = row_length(op, "x", x, FLOATS), epsilon(op, eps)
    weight, weighted = optional_vector(op, "weight", weight, x)
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        block, _ = choose_block(call.device, cols)
        rms_norm_rows(as_rows(x), weight, as_rows(result), eps, block, weighted, blocks=x.size // cols)
    return call.finish()


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis. The variance is biased."""
    op = "layer_norm"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, out=out)
    x, weight, bias = call.arrays
    cols, eps = row_length(op, "x", x, FLOATS), epsilon(op, eps)
    weight, weighted = optional_vector(op, "weight", weight, x)
    bias, biased = optional_vector(op, "bias", bias, x)
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        block, is_long = choose_block(call.device, cols)
        arrays = as_rows(x), weight, bias, as_rows(result)
        layer_norm_rows(*arrays, eps, block, weighted, biased, is_long, blocks=x.size // cols)
    return call.finish()
