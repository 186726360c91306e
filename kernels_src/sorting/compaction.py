"""Ops whose results have a size that depends on the data. Each waits for the device to learn it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fourfold import lang as ff

from . import marks
from .keys import bits_of, order_of, words_in
from .rows import check_ordered, dense
from .sort import Rows, scan_counts, sort_into

__all__ = ["argwhere", "masked_select", "unique"]


class _Marked(NamedTuple):
    """Which of `size` elements are marked, and how many those are."""

    words: ff.DeviceArray
    starts: ff.DeviceArray
    size: int
    total: int

    def copy(self, x: Rows, out: ff.DeviceArray) -> None:
        target = bits_of(out.reshape(1, self.total))
        marks.copy_marked(bits_of(x), self.words, self.starts, target, words_in(x), threads=self.size)

    def list(self, shape: tuple[int, ...], out: ff.DeviceArray) -> None:
        extents = ff.asarray(np.array(shape, np.int32), device=out.device)
        marks.list_marked(self.words, self.starts, extents, out, threads=self.size)


def _mark(call: ff.Operands, kernel: ff.Kernel, x: Rows, *given: int) -> _Marked:
    tiles = -(-x.size // marks.TILE)
    words = call.empty((tiles * marks.BLOCK, 2), ff.i32)
    counts, starts = call.empty((1, tiles, 1), ff.i32), call.empty((1, tiles + 1, 1), ff.i32)
    kernel(bits_of(x), words, counts, *given, words_in(x), blocks=tiles)
    scan_counts(counts, starts)
    return _Marked(words, starts, x.size, starts[0, tiles, 0].item())


def _mark_nonzero(call: ff.Operands, x: ff.DeviceArray) -> _Marked:
    signs = (2**31, 2**31) if x.dtype == np.complex64 else (0, order_of(x.dtype)[0])
    return _mark(call, marks.mark_nonzero, dense(x, 1, x.size), *signs)


def _check_present(op: str, **arrays: Any) -> None:
    for name, array in arrays.items():
        if array is None:
            raise TypeError(f"{op}: '{name}' must be an array, not None")


def argwhere(x: Any) -> Any:
    """The i32 indices of the elements that are not zero, in row-major order: shape `(count, x.ndim)`."""
    _check_present("argwhere", x=x)
    call = ff.Operands("argwhere", x=x)
    (x,) = call.arrays
    marked = _mark_nonzero(call, x) if x.size else None
    result = call.output((marked.total if marked else 0, x.ndim), ff.i32)
    if marked and result.size:
        marked.list(x.shape, result)
    return call.finish()


def masked_select(x: Any, mask: Any) -> Any:
    """The elements where a bool `mask` is true, as a vector in row-major order. The two broadcast."""
    _check_present("masked_select", x=x, mask=mask)
    call = ff.Operands("masked_select", x=x, mask=mask)
    x, mask = call.arrays
    if mask.dtype != bool:
        raise TypeError(f"masked_select: 'mask' must hold bool, not {mask.dtype}")
    try:
        shape = np.broadcast_shapes(x.shape, mask.shape)
    except ValueError:
        raise ValueError(
            f"masked_select: 'mask' of shape {mask.shape} does not broadcast with 'x' of shape {x.shape}"
        ) from None
    marked = _mark_nonzero(call, ff.broadcast_to(mask, shape)) if all(shape) else None
    result = call.output((marked.total if marked else 0,), x.dtype)
    if marked and result.size:
        marked.copy(dense(ff.broadcast_to(x, shape), 1, marked.size), result)
    return call.finish()


def unique(x: Any, *, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """The distinct elements, ascending. The two zeros are one value, and so are all NaNs.

    If asked for, there follow each element's index among them, in the shape of `x`, and their counts.
    """
    call = ff.Operands("unique", x=x)
    (x,) = call.arrays
    check_ordered("unique", "x", x)
    size, marked = x.size, None
    ordered = call.empty((1, size), x.dtype)
    indices = call.empty((1, size), ff.i32) if return_inverse else None
    if size:
        sort_into(call, dense(x, 1, size), False, ordered, indices)
        marked = _mark(call, marks.mark_runs, ordered, *order_of(x.dtype))
    total = marked.total if marked else 0
    values = call.output((total,), x.dtype)
    inverse = call.output(x.shape, ff.i32) if return_inverse else None
    counts = call.output((total,), ff.i32) if return_counts else None
    if marked:
        marked.copy(ordered, values)
        if inverse is not None and indices is not None:
            marks.number_runs(marked.words, marked.starts, indices[0], inverse.reshape(size), threads=size)
        if counts is not None:
            marked.list((size,), firsts := call.empty((total, 1), ff.i32))
            marks.measure_runs(firsts.reshape(total), counts, size, threads=total)
    return call.finish()
