"""What follows from the SVD: ranks, pseudo-inverses, least squares and the polar decomposition."""

from __future__ import annotations

import numbers
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from ..arguments import check_dtype
from ..matmul.products import matmul
from ..reductions.totals import add
from .checks import LinAlgError, as_stack, check_matrices
from .spectra import decompose, singular_values

T = TypeVar("T", bound=float)


@ff.kernel
def count_above(values: Array[T], ranks: Array[i32], absolute: T, relative: T) -> None:
    """How many of each row's singular values pass both limits. A thread for each row."""
    matrix, rank = ff.global_id(), 0
    for k in range(values.shape[1]):
        rank += i32(values[matrix, k] > ff.fmax(absolute, values[matrix, 0] * relative))
    ranks[matrix] = rank


@ff.kernel
def divide_rows(rows: Array[T], values: Array[T], ranks: Array[i32]) -> None:
    """Divide each row by its singular value, or clear it if that is past the rank."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    element, value = rows[matrix, row, col], values[matrix, row]
    if not ff.isfinite(element):
        ff.fail(LinAlgError, "lstsq: 'b' holds NaN or infinity, or its norm overflows")
    rows[matrix, row, col] = element / value if row < ranks[matrix] else 0


@ff.elementwise
def times_root(x: Any, value: Any) -> Any:
    return x * ff.sqrt(value)


@ff.func
def squared_gap(x: Any, y: Any) -> Any:
    return (x - y) * (x - y)


squared_error = ff.reduction(add, map=squared_gap, identity=0, commutative=True, name="lstsq")

count_above_f32 = count_above.specialize(T=f32)
divide_rows_f32 = divide_rows.specialize(T=f32)
times_root_f32 = times_root.kernel(f32, f32)
squared_error_f32 = squared_error.kernel(f32, f32)


def matrix_rank(a: Any, tol: float | None = None) -> Any:
    """How many singular values are above `tol`: by default, the greatest times `max(m, n) * eps`."""
    call = ff.Operands("matrix_rank", a=a)
    (a,) = call.arrays
    if a is not None and a.ndim < 2:
        a = a.reshape(a.size, 1)
    batch, _, _ = check_matrices("matrix_rank", "a", a)
    limit = _cutoff("matrix_rank", "tol", tol, a)
    limits = (0.0, limit) if tol is None else (limit, 0.0)
    ranks = call.output(batch, i32).reshape(-1)
    count_above(as_stack(singular_values(call, a), 1), ranks, *limits, threads=len(ranks))
    return call.finish()


def pinv(a: Any, rcond: float | None = None, *, out: Any = None) -> Any:
    """The pseudo-inverse, with singular values of up to `rcond` times the greatest taken for zero."""
    call = ff.Operands("pinv", a=a, out=out)
    (a,) = call.arrays
    check_matrices("pinv", "a", a)
    rcond, result = _cutoff("pinv", "rcond", rcond, a), call.output(a.mT.shape, a.dtype)
    u, values, vh = decompose(call, a)
    solve_factored(call, values, vh, u.mT.copy(), rcond, result)
    return call.finish()


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Any, Any, Any, Any]:
    """The shortest `x` that minimises `a @ x - b`, its squared errors, the rank and the singular values."""
    call = ff.Operands("lstsq", a=a, b=b)
    a, b = call.arrays
    batch, m, n = check_matrices("lstsq", "a", a)
    check_dtype("lstsq", "b", b, (a.dtype,))
    rcond, columns = _cutoff("lstsq", "rcond", rcond, a), b[:, None] if b.ndim == 1 else b
    if columns.shape[:-1] not in ((m,), (*batch, m)):
        raise ValueError(f"lstsq: 'b' must have {m} rows, and the batch axes of 'a' or none, not {b.shape}")
    count = columns.shape[-1]
    x = call.output((*batch, n) if b.ndim == 1 else (*batch, n, count), a.dtype).reshape(*batch, n, count)
    u, values, vh = decompose(call, a)
    ranks = solve_factored(call, values, vh, matmul(u.mT, columns), rcond, x)
    # As in NumPy, there are errors only for tall matrices of full rank.
    if m > n and all(rank == n for rank in ranks.tolist()):
        squared_error(matmul(a, x), columns, axis=-2, out=call.output((*batch, count), a.dtype))
    else:
        call.output((0,), a.dtype)
    call.output(batch, i32)[...] = ranks.reshape(batch)
    call.output(values.shape, a.dtype)[...] = values
    return tuple(call.finish())


def polar(a: Any, side: str = "right") -> tuple[Any, Any]:
    """Orthonormal `u` and positive semidefinite `p`, where `a` is `u @ p`, or for "left" `p @ u`."""
    call = ff.Operands("polar", a=a)
    (a,) = call.arrays
    batch, m, n = check_matrices("polar", "a", a)
    if side not in ("left", "right"):
        raise ValueError(f"polar: 'side' must be 'left' or 'right', not {side!r}")
    u, values, vh = decompose(call, a)
    matmul(u, vh, out=call.output(a.shape, a.dtype))
    rows, size = (vh, n) if side == "right" else (u.mT, m)
    # A product of two equal factors is symmetric to the last bit.
    root = times_root(rows, values[..., None])
    matmul(root.mT, root, out=call.output((*batch, size, size), a.dtype))
    return tuple(call.finish())


def solve_factored(call: ff.Operands, values: Any, vh: Any, projected: Any, rcond: float, x: Any) -> Any:
    """Set `x` from `projected`, which is `u.mT @ b`, contiguous, and is overwritten. Gives the flat ranks."""
    values, rows = as_stack(values, 1), as_stack(projected)
    ranks = call.empty((len(values),), i32)
    count_above(values, ranks, 0.0, rcond, threads=len(ranks))
    divide_rows(rows, values, ranks, threads=rows.shape)
    matmul(vh.mT, projected, out=x)
    return ranks


def _cutoff(op: str, name: str, value: Any, a: ff.DeviceArray) -> float:
    if value is None:
        return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: '{name}' must be a number, not {type(value).__name__}")
    if not float(value) >= 0:
        raise ValueError(f"{op}: '{name}' must be at least 0, not {value}")
    return float(value)
