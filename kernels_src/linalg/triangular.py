"""Substitution through triangular matrices, a panel at a time."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..matmul.plans import specialized
from ..matmul.tilings import count
from .checks import LinAlgError
from .panels import PORTABLE, SIDE, SINGULAR, T, eliminate, subtract_product, tuning_for


@ff.func
def substitute(a: Any, x: Any, matrix: i32, panel: i32, col: i32, lower: Any, unit: Any) -> None:
    """Solves the triangle on a panel's diagonal for a column of `x`, in place. A block has 32 threads."""
    lane, top = ff.thread_id(), panel * SIDE
    last = min(SIDE, a.shape[1] - top) - 1
    # Read backwards, an upper triangle is a lower one.
    origin, step = (top, 1) if lower else (top + last, -1)
    # Each column from its diagonal down, and then elements that never reach a result.
    columns = ff.shared(a.dtype, (SIDE, SIDE))
    for i in ff.unroll(range(SIDE)):
        row = min(i, last)
        columns[lane, (i - lane) & (SIDE - 1)] = a[
            matrix, origin + step * row, origin + step * min(lane, row)
        ]
    ff.shared_barrier()
    if not unit and lane <= last and columns[lane, 0] == 0:
        ff.fail(LinAlgError, SINGULAR)
    if col < x.shape[2]:
        line = ff.local(a.dtype, SIDE)
        for i in ff.unroll(range(SIDE)):
            line[i] = x[matrix, origin + step * min(i, last), col]
        for k in range(last + 1):
            solved = line[0] if unit else line[0] / columns[k, 0]
            x[matrix, origin + step * k, col] = solved
            eliminate(line, solved, columns, k)


@ff.kernel(block=SIDE)
def substitute_panel(a: Array[T], x: Array[T], panel: i32, lower: bool, unit: bool) -> None:
    """Solves for a panel's rows of `x`, in place. Launch (matrices, groups of 32 columns of `x`) blocks."""
    substitute(a, x, ff.block_id(0), panel, ff.block_id(1) * SIDE + ff.thread_id(), lower, unit)


@ff.kernel(block="THREADS")
def substitute_update(
    a: Array[T], x: Array[T], panel: i32, first: i32, end: i32, TILE: Const[Any], THREADS: Const[int]
) -> None:
    """Takes solved rows from the panels `first` to `end` of `x`. Launch (matrices, tiles, tiles) blocks."""
    corner = ff.block_id(0), first * SIDE + ff.block_id(1) * TILE[0], ff.block_id(2) * TILE[0]
    subtract_product(a, x, x, corner, panel, TILE, False, end * SIDE)


substitute_panel_f32 = substitute_panel.specialize(T=f32)
substitute_update_f32 = substitute_update.specialize(T=f32, **PORTABLE.update)


def solve_in_place(a: ff.DeviceArray, x: ff.DeviceArray, lower: bool, unit: bool) -> None:
    """x = inv(a) @ x, for stacks that are not empty. Only one triangle of `a` counts."""
    matrices, n, cols = x.shape
    panels, tuning = count(n, SIDE), tuning_for(x.device)
    for panel in range(panels) if lower else reversed(range(panels)):
        substitute_panel(a, x, panel, lower, unit, blocks=(matrices, count(cols, SIDE)))
        first, end = (panel + 1, panels) if lower else (0, panel)
        if first < end:
            tiles = count((end - first) * SIDE, tuning.tile[0]), count(cols, tuning.tile[0])
            specialized(substitute_update, **tuning.update)(
                a, x, panel, first, end, blocks=(matrices, *tiles)
            )
