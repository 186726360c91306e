"""Complex numbers of either precision, and complex matrices in a real form.

A number is a vector of its two parts. In a matrix, x + iy is the block [[x, -y], [y, x]]. So `matmul`
multiplies such matrices, `.mT` is the adjoint, and a real algorithm for a matrix function suits them too.
"""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, f64, i32

from .magnitudes import inverse_of, unit_of


@ff.func
def epsilon(like: Array[Any]) -> Any:
    return like.dtype(2.0**-52 if like.dtype is f64 else 2.0**-23)


@ff.func
def number(re: Any, im: Any) -> Any:
    return ff.vector(type(re), 2)(re, im)


@ff.func
def conjugate(z: Any) -> Any:
    return number(z.x, -z.y)


@ff.func
def times(a: Any, b: Any) -> Any:
    return number(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


@ff.func
def size(z: Any) -> Any:
    """The larger part's magnitude."""
    return ff.fmax(abs(z.x), abs(z.y))


@ff.func
def over(a: Any, b: Any) -> Any:
    scale = inverse_of(unit_of(size(b)))
    scaled = b * scale
    return times(a * scale, conjugate(scaled)) / ff.dot(scaled, scaled)


@ff.func
def direction(z: Any) -> Any:
    """`z / abs(z)`, or 1 for 0."""
    scaled = z * inverse_of(unit_of(size(z)))
    length = ff.sqrt(ff.dot(scaled, scaled))
    near = number(type(length)(1), 0) if length == 0 else scaled / length
    # A root near 1 rounds down more often than up, and thousands of rotations would add that bias up.
    larger, smaller = size(near), ff.fmin(abs(near.x), abs(near.y))
    return near + near * (((1 - larger) * (1 + larger) - smaller * smaller) / 2)


@ff.func
def roots(a: Any, b: Any, c: Any, d: Any) -> Any:
    """x and y, where the eigenvalues of [[a, b], [c, d]] are d + x + iy and a - x - iy, the nearer to d."""
    half = (a - d) / 2
    unit = unit_of(ff.fmax(abs(half), ff.fmax(abs(b), abs(c))))
    scale = inverse_of(unit)
    square = (half * scale) * (half * scale) + (b * scale) * (c * scale)
    root = ff.sqrt(abs(square)) * unit
    return (half, root) if square < 0 else (half + ff.copysign(root, half), type(root)(0))


@ff.func
def get(matrices: Array[Any], m: i32, row: i32, col: i32) -> Any:
    return number(matrices[m, 2 * row, 2 * col], matrices[m, 2 * row + 1, 2 * col])


@ff.func
def put(matrices: Array[Any], m: i32, row: i32, col: i32, z: Any) -> None:
    matrices[m, 2 * row, 2 * col], matrices[m, 2 * row, 2 * col + 1] = z.x, -z.y
    matrices[m, 2 * row + 1, 2 * col], matrices[m, 2 * row + 1, 2 * col + 1] = z.y, z.x


@ff.func
def inner(left: Array[Any], right: Array[Any], m: i32, row: i32, col: i32, start: i32, stop: i32) -> Any:
    """The terms from `start` to `stop` of an element of `left @ right`."""
    total = number(left.dtype(0), 0)
    for k in range(start, stop):
        total += times(get(left, m, row, k), get(right, m, k, col))
    return total
