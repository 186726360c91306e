"""Kernels for functions of matrices. Complex matrices are as in `complex_form`.

The recurrences fill a triangle one diagonal at a launch, `offset` from the main one, with a thread for each
element.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .checks import LinAlgError
from .complex_form import epsilon, get, inner, number, over, put, size, times
from .magnitudes import inverse_of, unit_of

T = TypeVar("T")
# Series are summed for matrices of at most this norm.
RADIUS = 1 / 8


@ff.kernel
def scale_and_shift(a: Array[T], result: Array[T], scale: T, shift: T) -> None:
    """`scale * a + shift * I`. A thread for each element."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    result[m, row, col] = scale * a[m, row, col] + (shift if row == col else 0)


@ff.kernel
def halve(a: Array[T], norms: Array[T], result: Array[T]) -> None:
    """Halve each matrix until its norm is below `RADIUS`. A thread for each element."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    result[m, row, col] = a[m, row, col] * inverse_of(unit_of(ff.fmax(norms[m], RADIUS / 2))) * (RADIUS / 2)


@ff.kernel
def square_step(
    rest: Array[T], square: Array[T], ones: Array[T], new_ones: Array[T], norms: Array[T], least: T
) -> None:
    """Square `diag(ones) + rest` into `diag(new_ones) + square`, where `square` starts as `rest @ rest`.

    A 1 stays apart until its element decays or the last step comes, so neither small changes nor small
    results round away. Matrices with a norm below `least` are finished. A thread for each element.
    """
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    value, one = rest[m, row, col], ones[m, row]
    if norms[m] >= least:
        value = square[m, row, col] + (one + ones[m, col]) * value
    if row == col:
        joins = value < -0.5 or norms[m] < least
        value, new_ones[m, row] = (value + one, rest.dtype(0)) if joins else (value, one)
    square[m, row, col] = value


@ff.func
def square_root(z: Any) -> Any:
    larger = ff.sqrt(abs(z.x) / 2 + ff.hypot(z.x, z.y) / 2)
    smaller = abs(z.y) / (2 * larger) if larger > 0 else 0
    re, im = (smaller, larger) if z.x < 0 else (larger, smaller)
    return number(re, -im if z.y < 0 else im)


@ff.kernel
def root_diagonal(t: Array[T], norms: Array[T], root: Array[T], offset: i32) -> None:
    """Solves `root @ root = t`. `norms` sets what counts as 0 between two eigenvalues of 0."""
    m, row = ff.global_id(0), ff.global_id(1)
    col = row + offset
    if offset == 0:
        value = square_root(get(t, m, row, row))
    else:
        value = get(t, m, row, col) - inner(root, root, m, row, col, row + 1, col)
        divisor = get(root, m, row, row) + get(root, m, col, col)
        if size(divisor) == 0 and size(value) > epsilon(t) * norms[m]:
            ff.fail(LinAlgError, "sqrtm: the matrix is singular, and has no principal square root")
        value = divisor if size(divisor) == 0 else over(value, divisor)
    put(root, m, row, col, value)


@ff.kernel
def log_values(values: Array[T], logs: Array[T], roots: Array[T], exponent: T) -> None:
    """The logarithms, and `values ** exponent - 1` with no cancellation. A thread for each number."""
    m, row = ff.global_id(0), ff.global_id(1)
    re, im = values[m, row, 0], values[m, row, 1]
    x, y = ff.log(ff.hypot(re, im)), ff.atan2(abs(im), re) * (-1 if im < 0 else 1)
    logs[m, row, 0], logs[m, row, 1] = x, y
    x, y = x * exponent, y * exponent
    roots[m, row, 0] = ff.expm1(x) * ff.cos(y) - 2 * ff.sin(y / 2) ** 2
    roots[m, row, 1] = ff.exp(x) * ff.sin(y)


@ff.func
def commuting(t: Array[Any], f: Array[Any], source: i32, m: i32, row: i32, col: i32) -> Any:
    """The element of `f[m]` with which it commutes with `t[source]`: Parlett's recurrence."""
    gap = get(t, source, row, row) - get(t, source, col, col)
    # In units of the gap, or the products of a tiny matrix would vanish before the division.
    scale = inverse_of(unit_of(size(gap)))
    total = times(get(t, source, row, col) * scale, get(f, m, row, row) - get(f, m, col, col))
    for k in range(row + 1, col):
        total += times(get(f, m, row, k), get(t, source, k, col) * scale)
        total -= times(get(t, source, row, k) * scale, get(f, m, k, col))
    return over(total, gap * scale)


@ff.kernel
def sign_diagonal(t: Array[T], norms: Array[T], sign: Array[T], offset: i32) -> None:
    """Between eigenvalues of one sign, which may be equal, it solves `sign @ sign = I` instead."""
    m, row = ff.global_id(0), ff.global_id(1)
    col = row + offset
    own = ff.sign(get(t, m, row, row).x)
    if abs(get(t, m, row, row).x) <= 4 * epsilon(t) * norms[m]:
        ff.fail(LinAlgError, "signm: the matrix has an eigenvalue within rounding of the imaginary axis")
    if offset == 0:
        value = number(own, 0)
    elif own == ff.sign(get(t, m, col, col).x):
        value = inner(sign, sign, m, row, col, row + 1, col) * (-own / 2)
    else:
        value = commuting(t, sign, m, m, row, col)
    put(sign, m, row, col, value)


scale_and_shift_f32 = scale_and_shift.specialize(T=f32)
halve_f32 = halve.specialize(T=f32)
square_step_f32 = square_step.specialize(T=f32)
root_diagonal_f32 = root_diagonal.specialize(T=f32)
log_values_f32 = log_values.specialize(T=f32)
sign_diagonal_f32 = sign_diagonal.specialize(T=f32)
