"""The condensed form of a distance matrix: the elements above its diagonal, row by row."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from ..reductions.calls import check_real

__all__ = ["squareform"]

T = TypeVar("T")


@ff.func
def condensed_index(i: Any, j: Any, points: i32) -> Any:
    """Where the pair i < j is. The product may need all 32 bits."""
    return i32(u32(i) * u32(2 * points - 3 - i) // 2 + u32(j - 1))


@ff.kernel
def to_square(condensed: Array[T], out: Array[T]) -> None:
    """The symmetric matrix, with a diagonal of zeros. Launch a thread for each of its elements."""
    i, j = ff.global_id(0), ff.global_id(1)
    out[i, j] = out.dtype(0) if i == j else condensed[condensed_index(min(i, j), max(i, j), len(out))]


@ff.kernel
def to_condensed(square: Array[T], out: Array[T], CHECKS: Const[bool]) -> None:
    """The elements above the diagonal. Launch a thread for each element of `square`."""
    i, j = ff.global_id(0), ff.global_id(1)
    if i < j:
        out[condensed_index(i, j, len(square))] = square[i, j]
    if CHECKS and i <= j and square[i, j] != (square[j, i] if i < j else square.dtype(0)):
        ff.fail(ValueError, "squareform: 'x' must be symmetric, with zeros on its diagonal")


to_square_f32 = to_square.specialize(T=f32)
to_condensed_f32 = to_condensed.specialize(T=f32, CHECKS=True)


def squareform(x: Any, *, checks: bool = True, out: Any = None) -> Any:
    """A condensed vector of distances as a square matrix, or the other way round."""
    call = ff.Operands("squareform", x=x, out=out)
    (x,) = call.arrays
    check_real("squareform", "x", x)
    if x.ndim == 1:
        points = (math.isqrt(8 * len(x) + 1) + 1) // 2
        if points * (points - 1) != 2 * len(x):
            raise ValueError(
                f"squareform: the length of 'x' must be n * (n - 1) / 2 for some n, not {len(x)}"
            )
        to_square(x, call.output((points, points), x.dtype), threads=(points, points))
    elif x.ndim == 2 and len(x) == x.shape[1]:
        result = call.output((len(x) * (len(x) - 1) // 2,), x.dtype)
        to_condensed(x, result, bool(checks), threads=x.shape)
    else:
        raise ValueError(f"squareform: 'x' must be a vector or a square matrix, not of shape {x.shape}")
    return call.finish()
