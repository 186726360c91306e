"""Banded systems, by elimination with partial pivoting. A block takes a system, one row after another.

A row of `work` has the matrix's elements from `below` before its diagonal to `below + above` after it, as
swaps widen the band that far, and then the right-hand sides.
"""

from __future__ import annotations

import functools
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..arguments import integer
from ..matmul.plans import specialized
from ..matmul.tilings import count
from .checks import LinAlgError, check_matrices
from .panels import PORTABLE, SIDE, SINGULAR, T, better_pivot, pivot_rank
from .systems import solve_each

__all__ = ["solve_banded"]

# The passes through loops that a thread makes in one launch, and those that a row costs besides its elements.
_PASSES, _PASSES_OF_A_ROW = 2**15, 64


@ff.kernel
def band_rows(ab: Array[T], b: Array[T], work: Array[T], below: i32, above: i32) -> None:
    """Fills `work` from the diagonals `ab`. Launch a thread for each of its elements."""
    matrix, row, slot = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    col, width, value = row + slot - below, 2 * below + above + 1, 0.0
    if slot >= width:
        value = b[matrix, row, slot - width]
    elif slot <= below + above and 0 <= col < ab.shape[2]:
        value = ab[matrix, above + below - slot, col]
    work[matrix, row, slot] = value


@ff.kernel(block="THREADS")
def band_eliminate(work: Array[T], below: i32, above: i32, first: i32, end: i32, THREADS: Const[int]) -> None:
    """Clears the columns from `first` to `end` below the diagonal. Launch a block for each system."""
    matrix, thread = ff.block_id(), ff.thread_id()
    width, after = 2 * below + above + 1, work.shape[2] - below - 1
    for k in range(first, end):
        reach = min(below, work.shape[1] - 1 - k)
        best = type(pivot_rank(work.dtype(0)))(-1), 0
        for down in range(thread, reach + 1, THREADS):
            best = better_pivot(best, (pivot_rank(work[matrix, k + down, below - down]), down))
        rank, down = ff.block_reduce(best, better_pivot)
        if rank == 0:
            ff.fail(LinAlgError, SINGULAR)
        ff.barrier()
        for slot in range(below + thread, work.shape[2], THREADS):
            there = matrix, k + down, slot - down if slot < width else slot
            work[matrix, k, slot], work[there] = work[there], work[matrix, k, slot]
        ff.barrier()
        for item in range(thread, reach * after, THREADS):
            down, slot = 1 + item // after, below + 1 + item % after
            ratio = work[matrix, k + down, below - down] / work[matrix, k, below]
            work[matrix, k + down, slot - down if slot < width else slot] -= ratio * work[matrix, k, slot]
        ff.barrier()


@ff.kernel(block="THREADS")
def band_substitute(
    work: Array[T], x: Array[T], below: i32, above: i32, first: i32, end: i32, THREADS: Const[int]
) -> None:
    """Solves for the rows from `end` back to `first`. Launch a block for each system."""
    matrix, sides, width = ff.block_id(), x.shape[2], 2 * below + above + 1
    for k in range(end - 1, first - 1, -1):
        for item in range(ff.thread_id(), (min(below + above, k) + 1) * sides, THREADS):
            up, side = divmod(item, sides)
            solved = work[matrix, k, width + side] / work[matrix, k, below]
            if up == 0:
                x[matrix, k, side] = solved
            else:
                work[matrix, k - up, width + side] -= work[matrix, k - up, below + up] * solved
        ff.barrier()


band_rows_f32 = band_rows.specialize(T=f32)
band_eliminate_f32 = band_eliminate.specialize(T=f32, THREADS=SIDE)
band_substitute_f32 = band_substitute.specialize(T=f32, THREADS=SIDE)


def solve_banded(l_and_u: tuple[int, int], ab: Any, b: Any, *, out: Any = None) -> Any:
    """`solve` with `l` diagonals below the main one and `u` above: `ab[u + i - j, j]` is `a[i, j]`."""
    op = "solve_banded"
    if not isinstance(l_and_u, tuple | list) or len(l_and_u) != 2:
        raise ValueError(f"{op}: 'l_and_u' must be a pair of integers, not {l_and_u!r}")
    below, above = (integer(op, "l_and_u", each, 0) for each in l_and_u)
    call = ff.Operands(op, ab=ab, b=b, out=out)
    _, diagonals, n = check_matrices(op, "ab", call.arrays[0])
    if diagonals != below + above + 1:
        raise ValueError(f"{op}: 'ab' must have l + u + 1 = {below + above + 1} rows, not {diagonals}")
    return solve_each(op, call, n, functools.partial(_solve, below, above), "ab")


def _solve(below: int, above: int, ab: ff.DeviceArray, b: ff.DeviceArray, x: ff.DeviceArray) -> None:
    matrices, n, sides = x.shape
    # Diagonals that lie wholly outside the matrix cost nothing.
    ab = ab[:, max(above - n + 1, 0) : above + n]
    below, above = min(below, n - 1), min(above, n - 1)
    work = ff.empty((matrices, n, 2 * below + above + 1 + sides), x.dtype, x.device)
    band_rows(ab, b, work, below, above, threads=work.shape)
    items = (below + 1) * (below + above + 1 + sides) + above * sides
    threads = SIDE if items <= 8 * SIDE else PORTABLE.panel_threads
    rows = max(_PASSES // (_PASSES_OF_A_ROW + count(items, threads)), 1)
    stretches = [(first, min(first + rows, n)) for first in range(0, n, rows)]
    for stretch in stretches:
        specialized(band_eliminate, THREADS=threads)(work, below, above, *stretch, blocks=matrices)
    for stretch in reversed(stretches):
        specialized(band_substitute, THREADS=threads)(work, x, below, above, *stretch, blocks=matrices)
