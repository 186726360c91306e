"""The greatest or least elements along an axis."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import integer
from . import selection
from .keys import bits_of, order_of
from .ranking import DIGITS
from .rows import check_ordered, checked_axis, rows_along, written_along
from .sort import Rows, scan_counts, sort_bits, sort_into
from .tiling import radix_tile, select_items

__all__ = ["topk"]

# Tiles select on their own if that shrinks them at least so many times.
_LEAST_SHRINKING = 4


def topk(x: Any, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`(values, indices)` of the `k` greatest or least elements along an axis. NaN ranks highest.

    Ties go to the lower index. The results come in order, whatever `sorted` allows.
    """
    call = ff.Operands("topk", x=x)
    (x,) = call.arrays
    check_ordered("topk", "x", x)
    axis = checked_axis("topk", x, axis)
    k = integer("topk", "k", k, 0, x.shape[axis])
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, indices = call.output(shape, x.dtype), call.output(shape, ff.i32)
    if values.size:
        with written_along(call, axis, values, indices) as (value_rows, index_rows):
            _first_of_rows(call, rows_along(x, axis), bool(largest), value_rows, index_rows)
    return call.finish()


def _first_of_rows(call: ff.Operands, x: Rows, descending: bool, values: Rows, indices: Rows) -> None:
    cols, k = x.shape[1], values.shape[1]
    block, items, _ = radix_tile(call.device, cols)
    if x.dtype.itemsize == 8 or (cols > block * items and 2 * k > cols):
        all_values, all_indices = call.empty(x.shape, x.dtype), call.empty(x.shape, ff.i32)
        sort_into(call, x, descending, all_values, all_indices)
        values[...], indices[...] = all_values[:, :k], all_indices[:, :k]
        return
    order, bits, columns = order_of(x.dtype, descending), bits_of(x), None
    while bits.shape[1] > max(k, block * items):
        if _LEAST_SHRINKING * k <= selection.BLOCK * select_items(call.device):
            bits, columns = _select_in_tiles(call, bits, columns, k, order)
        else:
            bits, columns = _select_in_rows(call, bits, k, order)
    sort_bits(call, bits, order, bits_of(values), indices, columns)


def _select_in_tiles(
    call: ff.Operands, x: Rows, indices: Rows | None, k: int, order: tuple[int, int, int]
) -> tuple[Rows, Rows]:
    """Shorter rows that have the same first `k`, in one launch."""
    (rows, cols), items = x.shape, select_items(call.device)
    whole, rest = divmod(cols, selection.BLOCK * items)
    shape = rows, whole * k + min(rest, k)
    kept = call.empty(shape, x.dtype), call.empty(shape, ff.i32)
    given = call.empty((1, 1), ff.i32) if indices is None else indices
    blocks = rows, whole + bool(rest)
    selection.select_in_tiles(x, given, *kept, indices is not None, k, *order, items, blocks=blocks)
    return kept


def _select_in_rows(call: ff.Operands, x: Rows, k: int, order: tuple[int, int, int]) -> tuple[Rows, Rows]:
    """Each row's first `k`, by histograms of the whole row."""
    (rows, cols), items = x.shape, select_items(call.device)
    tiles = -(-cols // (selection.BLOCK * items))
    histograms = ff.zeros((rows, x.dtype.itemsize, DIGITS), ff.i32, call.device)
    for known in range(x.dtype.itemsize):
        selection.count_candidates(x, histograms, k, known, *order, items, blocks=(rows, tiles))
    counts, starts = call.empty((rows, tiles, 2), ff.i32), call.empty((rows, tiles + 1, 2), ff.i32)
    selection.count_selected(x, histograms, counts, k, *order, items, blocks=(rows, tiles))
    scan_counts(counts, starts)
    kept = call.empty((rows, k), x.dtype), call.empty((rows, k), ff.i32)
    selection.gather_selected(x, histograms, starts, *kept, *order, items, blocks=(rows, tiles))
    return kept
