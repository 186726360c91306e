"""Diagonals, triangles and Kronecker products, of any type."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from ..arguments import check_dtype, integer
from ..elementwise.arithmetic import multiply
from ..reductions import totals
from ..shapes.checks import ANY, required
from ..shapes.layouts import MAX_AXES
from .checks import as_stack

__all__ = ["diag", "diagflat", "khatri_rao", "kron", "trace", "tril", "triu"]

T = TypeVar("T")


@ff.kernel
def keep_diagonals(x: Array[T], out: Array[T], first: i32, last: i32) -> None:
    """Zeros all diagonals of a stack but those from `first` to `last`. Launch a thread for each element."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    out[matrix, row, col] = x[matrix, row, col] if first <= col - row <= last else x.dtype(0)


keep_diagonals_f32 = keep_diagonals.specialize(T=f32)


def diagonal_of(a: ff.DeviceArray, k: int = 0) -> ff.DeviceArray:
    """A view of the diagonal that lies `k` above the main one, in each matrix."""
    corner = a[..., max(-k, 0) :, max(k, 0) :]
    (*batch, rows, cols), (*outer, down, across) = corner.shape, corner.strides
    length = min(rows, cols)
    shape, strides = (*batch, length), (*outer, down + across if length > 1 else a.itemsize)
    return ff.views.through(corner, ff.views.restride(ff.views.spec_of(corner), a.dtype, shape, strides))


def _matrices(op: str, name: str, array: ff.DeviceArray | None) -> ff.DeviceArray:
    array = required(op, name, array)
    if array.ndim < 2:
        raise ValueError(f"{op}: '{name}' must have at least two axes, not shape {array.shape}")
    return array


def trace(a: Any, offset: int = 0, *, out: Any = None) -> Any:
    """The sum of each matrix's diagonal, or of the one `offset` above it. Its type is that of `sum`."""
    call = ff.Operands("trace", a=a, out=out)
    diagonal = diagonal_of(_matrices("trace", "a", *call.arrays), integer("trace", "offset", offset, -ANY))
    total = totals.sum(diagonal, -1)
    call.output(total.shape, total.dtype)[...] = total
    return call.finish()


def diag(v: Any, k: int = 0, *, out: Any = None) -> Any:
    """The diagonal `k` above the main one of a matrix, or a matrix of zeros with a vector there."""
    call = ff.Operands("diag", v=v, out=out)
    v, k = required("diag", "v", *call.arrays), integer("diag", "k", k, -ANY)
    if v.ndim == 1:
        return _spread(call, v, k)
    if v.ndim != 2:
        raise ValueError(f"diag: 'v' must have one or two axes, not shape {v.shape}")
    diagonal = diagonal_of(v, k)
    call.output(diagonal.shape, v.dtype)[...] = diagonal
    return call.finish()


def diagflat(v: Any, k: int = 0, *, out: Any = None) -> Any:
    """A matrix of zeros, with the elements of `v` on the diagonal `k` above the main one."""
    call = ff.Operands("diagflat", v=v, out=out)
    return _spread(call, required("diagflat", "v", *call.arrays).ravel(), integer("diagflat", "k", k, -ANY))


def _spread(call: ff.Operands, v: ff.DeviceArray, k: int) -> Any:
    side = len(v) + abs(k)
    result = call.output((side, side), v.dtype)
    result.fill(0)
    diagonal_of(result, k)[...] = v
    return call.finish()


def triu(a: Any, k: int = 0, *, out: Any = None) -> Any:
    """Each matrix, with zeros below the diagonal that lies `k` above the main one."""
    return _keep("triu", a, integer("triu", "k", k, -ANY), ANY, out)


def tril(a: Any, k: int = 0, *, out: Any = None) -> Any:
    """Each matrix, with zeros above the diagonal that lies `k` above the main one."""
    return _keep("tril", a, -ANY, integer("tril", "k", k, -ANY), out)


def _keep(op: str, a: Any, first: int, last: int, out: Any) -> Any:
    call = ff.Operands(op, a=a, out=out)
    a = _matrices(op, "a", *call.arrays)
    result, a = as_stack(call.output(a.shape, a.dtype, in_place=True)), as_stack(a)
    first, last = (min(max(k, -a.shape[1]), a.shape[2]) for k in (first, last))
    parts = [(a.real, result.real), (a.imag, result.imag)] if a.dtype.kind == "c" else [(a, result)]
    for source, target in parts:
        keep_diagonals(source, target, first, last, threads=a.shape)
    return call.finish()


def _factors(op: str, call: ff.Operands) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    a, b = call.arrays
    check_dtype(op, "b", b, (required(op, "a", a).dtype,))
    return a, b


def kron(a: Any, b: Any, *, out: Any = None) -> Any:
    """The Kronecker product: blocks of `b`, each times an element of `a`."""
    call = ff.Operands("kron", a=a, b=b, out=out)
    a, b = _factors("kron", call)
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (rank - each.ndim) + each.shape for each in (a, b)), strict=True))
    result = call.output(tuple(map(math.prod, pairs)), a.dtype)
    # Each axis of the result is one of `a` and then one of `b`.
    axes = [axis for i, j in pairs for axis in ((i, 1), (1, j)) if axis != (1, 1)]
    if result.size:
        _multiply_across(a, b, result, axes)
    return call.finish()


def _multiply_across(a: Any, b: Any, result: Any, axes: list[tuple[int, int]]) -> None:
    """`axes` has the extents of `a` and `b` along each axis of the result."""
    if len(axes) <= MAX_AXES:
        left, right = a.reshape([i for i, _ in axes]), b.reshape([j for _, j in axes])
        multiply(left, right, out=result.reshape([i * j for i, j in axes]))
        return
    (in_a, in_b), *rest = axes
    a, b = a.reshape(in_a, -1), b.reshape(in_b, -1)
    for k, part in enumerate(result.reshape(in_a * in_b, -1)):
        _multiply_across(a[k % in_a], b[k % in_b], part, rest)


def khatri_rao(a: Any, b: Any, *, out: Any = None) -> Any:
    """The Kronecker product of each column of `a` with the same column of `b`."""
    call = ff.Operands("khatri_rao", a=a, b=b, out=out)
    a, b = _factors("khatri_rao", call)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        shapes = f"{a.shape} and {b.shape}"
        raise ValueError(f"khatri_rao: 'a' and 'b' must be matrices with as many columns, not {shapes}")
    result = call.output((len(a) * len(b), a.shape[1]), a.dtype)
    multiply(a[:, None], b, out=result.reshape(len(a), *b.shape))
    return call.finish()
