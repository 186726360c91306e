"""Kernels that take any function of a triangle's clusters of eigenvalues, from its values on a circle.

A cluster's label is the row where its first member was. Once they are sorted, each cluster is a block on the
diagonal. Stacks of results hold twice as many matrices as the triangles: the second half is a sample of the
error in the first, and goes through the same linear steps.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .complex_form import epsilon, get, number, put, size, times
from .function_kernels import commuting
from .triangular_kernels import HUGE, put_turn

T = TypeVar("T")
CIRCLES, POINTS = 32, 64
# The last frequencies on a circle show whether the function is analytic inside it. The rest are the series.
TERMS = POINTS - 4


@ff.func
def number_at(numbers: Array[Any], index: Any) -> Any:
    return number(numbers[(*index, 0)], numbers[(*index, 1)])


@ff.func
def root_of_unity(like: Array[Any], k: i32) -> Any:
    angle = like.dtype((k + POINTS // 2) % POINTS - POINTS // 2) * (2 * math.pi / POINTS)
    return number(ff.cos(angle), ff.sin(angle))


@ff.func
def radius_of(norm: Any, circle: i32) -> Any:
    return norm * ff.exp2(type(norm)(2 - circle) / 2)


@ff.kernel
def link_values(values: Array[T], norms: Array[T], labels: Array[i32], linked: Array[i32], reach: T) -> None:
    """Give each eigenvalue the least label within `reach` times the norm. A thread for each."""
    m, row = ff.global_id(0), ff.global_id(1)
    label = labels[m, row]
    for k in range(labels.shape[1]):
        gap = size(number_at(values, (m, k)) - number_at(values, (m, row)))
        label = min(label, labels[m, k]) if gap <= reach * norms[m] else label
    linked[m, row] = label


@ff.kernel
def swap_values(t: Array[T], turns: Array[T], values: Array[T], labels: Array[i32], parity: i32) -> None:
    """A round of odd-even sorting, whose rotations go into zeroed `turns`. (matrices, n // 2 + 1) threads."""
    m, row, n = ff.global_id(0), 2 * ff.global_id(1) - parity, labels.shape[1]
    if row >= 0 and row + 1 < n and labels[m, row] > labels[m, row + 1]:
        first, second = get(t, m, row, row), get(t, m, row + 1, row + 1)
        put_turn(turns, m, row, get(t, m, row, row + 1), second - first)
        values[m, row, 0], values[m, row, 1] = second
        values[m, row + 1, 0], values[m, row + 1, 1] = first
        labels[m, row], labels[m, row + 1] = labels[m, row + 1], labels[m, row]
    else:
        for k in range(max(row, 0), min(row + 2, n)):
            put(turns, m, k, k, number(t.dtype(1), 0))


@ff.kernel
def measure_clusters(t: Array[T], labels: Array[i32], centres: Array[T], extents: Array[T]) -> None:
    """For each eigenvalue, its cluster's mean. `extents` gets its count, its spread, and its block's norm.

    The last two are about the mean. A thread for each eigenvalue.
    """
    m, row, n = ff.global_id(0), ff.global_id(1), labels.shape[1]
    first, count = n, 0
    for k in range(n):
        first, count = (min(first, k), count + 1) if labels[m, k] == labels[m, row] else (first, count)
    start, total = get(t, m, first, first), number(t.dtype(0), 0)
    for k in range(first, first + count):
        total += get(t, m, k, k) - start
    centre = start + total / t.dtype(count)
    spread, above = t.dtype(0), t.dtype(0)
    for k in range(first, first + count):
        gap = get(t, m, k, k) - centre
        spread = ff.fmax(spread, ff.hypot(gap.x, gap.y))
    for k in range(row + 1, first + count):
        above += 1.5 * size(get(t, m, row, k))
    centres[m, row, 0], centres[m, row, 1] = centre
    extents[m, row, 0], extents[m, row, 1] = t.dtype(count), spread
    for k in range(first, first + count):
        ff.atomic_max(extents, (m, k, 2), spread + above)


@ff.kernel
def draw_circles(centres: Array[T], extents: Array[T], points: Array[T]) -> None:
    """A thread for each point: (matrices, n, `CIRCLES`, `POINTS`)."""
    m, row, circle, k = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    point = number_at(centres, (m, row)) + root_of_unity(points, k) * radius_of(extents[m, row, 2], circle)
    points[m, row, circle, k, 0], points[m, row, circle, k, 1] = point


@ff.func
def frequency(samples: Array[Any], circle: Any, middle: Any, k: i32) -> Any:
    total = number(samples.dtype(0), 0)
    for point in range(POINTS):
        total += times(number_at(samples, (*circle, point)) - middle, root_of_unity(samples, -k * point))
    return total / POINTS


@ff.kernel
def rate_circles(
    centres: Array[T], extents: Array[T], middles: Array[T], samples: Array[T], ratings: Array[T]
) -> None:
    """Each circle's cost, and the error of its coefficients. A thread for each circle."""
    m, row, circle = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    count, spread, norm = extents[m, row, 0], extents[m, row, 1], extents[m, row, 2]
    cost, error = ratings.dtype(0), ratings.dtype(0)
    if norm > 0:
        middle, radius = number_at(middles, (m, row)), radius_of(norm, circle)
        change, tail, is_finite = ratings.dtype(0), ratings.dtype(0), True
        for k in range(POINTS):
            gap = number_at(samples, (m, row, circle, k)) - middle
            change, is_finite = ff.fmax(change, size(gap)), is_finite & ff.isfinite(gap.x + gap.y)
        for k in range(TERMS, POINTS):
            tail = ff.fmax(tail, size(frequency(samples, (m, row, circle), middle, k)))
        # Both the function's values and the points are rounded.
        rounding = epsilon(ratings) * (
            size(middle) + change * (1 + size(number_at(centres, (m, row))) / radius)
        )
        error = ff.fmax(tail, rounding / 8)
        growth = ff.fmin(count - 1, TERMS) * ff.log2(ff.fmax(norm / radius, 1))
        growth += TERMS * ff.log2(ff.fmax(spread / radius, 1))
        cost = ff.log2(ff.fmax(error, 1 / HUGE)) + growth + (0 if tail <= 4 * rounding else 1e4)
        cost = cost if is_finite else HUGE
    ratings[m, row, circle, 0], ratings[m, row, circle, 1] = cost, error


@ff.func
def noise(like: Array[Any], row: i32, k: i32) -> Any:
    """A number of magnitude 1 that follows no pattern of the matrix."""
    angle = like.dtype((row % 1009 * (row % 1009) * 389 + k * k * 97 + row % 1009 * k) % 1009)
    return number(ff.cos(angle), ff.sin(angle))


@ff.kernel
def series_terms(
    extents: Array[T],
    middles: Array[T],
    samples: Array[T],
    ratings: Array[T],
    terms: Array[T],
    radii: Array[T],
) -> None:
    """Taylor coefficients in units of the best circle's radius. (matrices, n, `TERMS`) threads, or 1 term."""
    m, row, k = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    middle, norm, best = number_at(middles, (m, row)), extents[m, row, 2], 0
    for circle in range(ratings.shape[2]):
        best = circle if ratings[m, row, circle, 0] < ratings[m, row, best, 0] else best
    value, error = middle, epsilon(terms) * size(middle)
    if k == 0:
        radii[m, row] = radius_of(norm, best)
    elif norm > 0:
        value, error = frequency(samples, (m, row, best), middle, k), ratings[m, row, best, 1]
    else:
        value, error = number(terms.dtype(0), 0), terms.dtype(0)
    terms[m, row, k, 0], terms[m, row, k, 1] = value
    terms[m + len(radii), row, k, 0], terms[m + len(radii), row, k, 1] = noise(terms, row, k) * error


@ff.kernel
def cluster_blocks(
    t: Array[T], labels: Array[i32], centres: Array[T], radii: Array[T], blocks: Array[T]
) -> None:
    """What the series are in: (block - centre) / radius. A thread for each complex element of `blocks`."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    source, value = m % len(t), number(t.dtype(0), 0)
    if labels[source, row] == labels[source, col] and radii[source, row] > 0:
        centre = number_at(centres, (source, row)) if row == col else value
        value = (get(t, source, row, col) - centre) / radii[source, row]
    put(blocks, m, row, col, value)


@ff.kernel
def add_term(terms: Array[T], f: Array[T], k: i32) -> None:
    """A thread for each complex row of `f`."""
    m, row = ff.global_id(0), ff.global_id(1)
    put(f, m, row, row, get(f, m, row, row) + number_at(terms, (m, row, k)))


@ff.kernel
def parlett_diagonal(t: Array[T], labels: Array[i32], f: Array[T], offset: i32) -> None:
    """Fills in between the clusters. A thread for each element of the diagonal."""
    m, row = ff.global_id(0), ff.global_id(1)
    source, col = m % len(t), row + offset
    if labels[source, row] != labels[source, col]:
        put(f, m, row, col, commuting(t, f, source, m, row, col))


link_values_f32 = link_values.specialize(T=f32)
swap_values_f32 = swap_values.specialize(T=f32)
measure_clusters_f32 = measure_clusters.specialize(T=f32)
draw_circles_f32 = draw_circles.specialize(T=f32)
rate_circles_f32 = rate_circles.specialize(T=f32)
series_terms_f32 = series_terms.specialize(T=f32)
cluster_blocks_f32 = cluster_blocks.specialize(T=f32)
add_term_f32 = add_term.specialize(T=f32)
parlett_diagonal_f32 = parlett_diagonal.specialize(T=f32)
