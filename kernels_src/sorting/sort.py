"""Stable sorting along an axis."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from . import radix
from .keys import bits_of, order_of, take, wide_key_words
from .ranking import DIGIT_BITS, DIGITS
from .rows import check_ordered, checked_axis, rows_along, written_along
from .tiling import SHORT_BLOCK, SHORT_ROW, radix_tile, scan_width

__all__ = ["argsort", "sort"]

Rows = ff.DeviceArray


def sort(
    x: Any, axis: int | None = -1, descending: bool = False, *, return_indices: bool = False, out: Any = None
) -> Any:
    """The elements in order along an axis, or all of them for `None`. Equal ones keep their order.

    NaN ranks highest. With `return_indices`, the result is `(values, indices)`, and `out` takes the values.
    """
    return _sort("sort", x, axis, descending, True, return_indices, out)


def argsort(x: Any, axis: int | None = -1, descending: bool = False, *, out: Any = None) -> Any:
    """The i32 indices that sort `x` stably along an axis. NaN ranks highest."""
    return _sort("argsort", x, axis, descending, False, True, out)


def _sort(op: str, x: Any, axis: Any, descending: bool, has_values: bool, has_indices: bool, out: Any) -> Any:
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    check_ordered(op, "x", x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = checked_axis(op, x, axis)
    values = call.output(x.shape, x.dtype) if has_values else None
    indices = call.output(x.shape, ff.i32) if has_indices else None
    if x.size:
        with written_along(call, axis, values, indices) as (value_rows, index_rows):
            sort_into(call, rows_along(x, axis), bool(descending), value_rows, index_rows)
    return call.finish()


def sort_into(
    call: ff.Operands, x: Rows, descending: bool, values: Rows | None, indices: Rows | None
) -> None:
    """Sort contiguous rows of any ordered type. Either result may be left out."""
    order = order_of(x.dtype, descending)
    if x.dtype.itemsize < 8:
        sort_bits(call, bits_of(x), order, None if values is None else bits_of(values), indices)
        return
    # By the lower word of each key, and then stably by the upper.
    words, by_lower = call.empty(x.shape, ff.u32), call.empty(x.shape, ff.i32)
    indices = call.empty(x.shape, ff.i32) if indices is None else indices
    for target, given in ((by_lower, None), (indices, by_lower)):
        wide_key_words(bits_of(x), by_lower, words, given is not None, *order, threads=x.shape)
        sort_bits(call, words, order_of(words.dtype), None, target, given)
    if values is not None:
        take(x, indices, values)


def sort_bits(
    call: ff.Operands,
    x: Rows,
    order: tuple[int, int, int],
    out: Rows | None,
    out_indices: Rows | None,
    indices: Rows | None = None,
    bits: int = 32,
) -> None:
    """`indices` move with the elements, in place of their columns. Keys differ only in their lowest `bits`.

    If a row fits one tile, the results may be narrower than `x`, and take the first of each sorted row.
    """
    rows, cols = x.shape
    tile = block, items, _ = radix_tile(call.device, cols)
    if cols > block * items:
        passes = min(x.dtype.itemsize, max(1, -(-bits // DIGIT_BITS)))
        _sort_long_rows(call, x, order, out, out_indices, indices, tile, passes)
        return
    pairs = out_indices is not None
    # Scratch stands in for what is left out. Giving it the usual shape spares a compilation.
    index_shape = x.shape if pairs else (1, 1)
    arrays = (
        x,
        call.empty(index_shape, ff.i32) if indices is None else indices,
        call.empty(x.shape, x.dtype) if out is None else out,
        call.empty(index_shape, ff.i32) if out_indices is None else out_indices,
    )
    if cols <= SHORT_ROW:
        blocks = -(-rows // (SHORT_BLOCK // cols))
        radix.sort_short_rows(*arrays, indices is not None, *order, pairs, blocks=blocks)
    else:
        radix.sort_rows(*arrays, indices is not None, *order, pairs, *tile, blocks=rows)


def _sort_long_rows(
    call: ff.Operands,
    x: Rows,
    order: tuple[int, int, int],
    out: Rows | None,
    out_indices: Rows | None,
    indices: Rows | None,
    tile: tuple[int, int, bool],
    passes: int,
) -> None:
    """Count, scan and scatter for each digit, so that no block waits for another."""
    (rows, cols), (block, items, _) = x.shape, tile
    tiles, pairs = -(-cols // (block * items)), out_indices is not None
    counts, starts = call.empty((rows, tiles, DIGITS), ff.i32), call.empty((rows, tiles + 1, DIGITS), ff.i32)
    # Passes write to each of two arrays in turn, and the last to the first of them.
    targets = call.empty(x.shape, x.dtype) if out is None else out, call.empty(x.shape, x.dtype)
    spare = call.empty(x.shape if pairs else (1, 1), ff.i32)
    index_targets = call.empty((1, 1), ff.i32) if out_indices is None else out_indices, spare
    has_indices = indices is not None
    indices = index_targets[passes % 2] if indices is None else indices
    for done in range(passes):
        left, shift = passes - 1 - done, done * DIGIT_BITS
        radix.count_digits(x, counts, shift, *order, block, items, blocks=(rows, tiles))
        scan_counts(counts, starts)
        arrays = x, indices, starts, targets[left % 2], index_targets[left % 2]
        flags = has_indices or done > 0, left > 0 or out is not None
        radix.scatter_digits(*arrays, *flags, shift, *order, pairs, *tile, blocks=(rows, tiles))
        x, indices = arrays[3:]


def scan_counts(counts: ff.DeviceArray, starts: ff.DeviceArray) -> None:
    rows, tiles, columns = counts.shape
    width = scan_width(tiles, columns)
    radix.scan_tiles(counts, starts, width, blocks=(rows, columns // width))
