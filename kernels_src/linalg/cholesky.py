"""Cholesky factors, a panel at a time."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..matmul.plans import specialized
from ..matmul.tilings import count
from .checks import LinAlgError, as_stack, check_square
from .panels import PORTABLE, SIDE, T, eliminate, subtract_product, tuning_for

__all__ = ["cholesky"]


@ff.kernel(block="THREADS")
def cholesky_panel(a: Array[T], out: Array[T], panel: i32, THREADS: Const[int]) -> None:
    """A panel of the factor, and the zeros that mirror it. Launch (matrices, groups of rows) blocks.

    A thread takes a row. In every block the first 32 take the panel's top, so that no block waits for
    another, and the others take a group of the rows below it.
    """
    matrix, thread, n = ff.block_id(0), ff.thread_id(), a.shape[1]
    lane, first, top = thread % SIDE, thread // SIDE * SIDE, panel * SIDE
    start = top + first + (ff.block_id(1) * (THREADS - SIDE) if first else 0)
    rows, columns = ff.shared(a.dtype, (THREADS, SIDE + 1)), ff.shared(a.dtype, (2, SIDE))
    # What lies outside the lower triangle is stood in for by elements inside it, and never reaches a result.
    for i in ff.unroll(range(SIDE)):
        source = min(start + i, n - 1)
        rows[first + i, lane] = a[matrix, source, min(top + lane, source)]
    ff.shared_barrier()
    line = ff.local(a.dtype, SIDE)
    for j in ff.unroll(range(SIDE)):
        line[j] = rows[thread, j]
    is_definite = True
    for k in range(min(SIDE, n - top)):
        if thread < SIDE:
            columns[k & 1, (thread - k) & (SIDE - 1)] = line[0]
        ff.shared_barrier()
        pivot = columns[k & 1, 0]
        is_definite &= pivot > 0
        ratio = line[0] / pivot
        rows[thread, k] = ratio * ff.sqrt(pivot)
        eliminate(line, ratio, columns, k & 1)
    if not is_definite:
        ff.fail(LinAlgError, "the matrix is not positive definite")
    ff.shared_barrier()
    if top + lane < n and (first > 0 or ff.block_id(1) == 0):
        for i in range(min(SIDE, n - start)):
            out[matrix, start + i, top + lane] = rows[first + i, lane] if lane <= first + i else 0.0
    if first > 0 and start + lane < n:
        for i in range(SIDE):
            out[matrix, top + i, start + lane] = 0.0


@ff.kernel(block="THREADS")
def cholesky_update(factor: Array[T], a: Array[T], panel: i32, TILE: Const[Any], THREADS: Const[int]) -> None:
    """Takes a panel's square from what follows it in `a`. Launch (matrices, tiles, tiles) blocks."""
    start, down, across = (panel + 1) * SIDE, ff.block_id(1), ff.block_id(2)
    if across <= down:
        corner = ff.block_id(0), start + down * TILE[0], start + across * TILE[0]
        subtract_product(factor, factor, a, corner, panel, TILE, True)


cholesky_small_f32 = cholesky_panel.specialize(T=f32, THREADS=SIDE)
cholesky_panel_f32 = cholesky_panel.specialize(T=f32, THREADS=2 * SIDE)
cholesky_update_f32 = cholesky_update.specialize(T=f32, **PORTABLE.update)


def cholesky(a: Any, *, out: Any = None) -> Any:
    """The lower triangular `l` for which `l @ l.mT` is `a`. Only the lower triangle of `a` is read."""
    call = ff.Operands("cholesky", a=a, out=out)
    (a,) = call.arrays
    _, n = check_square("cholesky", "a", a)
    factor = as_stack(call.output(a.shape, a.dtype))
    if factor.size and n <= SIDE:
        specialized(cholesky_panel, THREADS=SIDE)(as_stack(a), factor, 0, blocks=(len(factor), 1))
    elif factor.size:
        _in_panels(as_stack(a.copy()), factor)
    return call.finish()


def _in_panels(rest: ff.DeviceArray, factor: ff.DeviceArray) -> None:
    matrices, n, _ = rest.shape
    tuning = tuning_for(rest.device)
    factor_panel = specialized(cholesky_panel, THREADS=2 * SIDE)
    update = specialized(cholesky_update, **tuning.update)
    for panel in range(count(n, SIDE)):
        below = n - (panel + 1) * SIDE
        factor_panel(rest, factor, panel, blocks=(matrices, max(count(below, SIDE), 1)))
        if below > 0:
            tiles = count(below, tuning.tile[0])
            update(factor, rest, panel, blocks=(matrices, tiles, tiles))
