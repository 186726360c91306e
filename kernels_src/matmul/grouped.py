"""Products in which each run of rows has its own weights, as in a mixture of experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, dtypes
from ..indexing.indices import usable
from . import kernels
from .plans import Operand, Shape, given_or_unread, specialized
from .runs import run_products, sum_runs
from .tilings import Problem, Tiling, choose, count

__all__ = ["grouped_gemm_m", "grouped_gemm_m_backward", "grouped_linear_m", "grouped_linear_m_backward"]

_OFFSETS = dtypes(ff.i32, ff.u32, ff.i64)


def grouped_gemm_m(x: Any, weight: Any, offsets: Any, *, out: Any = None) -> Any:
    """Rows `offsets[e]` to `offsets[e + 1]` of `x`, times `weight[e].T`, for each `e`."""
    op = "grouped_gemm_m"
    return _grouped(op, ff.Operands(op, x=x, weight=weight, bias=None, offsets=offsets, out=out), False)


def grouped_linear_m(x: Any, weight: Any, bias: Any, offsets: Any, *, out: Any = None) -> Any:
    """As `grouped_gemm_m`, plus `bias[e]`."""
    op = "grouped_linear_m"
    return _grouped(op, ff.Operands(op, x=x, weight=weight, bias=bias, offsets=offsets, out=out), True)


def grouped_gemm_m_backward(dy: Any, x: Any, weight: Any, offsets: Any) -> Any:
    """The gradients of `x` and `weight`. That of a group with no rows is zero."""
    op = "grouped_gemm_m_backward"
    return _gradients(op, ff.Operands(op, x=x, weight=weight, bias=None, offsets=offsets, dy=dy), False)


def grouped_linear_m_backward(dy: Any, x: Any, weight: Any, bias: Any, offsets: Any) -> Any:
    """The gradients of `x`, `weight` and `bias`."""
    op = "grouped_linear_m_backward"
    return _gradients(op, ff.Operands(op, x=x, weight=weight, bias=bias, offsets=offsets, dy=dy), True)


def _check(op: str, x: Any, weight: Any, bias: Any, offsets: Any, has_bias: bool) -> None:
    check_dtype(op, "x", x, FLOATS)
    check_dtype(op, "weight", weight, (x.dtype,))
    check_dtype(op, "offsets", offsets, _OFFSETS)
    if x.ndim != 2 or weight.ndim != 3 or weight.shape[2] != x.shape[1]:
        wanted = "(rows, inputs) and (groups, outputs, inputs)"
        raise ValueError(
            f"{op}: 'x' and 'weight' must have shapes {wanted}, not {x.shape} and {weight.shape}"
        )
    check_array(op, "offsets", offsets, offsets.dtype, (len(weight) + 1,))
    if has_bias:
        check_array(op, "bias", bias, x.dtype, weight.shape[:2])


def _grouped(op: str, call: ff.Operands, has_bias: bool) -> Any:
    x, weight, bias, offsets = call.arrays
    _check(op, x, weight, bias, offsets, has_bias)
    result = call.output((len(x), weight.shape[1]), x.dtype)
    _multiply(call, x, weight, bias, usable(op, "offsets", offsets), result)
    return call.finish()


def _gradients(op: str, call: ff.Operands, has_bias: bool) -> Any:
    x, weight, bias, offsets, dy = call.arrays
    _check(op, x, weight, bias, offsets, has_bias)
    groups, outputs, inputs = weight.shape
    check_array(op, "dy", dy, x.dtype, (len(x), outputs))
    offsets = usable(op, "offsets", offsets)
    _multiply(call, dy, weight.mT, None, offsets, call.output(x.shape, x.dtype))
    is_aligned = all(Operand(each.shape, each.strides, x.itemsize, False).is_aligned for each in (dy, x))
    usual = count(len(x), max(groups, 1))
    kernel, tiling = _run_products(
        call.device, Problem(groups, outputs, inputs, usual, x.itemsize, True, is_aligned, False)
    )
    blocks = groups, count(outputs, tiling.rows), count(inputs, tiling.cols)
    kernel(dy, x, offsets, call.output(weight.shape, x.dtype), blocks=blocks)
    if has_bias:
        sum_runs(call, dy, None, offsets, call.output(bias.shape, x.dtype))
    return call.finish()


@functools.lru_cache(maxsize=1024)
def _run_products(device: Any, problem: Problem) -> tuple[ff.Kernel, Tiling]:
    tiling, _ = choose(device, problem)
    return specialized(run_products, **tiling.constants), tiling


def _multiply(call: ff.Operands, x: Any, weight: Any, bias: Any, offsets: Any, out: ff.DeviceArray) -> None:
    layouts = (x.shape, x.strides), (weight.shape, weight.strides)
    launch = _plan(call.device, x.itemsize, *layouts, bias is not None)
    launch(call, x, weight, given_or_unread(call, bias, x), offsets, out)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: Any, itemsize: int, x_layout: tuple[Shape, Shape], w_layout: tuple[Shape, Shape], has_bias: bool
) -> Callable[..., None]:
    a, b = Operand(*x_layout, itemsize, False), Operand(*w_layout, itemsize, True)
    (rows, depth), (groups, cols, _) = a.shape, b.shape
    # The sizes of the groups are on the device, so tiles are chosen for even ones.
    used = max(1, min(groups, rows))
    usual = count(rows, used)
    for each, reuse in (a, cols), (b, usual):
        each.orient()
        each.align(device, reuse)
    is_aligned = a.is_aligned and b.is_aligned
    tiling, _ = choose(device, Problem(used, usual, cols, depth, itemsize, True, is_aligned, can_split=False))
    # Each group may end in a ragged tile.
    down = used + max(0, rows - used) // tiling.rows
    find_tiles = specialized(kernels.group_tiles, HEIGHT=tiling.rows)
    flips = a.is_flipped, b.is_flipped
    multiply = specialized(kernels.grouped_product, **tiling.constants, FLIPS=flips, BIAS=has_bias)

    def launch(call: ff.Operands, x: Any, weight: Any, bias: Any, offsets: Any, out: Any) -> None:
        table = call.empty((down, 3), ff.i32)
        find_tiles(offsets, table, rows, threads=down)
        for step in a.steps:
            x = step(x)
        for step in b.steps:
            weight = step(weight)
        multiply(x, weight, bias, table, out, blocks=down * count(cols, tiling.cols))

    return launch
