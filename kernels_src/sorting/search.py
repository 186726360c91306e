"""Binary search in sorted rows."""

from __future__ import annotations

import math
import numbers
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from ..arguments import FLOATS
from .keys import Order, bits_of, load_key, order_of, words_in
from .rows import check_ordered, dense

__all__ = ["searchsorted"]

T = TypeVar("T")


@ff.func
def bisect(
    x: Array[T], row: i32, low: i32, key: tuple[u32, u32], right: bool, order: Order, WORDS: Const[int]
) -> i32:
    """The first column from `low` on whose key is not below `key`, or if `right`, is above it."""
    high = x.shape[1] // WORDS
    while low < high:
        middle = low + ((high - low) >> 1)
        upper, lower = load_key(x, row, middle, order, WORDS)
        if upper < key[0] or (upper == key[0] and (lower <= key[1] if right else lower < key[1])):
            low = middle + 1
        else:
            high = middle
    return low


@ff.kernel
def search_sorted(
    sequence: Array[T],
    values: Array[T],
    out: Array[i32],
    right: bool,
    sign: u32,
    infinity: u32,
    flip: u32,
    WORDS: Const[int],
) -> None:
    """`sequence` and `values` hold bits in one row each. Launch a thread for each value."""
    i, order = ff.global_id(), Order(sign, infinity, flip)
    out[i] = bisect(sequence, 0, 0, load_key(values, 0, i, order, WORDS), right, order, WORDS)


search_sorted_u32 = search_sorted.specialize(T=u32, WORDS=1)


def searchsorted(sequence: Any, values: Any, side: str = "left", *, out: Any = None) -> Any:
    """The i32 places where `values` would go in an ascending vector, on this side of their equals."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: 'side' must be 'left' or 'right', not {side!r}")
    number = values.item() if isinstance(values, np.generic) else values
    is_number, right = isinstance(number, numbers.Real), side == "right"
    call = ff.Operands("searchsorted", sequence=sequence, values=None if is_number else values, out=out)
    sequence, values = call.arrays
    check_ordered("searchsorted", "sequence", sequence)
    if sequence.ndim != 1:
        raise ValueError(f"searchsorted: 'sequence' must have one axis, not {sequence.ndim}")
    if is_number:
        nearest, right = _in_type(number, sequence.dtype, right)
        values = ff.asarray(nearest, device=call.device)
    check_ordered("searchsorted", "values", values)
    if values.dtype != sequence.dtype:
        raise TypeError(
            f"searchsorted: 'values' must hold {sequence.dtype}, as 'sequence' does, not {values.dtype}"
        )
    result, size = call.output(values.shape, ff.i32), values.size
    if not sequence.size:
        result[...] = 0
    elif size:
        arrays = bits_of(dense(sequence, 1, sequence.size)), bits_of(dense(values, 1, size))
        order = order_of(values.dtype)
        search_sorted(*arrays, result.reshape(size), right, *order, words_in(values), threads=size)
    return call.finish()


def _in_type(number: Any, dtype: np.dtype[Any], right: bool) -> tuple[Any, bool]:
    """A neighbour of the number in this type, and the side of it that gives the number's place."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            nearest = np.array(float(number)).astype(dtype)
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        number = math.inf if number != number else number
        nearest = np.array(int(min(max(number, least), most)), dtype)
    held = float(nearest) if dtype in FLOATS else int(nearest)
    return nearest, held < number or (right and not held > number)
