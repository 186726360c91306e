"""Kernels for complex Schur forms and their eigenvectors. Complex matrices are as in `complex_form`."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .checks import LinAlgError
from .complex_form import conjugate, direction, epsilon, get, inner, number, over, put, roots, size, times
from .magnitudes import inverse_of, unit_of

T = TypeVar("T")
# Balancing scales a row by at most this, or its reciprocal.
WIDEST = 2.0**30
HUGE = 2.0**127


@ff.kernel
def row_norms(a: Array[T], norms: Array[T], shift: T, is_strict: bool) -> None:
    """Raise `norms` to the infinity norms of `a - shift * I`. A thread for each row.

    One that is not finite is an error if `is_strict`, and else `HUGE`.
    """
    m, row = ff.global_id(0), ff.global_id(1)
    total = a.dtype(0)
    for col in range(a.shape[2]):
        total += abs(a[m, row, col] - (shift if row == col else 0))
    ff.atomic_max(norms, m, total if ff.isfinite(total) else HUGE)
    if is_strict and not ff.isfinite(total):
        ff.fail(LinAlgError, "linalg: the matrix holds NaN or infinity, or the work on it overflowed")


@ff.kernel
def to_complex(a: Array[T], result: Array[T]) -> None:
    """A thread for each element of `a`."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    put(result, m, row, col, number(a[m, row, col], 0))


@ff.kernel
def from_complex(a: Array[T], parts: Array[T]) -> None:
    """A thread for each element of `parts`, whose last axis is for the real part and any imaginary one."""
    m, row, col, part = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    parts[m, row, col, part] = a[m, 2 * row + part, 2 * col]


@ff.func
def put_turn(turns: Array[Any], m: i32, row: i32, u: Any, v: Any) -> None:
    """A unitary 2 by 2 block on the diagonal, whose first column is along (u, v)."""
    scale = inverse_of(unit_of(ff.fmax(size(u), size(v))))
    u, v = u * scale, v * scale
    length = ff.sqrt(ff.dot(u, u) + ff.dot(v, v))
    u, v = (number(turns.dtype(1), 0), v) if length == 0 else (u / length, v / length)
    put(turns, m, row, row, u)
    put(turns, m, row + 1, row, v)
    put(turns, m, row, row + 1, -conjugate(v))
    put(turns, m, row + 1, row + 1, conjugate(u))


@ff.kernel
def split_blocks(t: Array[T], turns: Array[T], values: Array[T]) -> None:
    """A real Schur form's eigenvalues, and in zeroed `turns` what makes it triangular. A thread a row."""
    m, row, last = ff.global_id(0), ff.global_id(1), t.shape[1] - 1
    follows = row > 0 and t[m, row, row - 1] != 0
    leads = row < last and t[m, row + 1, row] != 0
    is_wrong = follows and leads
    for col in range(row - 1):
        is_wrong |= t[m, row, col] != 0
    if is_wrong:
        ff.fail(ValueError, "rsf2csf: 't' must be upper triangular, but for 2 by 2 blocks on its diagonal")
    elif leads:
        a, c, d = t[m, row, row], t[m, row + 1, row], t[m, row + 1, row + 1]
        x, y = roots(a, t[m, row, row + 1], c, d)
        put_turn(turns, m, row, number(x, y), number(c, 0))
        values[m, row, 0], values[m, row, 1] = d + x, y
        values[m, row + 1, 0], values[m, row + 1, 1] = a - x, 0 - y
    elif not follows:
        put(turns, m, row, row, number(t.dtype(1), 0))
        values[m, row, 0], values[m, row, 1] = t[m, row, row], 0


@ff.kernel
def times_turns(a: Array[T], turns: Array[T], result: Array[T]) -> None:
    """`a @ turns`, where `turns` has only 2 by 2 complex blocks on its diagonal. A thread for each real."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    total = a.dtype(0)
    for k in range(max(col - 3, 0), min(col + 4, a.shape[2])):
        total += a[m, row, k] * turns[m, k, col]
    result[m, row, col] = total


@ff.kernel
def set_triangle(t: Array[T], values: Array[T]) -> None:
    """Put `values` on the diagonal, and zeros below it. A thread for each complex element."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    if row >= col:
        value = number(values[m, row, 0], values[m, row, 1])
        put(t, m, row, col, value if row == col else number(t.dtype(0), 0))


@ff.kernel
def balance_step(a: Array[T], scales: Array[T], better: Array[T], moved: Array[i32]) -> None:
    """Bring each row's sum nearer its column's. All move at once, so each goes half way. A thread a row."""
    m, row = ff.global_id(0), ff.global_id(1)
    own, across, down = scales[m, row], a.dtype(0), a.dtype(0)
    for k in range(a.shape[2]):
        ratio = scales[m, k] / own
        across, down = across + abs(a[m, row, k]) * ratio, down + abs(a[m, k, row]) / ratio
    wanted = own
    if ff.fmin(across, down) > 0 and ff.fmax(across, down) > 2 * ff.fmin(across, down):
        wanted = ff.clamp(own * ff.sqrt(ff.sqrt(across) / ff.sqrt(down)), 1 / WIDEST, WIDEST)
    better[m, row] = wanted
    if wanted != own:
        ff.atomic_max(moved, 0, 1)


@ff.kernel
def balance(a: Array[T], scales: Array[T], result: Array[T]) -> None:
    """A similarity by powers of two, so with no rounding. A thread for each element."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    result[m, row, col] = a[m, row, col] * (unit_of(scales[m, col]) * inverse_of(unit_of(scales[m, row])))


@ff.kernel
def vectors_diagonal(t: Array[T], x: Array[T], offset: i32) -> None:
    """One diagonal of a triangle's eigenvectors, given those below. A thread for each of its elements."""
    m, row = ff.global_id(0), ff.global_id(1)
    col, value = row + offset, number(t.dtype(1), 0)
    if offset > 0:
        eigenvalue, total = get(t, m, col, col), inner(t, x, m, row, col, row + 1, col + 1)
        gap, least = eigenvalue - get(t, m, row, row), epsilon(t) * size(eigenvalue)
        gap = gap if size(gap) > least else number(least, 0)
        if size(total) > size(gap):
            # Shrink the column instead of growing it, as a Jordan block's would overflow.
            shrink = size(gap) / size(total)
            for k in range(row + 1, col + 1):
                put(x, m, k, col, get(x, m, k, col) * shrink)
            gap = direction(gap) * (size(total) / size(direction(gap)))
        value = total if size(total) == 0 else over(total, gap)
    put(x, m, row, col, value)


@ff.kernel
def finish_vectors(v: Array[T], scales: Array[T], values: Array[T], vectors: Array[T]) -> None:
    """Undo `balance`, and give each vector a length of 1 and a real largest element. A thread a vector."""
    m, col, n = ff.global_id(0), ff.global_id(1), values.shape[1]
    # A real matrix's vectors are real, or come in conjugate pairs.
    sign = ff.sign(values[m, col, 1])
    source = col - 1 if sign < 0 and col > 0 else col
    largest, peak = number(v.dtype(0), 0), 0
    for row in range(n):
        z = get(v, m, row, source) * unit_of(scales[m, row])
        largest, peak = (z, row) if ff.dot(z, z) > ff.dot(largest, largest) else (largest, peak)
    total = v.dtype(0)
    factor = over(number(v.dtype(1), 0), largest)
    for row in range(n):
        z = times(get(v, m, row, source) * unit_of(scales[m, row]), factor)
        z.y = 0 if row == peak or sign == 0 else z.y * sign
        vectors[m, row, col, 0], vectors[m, row, col, 1] = z
        total += ff.dot(z, z)
    for row in range(n):
        vectors[m, row, col, 0] /= ff.sqrt(total)
        vectors[m, row, col, 1] /= ff.sqrt(total)


row_norms_f32 = row_norms.specialize(T=f32)
to_complex_f32 = to_complex.specialize(T=f32)
from_complex_f32 = from_complex.specialize(T=f32)
split_blocks_f32 = split_blocks.specialize(T=f32)
times_turns_f32 = times_turns.specialize(T=f32)
set_triangle_f32 = set_triangle.specialize(T=f32)
balance_step_f32 = balance_step.specialize(T=f32)
balance_f32 = balance.specialize(T=f32)
vectors_diagonal_f32 = vectors_diagonal.specialize(T=f32)
finish_vectors_f32 = finish_vectors.specialize(T=f32)
