"""The QR and QZ algorithms, as a machine that names one pair of plane rotations after another.

One thread runs it, and its whole state is a few numbers, so a launch can stop after any move.

`work` has the shape (matrices, planes, n, n), and its matrices have norms near 1. A pencil has four planes.
A single matrix has the first two, and its columns turn as its rows do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32

from .checks import LinAlgError
from .complex_form import epsilon, roots

# The planes. Z and Q are transposed.
A, Z, B, Q = range(4)
# The phases. The first three clear one column after another, each from the bottom up.
TRIANGLE, HESSENBERG, SWEEP, STANDARDISE, CHASE, SEARCH, DONE = range(7)
# So many sweeps with no deflation call for an arbitrary shift, and a normwise test of what is negligible.
PATIENCE = 10
NONE = -1


class State(NamedTuple):
    phase: i32
    # The first and last rows of the part being reduced.
    low: i32
    high: i32
    # The latest move turned this row and the next, for the sake of this column.
    row: i32
    col: i32
    # Since the last deflation.
    sweeps: i32


class Turn(NamedTuple):
    """A rotation of a line and the next. It clears the element that lies `at` along them, in `plane`."""

    line: i32
    plane: i32
    at: i32


@ff.func
def corner(work: Array[Any], m: i32, k: i32, PENCIL: Const[bool]) -> Any:
    """The 2 by 2 block at (k, k), row by row. For a pencil, that of A times the inverse of that of B."""
    a, b, c, d = work[m, A, k, k], work[m, A, k, k + 1], work[m, A, k + 1, k], work[m, A, k + 1, k + 1]
    if PENCIL:
        first, above, last = work[m, B, k, k], work[m, B, k, k + 1], work[m, B, k + 1, k + 1]
        a, c = a / first, c / first
        b, d = (b - a * above) / last, (d - c * above) / last
    return a, b, c, d


@ff.func
def advance(work: Array[Any], m: i32, state: State, PENCIL: Const[bool]) -> State:
    phase, low, high, row, col, sweeps = state
    if phase <= SWEEP:
        row -= 1
        if row < col + (phase != TRIANGLE):
            col += 1
            phase, col = (HESSENBERG, 0) if phase == TRIANGLE and col >= high else (phase, col)
            row = min(col + 2, high - 1) if phase == SWEEP else high - 1
            phase = SEARCH if phase != TRIANGLE and col + 1 >= high else phase
    elif phase == CHASE:
        row += 1
        phase = SEARCH if row > high else phase
    elif phase == STANDARDISE:
        # Make exact what the rotation achieved but for rounding.
        if PENCIL:
            work[m, B, low, high] = 0
        else:
            work[m, A, low, low] = work[m, A, high, high]
        phase = SEARCH
    return State(phase, low, high, row, col, sweeps)


@ff.func
def split(work: Array[Any], m: i32, state: State) -> i32:
    """The row of the last negligible element under the diagonal, which is cleared."""
    eps = epsilon(work)
    floor = eps if state.sweeps >= PATIENCE else eps**4
    low = state.high
    while low > 0:
        beside = abs(work[m, A, low - 1, low - 1]) + abs(work[m, A, low, low])
        if abs(work[m, A, low, low - 1]) <= ff.fmax(eps * beside, floor):
            work[m, A, low, low - 1] = 0
            break
        low -= 1
    return low


@ff.func
def infinite_row(work: Array[Any], m: i32, low: i32, high: i32) -> i32:
    """The row of the last negligible element on B's diagonal, which is cleared."""
    for row in range(high, low - 1, -1):
        if abs(work[m, B, row, row]) <= epsilon(work):
            work[m, B, row, row] = 0
            return row
    return NONE


@ff.func
def standardiser(work: Array[Any], m: i32, k: i32, PENCIL: Const[bool]) -> Any:
    """The direction of the rotation that levels a 2 by 2 block's diagonal, or makes B's rows orthogonal."""
    if PENCIL:
        first, above, last = work[m, B, k, k], work[m, B, k, k + 1], work[m, B, k + 1, k + 1]
        # The longer row ends up last, so the rotation of the columns is taken from accurate numbers.
        x, y = last * last - first * first - above * above, -2 * above * last
    else:
        a, b, c, d = corner(work, m, k, False)
        x, y = b + c, d - a
    length = ff.hypot(x, y)
    return (length + x, y) if x >= 0 else (y, length - x)


@ff.func
def first_column(work: Array[Any], m: i32, state: State, shift: Any, PENCIL: Const[bool]) -> Any:
    """That of (H - shift)(H - its conjugate), scaled. H is A, or A times the inverse of B."""
    low, (re, im) = state.low, shift
    a, b, c, d = corner(work, m, low, PENCIL)
    under = corner(work, m, low + 1, PENCIL)[2]
    scale = abs(a - re) + im + abs(c)
    gap, c = (a - re) / scale, c / scale
    return gap * (a - re) + im / scale * im + b * c, c * ((a - re) + (d - re)), c * under


@ff.func
def search(work: Array[Any], bulge: Array[Any], m: i32, state: State, limit: i32, PENCIL: Const[bool]) -> Any:
    """Deflate, or choose the next phase, and put the direction of its first move in `bulge`."""
    low, high, sweeps = split(work, m, state), state.high, state.sweeps + 1
    deflated = State(SEARCH if low > 0 else DONE, low, low - 1, 0, 0, 0)
    infinite = infinite_row(work, m, low, high) if PENCIL else NONE
    if low == high:
        return deflated
    if sweeps > limit:
        ff.fail(LinAlgError, "linalg: the QR iteration did not converge")
        return deflated._replace(phase=DONE)
    if infinite != NONE:
        return State(CHASE, low, high, infinite, 0, sweeps)
    a, b, c, d = corner(work, m, high - 1, PENCIL)
    offset, im = roots(a, b, c, d)
    state = State(SWEEP, low, high, min(low + 1, high - 1), low - 1, sweeps)
    if low + 1 < high:
        size = abs(c) + abs(corner(work, m, high - 2, PENCIL)[2])
        shift = (d + 0.75 * size, 0.66 * size) if sweeps % PATIENCE == 0 else (a - offset, im)
        bulge[m, 0], bulge[m, 1], bulge[m, 2] = first_column(work, m, state, shift, PENCIL)
    elif im == 0:
        bulge[m, 0], bulge[m, 1] = offset, c
    elif work[m, B, low, high] == 0 if PENCIL else a == d:
        return deflated
    else:
        bulge[m, 0], bulge[m, 1] = standardiser(work, m, low, PENCIL)
        state = state._replace(phase=STANDARDISE)
    return state


@ff.func
def move(work: Array[Any], bulge: Array[Any], m: i32, state: State, PENCIL: Const[bool]) -> Any:
    """The turns of the rows and of the columns, and the direction that the first brings onto its axis."""
    phase, low, high, row, col, _ = state
    rows = Turn(row, B if phase == TRIANGLE else A, col)
    if PENCIL:
        cols = Turn(NONE if phase == TRIANGLE else row, B, row + 1)
        if phase == CHASE:
            # Pass a zero down B's diagonal. At the bottom, it splits off.
            rows = Turn(row if row < high else NONE, B, row + 1)
            cols = Turn(row - 1 if row > low else NONE, A, min(row + 1, high))
    else:
        cols = Turn(row, A, high if phase == SWEEP and low + 1 == high else NONE)
    x, y = work.dtype(1), work.dtype(0)
    if phase >= SEARCH:
        rows, cols = Turn(NONE, A, NONE), Turn(NONE, A, NONE)
    elif phase in (SWEEP, STANDARDISE) and col < low:
        x, y = bulge[m, row - low], bulge[m, row - low + 1]
        bulge[m, row - low] = ff.hypot(x, y)
        rows = rows._replace(at=NONE)
    elif rows.line != NONE:
        x, y = work[m, rows.plane, row, rows.at], work[m, rows.plane, row + 1, rows.at]
    return rows, cols, x, y
