"""LU factors with partial pivoting.

The kernels record the row that each step swaps in, as `pivots`, and the row of the input that ends in each
place, as `order`. If `strict`, a pivot of zero is an error; otherwise its column is left as it is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..matmul.plans import specialized
from ..matmul.tilings import count
from .checks import LinAlgError, as_stack, check_matrices
from .panels import (
    PORTABLE,
    SIDE,
    SINGULAR,
    T,
    better_pivot,
    eliminate,
    pivot_rank,
    subtract_product,
    tuning_for,
)
from .triangular import substitute

__all__ = ["lu_factor"]


@ff.kernel(block=SIDE)
def lu_small(a: Array[T], lu: Array[T], pivots: Array[i32], order: Array[i32], strict: bool) -> None:
    """For matrices of at most 32 rows, and no more columns than rows. Launch a block for each.

    A thread keeps its row in registers. Rows never move: they trade the places that they will be written to.
    """
    matrix, thread, height, width = ff.block_id(), ff.thread_id(), a.shape[1], a.shape[2]
    rows, pivot_rows = ff.shared(a.dtype, (SIDE, SIDE + 1)), ff.shared(a.dtype, (2, SIDE))
    places = ff.shared(i32, SIDE)
    for i in ff.unroll(range(SIDE)):
        rows[i, thread] = a[matrix, min(i, height - 1), min(thread, width - 1)]
    ff.shared_barrier()
    line = ff.local(a.dtype, SIDE)
    for j in ff.unroll(range(SIDE)):
        line[j] = rows[thread, j]
    place, swapped, is_singular = thread, 0, False
    for k in range(width):
        rank = pivot_rank(line[0]) if k <= place < height else -1
        best = ff.block_reduce((rank, place), better_pivot)[1]
        swapped = best if thread == k else swapped
        place = k if place == best else best if place == k else place
        if place == k:
            for j in ff.unroll(range(SIDE)):
                pivot_rows[k & 1, j] = line[j]
        ff.shared_barrier()
        pivot = pivot_rows[k & 1, 0]
        is_singular |= pivot == 0
        ratio = line[0] / (1.0 if pivot == 0 else pivot)
        rows[thread, k] = ratio if place > k else line[0]
        eliminate(line, ratio if place > k else 0.0, pivot_rows, k & 1)
    if strict and is_singular:
        ff.fail(LinAlgError, SINGULAR)
    places[thread] = place
    ff.shared_barrier()
    if thread < height:
        order[matrix, place] = thread
    if thread < width:
        pivots[matrix, thread] = swapped
        for i in range(height):
            lu[matrix, places[i], thread] = rows[i, thread]


@ff.func
def _next_column(lu: Any, upper: Any, top: i32, k: i32, THREADS: Const[int]) -> Any:
    """Brings column `k` of a panel up to date from those before it, and gives its pivot's row.

    The last of those has yet to be divided by its own pivot. Doing that here saves a pass and a barrier.
    """
    matrix = ff.block_id()
    best = type(pivot_rank(lu.dtype(0)))(-1), 0
    for row in range(top + k + ff.thread_id(), lu.shape[1], THREADS):
        value = lu[matrix, row, top + k]
        if k > 0:
            ratio = lu[matrix, row, top + k - 1] / _divisor(upper[k - 1, k - 1])
            for i in range(k - 1):
                value -= lu[matrix, row, top + i] * upper[i, k]
            value -= ratio * upper[k - 1, k]
            lu[matrix, row, top + k - 1], lu[matrix, row, top + k] = ratio, value
        best = better_pivot(best, (pivot_rank(value), row))
    return ff.block_reduce(best, better_pivot)[1]


@ff.func
def _divisor(pivot: Any) -> Any:
    return 1.0 if pivot == 0 else pivot


@ff.kernel(block="THREADS")
def lu_panel(
    lu: Array[T], pivots: Array[i32], order: Array[i32], panel: i32, strict: bool, THREADS: Const[int]
) -> None:
    """Factors a panel in place, in Crout's order, which writes least. Launch a block for each matrix.

    It is quickest if columns are contiguous.
    """
    matrix, thread, height, top = ff.block_id(), ff.thread_id(), lu.shape[1], panel * SIDE
    width = min(SIDE, lu.shape[2] - top)
    steps = min(width, height - top)
    upper, pivot_row = ff.shared(lu.dtype, (SIDE, SIDE)), ff.shared(lu.dtype, SIDE)
    for row in range(thread, height if panel == 0 else 0, THREADS):
        order[matrix, row] = row
    for k in range(steps):
        here, best = top + k, _next_column(lu, upper, top, k, THREADS)
        ff.barrier()
        if thread < width:
            pivot_row[thread] = lu[matrix, best, top + thread]
            lu[matrix, best, top + thread] = lu[matrix, here, top + thread]
        if thread == SIDE:
            pivots[matrix, here] = best
            order[matrix, here], order[matrix, best] = order[matrix, best], order[matrix, here]
        ff.shared_barrier()
        if thread < width:
            value = pivot_row[thread]
            for i in range(k if thread > k else 0):
                value -= pivot_row[i] * upper[i, thread]
            upper[k, thread] = lu[matrix, here, top + thread] = value
            if strict and thread == k and value == 0:
                ff.fail(LinAlgError, SINGULAR)
        ff.barrier()
    for row in range(top + steps + thread, height, THREADS):
        lu[matrix, row, top + steps - 1] /= _divisor(upper[steps - 1, steps - 1])


@ff.kernel(block=SIDE)
def lu_rows(lu: Array[T], pivots: Array[i32], panel: i32) -> None:
    """Makes a panel's swaps in the others, and its rows of U. Launch (matrices, panels) blocks."""
    matrix, other = ff.block_id(0), ff.block_id(1)
    col = other * SIDE + ff.thread_id()
    if other != panel and col < lu.shape[2]:
        for row in range(panel * SIDE, min((panel + 1) * SIDE, pivots.shape[1])):
            best = pivots[matrix, row]
            lu[matrix, row, col], lu[matrix, best, col] = lu[matrix, best, col], lu[matrix, row, col]
    if other > panel:
        substitute(lu, lu, matrix, panel, col, True, True)


@ff.kernel(block="THREADS")
def lu_update(lu: Array[T], panel: i32, TILE: Const[Any], THREADS: Const[int]) -> None:
    """Takes a panel's L @ U from what follows it. Launch (matrices, tiles, tiles) blocks.

    The same holds of the transpose.
    """
    start = (panel + 1) * SIDE
    corner = ff.block_id(0), start + ff.block_id(1) * TILE[0], start + ff.block_id(2) * TILE[0]
    subtract_product(lu, lu, lu, corner, panel, TILE, False)


lu_small_f32 = lu_small.specialize(T=f32)
lu_panel_f32 = lu_panel.specialize(T=f32, THREADS=PORTABLE.panel_threads)
lu_rows_f32 = lu_rows.specialize(T=f32)
lu_update_f32 = lu_update.specialize(T=f32, **PORTABLE.update)


class Factors(NamedTuple):
    lu: ff.DeviceArray
    pivots: ff.DeviceArray
    order: ff.DeviceArray


def factored(
    a: ff.DeviceArray, strict: bool, lu: ff.DeviceArray | None = None, pivots: ff.DeviceArray | None = None
) -> Factors:
    """The factors of a stack that is not empty, in `lu` and `pivots` if those are given."""
    (matrices, height, width), device = a.shape, a.device
    order = ff.empty((matrices, height), i32, device)
    pivots = ff.empty((matrices, min(height, width)), i32, device) if pivots is None else pivots
    if width <= height <= SIDE:
        lu = ff.empty(a.shape, a.dtype, device) if lu is None else lu
        lu_small(a, lu, pivots, order, strict, blocks=matrices)
        return Factors(lu, pivots, order)
    by_columns = Factors(a.mT.copy().mT, pivots, order)
    _in_panels(by_columns, strict)
    if lu is not None:
        lu[...] = by_columns.lu
    return by_columns


def _in_panels(factors: Factors, strict: bool) -> None:
    lu, pivots, order = factors
    (matrices, height, width), transposed = lu.shape, lu.mT
    tuning = tuning_for(lu.device, height)
    factor_panel = specialized(lu_panel, THREADS=tuning.panel_threads)
    update = specialized(lu_update, **tuning.update)
    for panel, end in enumerate(range(SIDE, min(height, width) + SIDE, SIDE)):
        factor_panel(lu, pivots, order, panel, strict, blocks=matrices)
        lu_rows(lu, pivots, panel, blocks=(matrices, count(width, SIDE)))
        if end < min(height, width):
            tiles = count(width - end, tuning.tile[0]), count(height - end, tuning.tile[0])
            update(transposed, panel, blocks=(matrices, *tiles))


def lu_factor(a: Any) -> tuple[Any, Any]:
    """`(lu, piv)`, as in SciPy: L without its unit diagonal and U, and the row swapped with each row."""
    call = ff.Operands("lu_factor", a=a)
    (a,) = call.arrays
    batch, height, width = check_matrices("lu_factor", "a", a)
    lu, pivots = call.output(a.shape, a.dtype), call.output((*batch, min(height, width)), i32)
    if lu.size:
        factored(as_stack(a), True, as_stack(lu), as_stack(pivots, 1))
    results: tuple[Any, Any] = call.finish()
    return results
