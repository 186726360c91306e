"""Kernels that bring matrices and pencils to real Schur form. See `schur_moves` for the layout of `work`."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from .complex_form import direction, number, roots
from .magnitudes import inverse_of, unit_of
from .schur_moves import (
    DONE,
    HESSENBERG,
    NONE,
    SEARCH,
    TRIANGLE,
    A,
    B,
    Q,
    State,
    Turn,
    Z,
    advance,
    corner,
    move,
    search,
)

T = TypeVar("T")


@ff.kernel
def start_schur(a: Array[T], norms: Array[T], work: Array[T], states: Array[State], plane: i32) -> None:
    """Scale `a` into `plane`, and put the identity in the next. A thread for each element of `a`."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    work[m, plane, row, col] = a[m, row, col] * inverse_of(unit_of(norms[m]))
    work[m, plane + 1, row, col] = a.dtype(row == col)
    if row == 0 and col == 0:
        states[m] = State(TRIANGLE if plane == B else HESSENBERG, 0, a.shape[1] - 1, -1, -1, 0)


@ff.func
def rotate(work: Array[Any], first: Any, second: Any, angle: Any, clears: Any) -> None:
    u, v = work[first], work[second]
    work[first] = 0 if clears[0] else angle.x * u + angle.y * v
    work[second] = 0 if clears[1] else angle.x * v - angle.y * u


@ff.func
def turn_rows(work: Array[Any], m: i32, turn: Turn, angle: Any, PLANES: Const[tuple[int, ...]]) -> None:
    for k in range(ff.thread_id(), work.shape[3], ff.block_size()):
        for plane in PLANES:
            clears = False, plane == turn.plane and k == turn.at
            rotate(work, (m, plane, turn.line, k), (m, plane, turn.line + 1, k), angle, clears)


@ff.func
def turn_columns(work: Array[Any], m: i32, turn: Turn, angle: Any, PLANES: Const[tuple[int, ...]]) -> None:
    for k in range(ff.thread_id(), work.shape[3], ff.block_size()):
        for plane in PLANES:
            clears = plane == turn.plane and k == turn.at, False
            rotate(work, (m, plane, k, turn.line), (m, plane, k, turn.line + 1), angle, clears)
        rotate(work, (m, Z, turn.line, k), (m, Z, turn.line + 1, k), angle, (False, False))


@ff.kernel(block="THREADS")
def schur_steps(
    work: Array[T],
    bulge: Array[T],
    states: Array[State],
    passes: i32,
    limit: i32,
    THREADS: Const[int],
    PENCIL: Const[bool],
) -> None:
    """Make moves until they have cost about `passes` passes of loops. A block for each matrix.

    `bulge` has three numbers for each. A matrix is finished when the first word of its state is 6. `limit`
    sweeps with no deflation are an error.
    """
    m, spent = ff.block_id(), 0
    state = states[m]
    while spent < passes:
        rows, cols, angle = Turn(NONE, A, NONE), Turn(NONE, A, NONE), number(work.dtype(1), 0)
        cost = 2 * (work.shape[3] // THREADS) + 8
        if ff.thread_id() == 0:
            state = advance(work, m, state, PENCIL)
            if state.phase == SEARCH:
                high = state.high
                state = search(work, bulge, m, state, limit, PENCIL)
                cost += 2 * (high - state.low)
            rows, cols, x, y = move(work, bulge, m, state, PENCIL)
            angle = direction(number(x, y))
            cost = passes if state.phase == DONE else cost
        rows, cols, angle, cost = ff.block_broadcast((rows, cols, angle, cost))
        spent += cost
        ff.barrier()
        if rows.line != NONE:
            turn_rows(work, m, rows, angle, (A, B, Q) if PENCIL else (A,))
        ff.barrier()
        if PENCIL:
            if cols.line != NONE:
                u, v = work[m, cols.plane, cols.at, cols.line], work[m, cols.plane, cols.at, cols.line + 1]
                angle = direction(number(v, -u))
            ff.barrier()
        if cols.line != NONE:
            turn_columns(work, m, cols, angle, (A, B) if PENCIL else (A,))
        ff.barrier()
    if ff.thread_id() == 0:
        states[m] = state


@ff.kernel
def finish_schur(work: Array[T], norms: Array[T], form: Array[T], basis: Array[T], plane: i32) -> None:
    """Undo `start_schur`, and turn the signs that make B's diagonal positive. A thread for each element."""
    m, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    sign = work.dtype(1)
    if work.shape[1] > B and work[m, B, row, row] < 0:
        sign = -sign
    # Adding 0 leaves no negative zeros.
    form[m, row, col] = work[m, plane, row, col] * (sign * unit_of(norms[m])) + 0
    basis[m, col, row] = work[m, plane + 1, row, col] * (sign if plane == B else 1)


@ff.kernel
def pencil_values(work: Array[T], norms: Array[T], alpha: Array[T]) -> None:
    """The numerators of the eigenvalues, with a last axis for their two parts. A thread for each."""
    m, row, last = ff.global_id(0), ff.global_id(1), work.shape[3] - 1
    beta = work[m, B, row, row]
    value = number(-work[m, A, row, row] if beta < 0 else work[m, A, row, row], 0)
    leads = row < last and work[m, A, row + 1, row] != 0
    if leads or (row > 0 and work[m, A, row, row - 1] != 0):
        a, b, c, d = corner(work, m, row if leads else row - 1, True)
        im = roots(a, b, c, d)[1]
        value = number((a + d) / 2, im if leads else -im) * abs(beta)
    alpha[m, row, 0], alpha[m, row, 1] = value * unit_of(norms[m])


start_schur_f32 = start_schur.specialize(T=f32)
schur_steps_f32 = schur_steps.specialize(T=f32, THREADS=64, PENCIL=False)
qz_steps_f32 = schur_steps.specialize(T=f32, THREADS=64, PENCIL=True)
finish_schur_f32 = finish_schur.specialize(T=f32)
pencil_values_f32 = pencil_values.specialize(T=f32)
