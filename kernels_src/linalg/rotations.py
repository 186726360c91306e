"""Jacobi rotations of a small symmetric matrix in shared memory, and products of such tiles.

A block is HALF by HALF threads, and a tile is twice that each way. Thread (i, j) holds the four elements in
rows i and i + HALF, and columns j and j + HALF.

A product J of rotations is kept as its `turn`, J - I. So small rotations add errors in proportion to their
angles, instead of a rounding of every element.
"""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f64, i32

# A sweep is the last if nothing that it met was more than this many times what counts as zero. It must be
# above the rounding error of a dot product.
SLACK = 8
QUARTERS = ((0, 0), (0, 1), (1, 0), (1, 1))


@ff.func
def opponents(table: i32, step: i32, players: i32) -> tuple[i32, i32]:
    """A round-robin tournament: in `players - 1` steps, each of an even number meets every other."""
    last = players - 1
    ahead, behind = step + table, step - table
    first = ahead - last if ahead >= last else ahead
    second = last if table == 0 else behind + last if behind < 0 else behind
    # Tables past the players keep two idle ones each.
    return (first, second) if 2 * table < players else (2 * table, 2 * table + 1)


@ff.func
def place(quarter: Const[tuple[int, int]]) -> tuple[i32, i32]:
    half = ff.block_size(0)
    return ff.thread_id(0) + quarter[0] * half, ff.thread_id(1) + quarter[1] * half


@ff.func
def put(tile: Array[Any], values: Any) -> None:
    for k in ff.unroll(range(4)):
        tile[place(QUARTERS[k])] = values[k]


@ff.func
def taken(tile: Array[Any]) -> Any:
    return tile[place((0, 0))], tile[place((0, 1))], tile[place((1, 0))], tile[place((1, 1))]


@ff.func
def zeros(like: Array[Any]) -> Any:
    zero = like.dtype(0)
    return zero, zero, zero, zero


@ff.func
def plus(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@ff.func
def product(left: Array[Any], right: Array[Any], TRANSPOSED: Const[bool]) -> Any:
    """This thread's elements of `left @ right`, or of `left @ right.T`."""
    half, i, j = ff.block_size(0), ff.thread_id(0), ff.thread_id(1)
    total = zeros(left)
    for k in range(2 * half):
        top, bottom = left[i, k], left[i + half, k]
        near, far = (right[j, k], right[j + half, k]) if TRANSPOSED else (right[k, j], right[k, j + half])
        total = plus(total, (top * near, top * far, bottom * near, bottom * far))
    return total


@ff.func
def negligible(pp: Any, qq: Any, floor: Any, GRAM: Const[bool]) -> Any:
    """The greatest element that counts as zero, between these two of the diagonal.

    It is a rounding error of theirs, or else of `floor`, the size of a typical element of the whole matrix.
    In a Gram matrix, what is held to `floor` is the shorter row's part along the longer.
    """
    eps = 2.0**-52 if type(pp) is f64 else 2.0**-23
    long, short = ff.sqrt(ff.fmax(abs(pp), abs(qq))), ff.sqrt(ff.fmin(abs(pp), abs(qq)))
    if GRAM:
        return eps * ff.fmax(long, eps * floor) * ff.fmax(short, floor)
    return eps * ff.fmax(long * short, floor)


@ff.func
def rotation(pp: Any, qq: Any, pq: Any) -> Any:
    """The sine, the half angle's tangent and the tangent of the least rotation that clears `pq`."""
    cotangent = (qq - pp) / (2 * pq)
    tangent = ff.copysign(1 / (abs(cotangent) + ff.sqrt(1 + cotangent * cotangent)), cotangent)
    secant = ff.sqrt(1 + tangent * tangent)
    return tangent / secant, tangent / (1 + secant), tangent


@ff.func
def change(x: Any, y: Any, sine: Any, half_tangent: Any) -> Any:
    """What a rotation adds to each. A cosine near 1 would lose the digits that keep their length."""
    return -sine * (y + half_tangent * x), sine * (x - half_tangent * y)


@ff.func
def rotated(x: Any, y: Any, sine: Any, half_tangent: Any) -> Any:
    dx, dy = change(x, y, sine, half_tangent)
    return x + dx, y + dy


@ff.func
def rotate_pairs(matrix: Array[Any], turn: Array[Any], angles: Array[Any], step: i32, players: i32) -> None:
    """Thread (i, j) takes the rows that meet at table i, and the columns that meet at table j."""
    i, j = ff.thread_id(0), ff.thread_id(1)
    p, q = opponents(i, step, players)
    r, s = opponents(j, step, players)
    sine, half_tangent, shift = angles[i, 0], angles[i, 1], angles[i, 2]
    pr, ps, qr, qs = matrix[p, r], matrix[p, s], matrix[q, r], matrix[q, s]
    a, c = rotated(pr, qr, sine, half_tangent)
    b, d = rotated(ps, qs, sine, half_tangent)
    a, b = rotated(a, b, angles[j, 0], angles[j, 1])
    c, d = rotated(c, d, angles[j, 0], angles[j, 1])
    is_pivot = i == j and sine != 0
    matrix[p, r], matrix[p, s] = pr - shift if is_pivot else a, 0 if is_pivot else b
    matrix[q, r], matrix[q, s] = 0 if is_pivot else c, qs + shift if is_pivot else d
    for col in (j, j + ff.block_size(0)):
        x, y = turn[p, col], turn[q, col]
        dx, dy = change(x + (p == col), y + (q == col), sine, half_tangent)
        turn[p, col], turn[q, col] = x + dx, y + dy


@ff.func
def sweep(matrix: Array[Any], turn: Array[Any], players: i32, floor: Any, GRAM: Const[bool]) -> bool:
    """Rotate each pair of the first `players` rows and columns, and set `turn`.

    Gives whether this thread met an element that calls for another sweep.
    """
    half, zero = ff.block_size(0), matrix.dtype(0)
    angles = ff.shared(matrix.dtype, (half, 3))
    unsettled = False
    put(turn, zeros(turn))
    ff.shared_barrier()
    for step in range(players - 1):
        if ff.thread_id(0) == 0:
            table = ff.thread_id(1)
            p, q = opponents(table, step, players)
            pp, qq, pq = matrix[p, p], matrix[q, q], matrix[p, q]
            limit = negligible(pp, qq, floor, GRAM)
            unsettled |= abs(pq) > SLACK * limit
            sine, half_tangent, tangent = rotation(pp, qq, pq) if abs(pq) > limit else (zero, zero, zero)
            angles[table, 0], angles[table, 1], angles[table, 2] = sine, half_tangent, tangent * pq
        ff.shared_barrier()
        rotate_pairs(matrix, turn, angles, step, players)
        ff.shared_barrier()
    return unsettled
