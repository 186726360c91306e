"""Norms of rows with a residual added before them, or a gate applied after."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from ..arguments import FLOATS, as_rows, check_array, row_length
from .blocks import choose_block
from .parameters import affine, epsilon

__all__ = ["fused_add_layer_norm", "fused_add_rms_norm", "rms_norm_gated"]

T = TypeVar("T", bound=float)


@ff.func
def element(x: Any, residual: Any, row: int, col: int) -> Any:
    """An element of `x`, or of its sum with a residual, rounded as it is when stored."""
    if residual is None:
        return x[row, col]
    return x.dtype(x[row, col] + residual[row, col])


@ff.func
def row_statistics(x: Any, residual: Any, row: int, eps: Any, BLOCK: Const[int], CENTRED: Const[bool]) -> Any:
    """The centre, offset and scale for which `(element - centre - offset) * scale` is normalised.

    The mean is kept in two parts, so that a large one cancels no digits.
    """
    cols = x.shape[1]
    centre = type(eps)(0)
    if CENTRED:
        total = 0.0
        for col in range(ff.thread_id(), cols, BLOCK):
            total += element(x, residual, row, col)
        centre = ff.block_sum(total) / cols
    offsets = 0.0
    squares = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        offset = element(x, residual, row, col) - centre
        offsets += offset
        squares += offset * offset
    if not CENTRED:
        return 0.0, 0.0, ff.rsqrt(ff.block_sum(squares) / cols + eps)
    row_offsets, row_squares = ff.block_sum((offsets, squares))
    mean_offset = row_offsets / cols
    return centre, mean_offset, ff.rsqrt(max(row_squares / cols - mean_offset * mean_offset, 0.0) + eps)


@ff.kernel(block="BLOCK")
def add_norm_rows(
    x: Array[T],
    residual: Array[T],
    weight: Array[T],
    bias: Array[T],
    out: Array[T],
    h: Array[T],
    eps: T,
    BLOCK: Const[int],
    CENTRED: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """h = x + residual, and out = the norm of each row of h. Launch a block for each."""
    row = ff.block_id()
    centre, offset, scale = row_statistics(x, residual, row, eps, BLOCK, CENTRED)
    for col in range(ff.thread_id(), x.shape[1], BLOCK):
        total = element(x, residual, row, col)
        value = (total - centre - offset) * scale
        if WEIGHTED:
            value *= weight[col]
        if BIASED:
            value += bias[col]
        h[row, col] = total
        out[row, col] = value


@ff.kernel(block="BLOCK")
def gated_norm_rows(
    x: Array[T],
    weight: Array[T],
    bias: Array[T],
    gate: Array[T],
    out: Array[T],
    eps: T,
    BLOCK: Const[int],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """out = (rms_norm(x) * weight + bias) * silu(gate). Launch a block for each row.

    The rows of x take those of weight and bias in turn.
    """
    row = ff.block_id()
    _, _, scale = row_statistics(x, None, row, eps, BLOCK, False)
    for col in range(ff.thread_id(), x.shape[1], BLOCK):
        value = x[row, col] * scale
        if WEIGHTED:
            value *= weight[row % weight.shape[0], col]
        if BIASED:
            value += bias[row % bias.shape[0], col]
        out[row, col] = value * (gate[row, col] / (1.0 + ff.exp(-gate[row, col])))


fused_add_rms_norm_f32 = add_norm_rows.specialize(T=f32, BLOCK=256, CENTRED=False, BIASED=False)
fused_add_layer_norm_f32 = add_norm_rows.specialize(T=f32, BLOCK=256, CENTRED=True)
rms_norm_gated_f32 = gated_norm_rows.specialize(T=f32, BLOCK=256)


def fused_add_rms_norm(
    x: Any, residual: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None
) -> tuple[Any, Any]:
    """`(rms_norm(h, weight, eps), h)`, where `h = x + residual`. `out` takes the first."""
    return _add_and_norm("fused_add_rms_norm", False, x, residual, weight, None, eps, out)


def fused_add_layer_norm(
    x: Any, residual: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Any]:
    """`(layer_norm(h, weight, bias, eps), h)`, where `h = x + residual`. `out` takes the first."""
    return _add_and_norm("fused_add_layer_norm", True, x, residual, weight, bias, eps, out)


def _add_and_norm(
    op: str, centred: bool, x: Any, residual: Any, weight: Any, bias: Any, eps: float, out: Any
) -> tuple[Any, Any]:
    call = ff.Operands(op, x=x, residual=residual, weight=weight, bias=bias, out=out)
    x, residual, weight, bias = call.arrays
    cols, eps = row_length(op, "x", x, FLOATS), epsilon(op, eps)
    check_array(op, "residual", residual, x.dtype, x.shape)
    vectors, flags = affine(op, weight, bias, x)
    result, h = call.output(x.shape, x.dtype, in_place=True), call.output(x.shape, x.dtype)
    if x.size:
        block, _ = choose_block(call.device, cols)
        arrays = as_rows(x), as_rows(residual), *vectors, as_rows(result), as_rows(h)
        add_norm_rows(*arrays, eps, block, centred, *flags, blocks=x.size // cols)
    results: tuple[Any, Any] = call.finish()
    return results


def rms_norm_gated(x: Any, weight: Any, bias: Any, gate: Any, eps: float = 1e-5, *, out: Any = None) -> Any:
    """`(rms_norm(x) * weight + bias) * silu(gate)`. Row r takes row `r % G` of a (G, C) weight and bias."""
    op = "rms_norm_gated"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, gate=gate, out=out)
    x, weight, bias, gate = call.arrays
    cols, eps = row_length(op, "x", x, FLOATS), epsilon(op, eps)
    check_gated(op, x, weight, bias, gate)
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        block, _ = choose_block(call.device, cols)
        matrices = [x if each is None else as_rows(each) for each in (x, weight, bias, gate, result)]
        gated_norm_rows(*matrices, eps, block, weight is not None, bias is not None, blocks=x.size // cols)
    return call.finish()


def check_gated(op: str, x: ff.DeviceArray, weight: Any, bias: Any, gate: ff.DeviceArray) -> None:
    check_array(op, "gate", gate, x.dtype, x.shape)
    name, first = ("weight", weight) if weight is not None else ("bias", bias)
    if first is None:
        return
    groups, cols = first.shape[:-1][:1], x.shape[-1]
    check_array(op, name, first, x.dtype, (*groups, cols))
    if groups and (not groups[0] or (x.size and x.size // cols % groups[0])):
        raise ValueError(f"{op}: the {groups[0]} rows of '{name}' must divide those of 'x', {x.shape[:-1]}")
    if bias is not None:
        check_array(op, "bias", bias, x.dtype, first.shape)
