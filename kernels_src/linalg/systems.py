"""Square systems of equations, and inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from ..arguments import check_dtype
from .checks import as_stack, check_square
from .lu import Factors, factored
from .panels import T
from .triangular import solve_in_place

__all__ = ["inv", "solve", "solve_triangular"]

# Takes stacks of the matrices and of their right-hand sides, and a contiguous one for the solutions.
Solver = Callable[[ff.DeviceArray, ff.DeviceArray, ff.DeviceArray], None]


@ff.kernel
def reorder_rows(b: Array[T], order: Array[i32], out: Array[T]) -> None:
    """out[m, i] = b[m, order[m, i]]. Launch a thread for each element of `out`."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    out[matrix, row, col] = b[matrix, order[matrix, row], col]


@ff.kernel
def reordered_identity(order: Array[i32], out: Array[T]) -> None:
    """`reorder_rows` of identity matrices. Launch a thread for each element of `out`."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    out[matrix, row, col] = 1.0 if order[matrix, row] == col else 0.0


reorder_rows_f32 = reorder_rows.specialize(T=f32)
reordered_identity_f32 = reordered_identity.specialize(T=f32)


def solve_each(op: str, call: Any, n: int, solver: Solver, name: str = "a") -> Any:
    """Finishes a call on matrices and on `b`: a vector, or matrices whose batch broadcasts with theirs."""
    a, b = call.arrays
    check_dtype(op, "b", b, (a.dtype,))
    is_vector = b.ndim == 1
    if b.ndim == 0 or b.shape[-1 if is_vector else -2] != n:
        raise ValueError(f"{op}: 'b' must have shape ({n},) or (..., {n}, columns), not {b.shape}")
    b = b[:, None] if is_vector else b
    if (batch := a.shape[:-2]) != b.shape[:-2]:
        try:
            batch = np.broadcast_shapes(batch, b.shape[:-2])
        except ValueError:
            batches = f"{batch} of '{name}' and {b.shape[:-2]} of 'b'"
            raise ValueError(f"{op}: the batches {batches} can't be broadcast together") from None
        b = ff.broadcast_to(b, (*batch, *b.shape[-2:]))
    x = call.output(b.shape[:-1] if is_vector else b.shape, a.dtype)
    if x.size and math.prod(a.shape[:-2]) == math.prod(batch):
        solver(as_stack(a), as_stack(b), as_stack(x[..., None] if is_vector else x))
    elif x.size:
        _solve_shared(a, b, x, solver)
    return call.finish()


def _solve_shared(a: ff.DeviceArray, b: ff.DeviceArray, x: ff.DeviceArray, solver: Solver) -> None:
    """Right-hand sides that share a matrix become its columns, so that it is factored once."""
    axes = b.ndim - 2
    extents = (1,) * (b.ndim - a.ndim) + a.shape[:-2]
    own, shared = (
        [axis for axis in range(axes) if (extents[axis] == 1) == wanted] for wanted in (False, True)
    )
    order, a = (*own, axes, *shared, axes + 1), as_stack(a)
    moved = b.transpose(order)
    columns = moved.reshape(len(a), b.shape[-2], -1)
    solved = ff.empty(columns.shape, b.dtype, b.device)
    solver(a, columns, solved)
    x.transpose(order)[...] = solved.reshape(moved.shape)


def _through(factors: Factors, x: ff.DeviceArray) -> None:
    solve_in_place(factors.lu, x, lower=True, unit=True)
    solve_in_place(factors.lu, x, lower=False, unit=False)


def _by_lu(a: ff.DeviceArray, b: ff.DeviceArray, x: ff.DeviceArray) -> None:
    factors = factored(a, strict=True)
    reorder_rows(b, factors.order, x, threads=x.shape)
    _through(factors, x)


def solve(a: Any, b: Any, *, out: Any = None) -> Any:
    """The `x` for which `a @ x` is `b`. As in NumPy, `b` is a vector only if it has one axis."""
    call = ff.Operands("solve", a=a, b=b, out=out)
    return solve_each("solve", call, check_square("solve", "a", call.arrays[0])[1], _by_lu)


def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False, *, out: Any = None
) -> Any:
    """`solve` for the upper or `lower` triangle of `a`, or if `trans` is 1 or "T" for its transpose."""
    op = "solve_triangular"
    if not isinstance(trans, int | str) or trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"{op}: 'trans' must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    is_flipped = trans not in (0, "N")

    def solver(a: ff.DeviceArray, b: ff.DeviceArray, x: ff.DeviceArray) -> None:
        x[...] = b
        solve_in_place(a.mT if is_flipped else a, x, bool(lower) != is_flipped, bool(unit_diagonal))

    call = ff.Operands(op, a=a, b=b, out=out)
    return solve_each(op, call, check_square(op, "a", call.arrays[0])[1], solver)


def inv(a: Any, *, out: Any = None) -> Any:
    """The inverse of each matrix."""
    call = ff.Operands("inv", a=a, out=out)
    (a,) = call.arrays
    check_square("inv", "a", a)
    x = as_stack(call.output(a.shape, a.dtype))
    if x.size:
        factors = factored(as_stack(a), strict=True)
        reordered_identity(factors.order, x, threads=x.shape)
        _through(factors, x)
    return call.finish()
