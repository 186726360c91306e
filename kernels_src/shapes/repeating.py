"""Repeating each element or slice, by one count or by a count of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, i32

from ..arguments import integer
from ..indexing.gathering import gather_into
from ..indexing.indices import MOST, listed, saturated, usable
from .checks import axis_of, is_number, required
from .copying import copy_into
from .layouts import with_extent

__all__ = ["repeat"]


@ff.func
def as_count(count: Any) -> i32:
    return saturated(count)


@ff.func
def add_counts(a: i32, b: i32) -> i32:
    """A negative count, or else a sum too large for any array, reaches the total."""
    if a < 0 or b < 0:
        return min(a, b)
    return a + min(b, MOST - a)


_running_totals = ff.scan(add_counts, map=as_count, name="repeat")
repeat_ends_i32 = _running_totals.kernel(i32)


@ff.kernel
def find_owners(ends: Array[i32], owners: Array[i32]) -> None:
    """For each place, the first run that ends after it. With a search, no long run holds up a thread."""
    place = ff.global_id()
    low, high = 0, len(ends) - 1
    while low < high:
        middle = low + (high - low) // 2
        if ends[middle] > place:
            high = middle
        else:
            low = middle + 1
    owners[place] = low


def repeat(x: Any, repeats: Any, axis: int | None = None, *, out: Any = None) -> Any:
    """As `np.repeat`. With a count for each slice, the host waits for their sum: the result's length."""
    is_uniform = is_number(repeats)
    call = ff.Operands("repeat", x=x, repeats=None if is_uniform else listed(repeats), out=out)
    x, counts = required("repeat", "x", call.arrays[0]), call.arrays[1]
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_of("repeat", axis, x.ndim))
    extent = x.shape[axis]
    if not is_uniform:
        counts = usable("repeat", "repeats", counts)
        if counts.shape not in ((), (1,), (extent,)):
            raise ValueError(
                f"repeat: 'repeats' must hold 1 or {extent} counts, but its shape is {counts.shape}"
            )
        if counts.size > 1:
            return _by_counts(call, x, axis, counts)
        repeats = counts.item() if counts.size else 0
    count = integer("repeat", "repeats", repeats, 0)
    result = call.output(with_extent(x.shape, axis, extent * count), x.dtype)
    if result.size:
        shape = with_extent(x.shape, axis, extent, count)
        copy_into(
            result.reshape(shape), ff.broadcast_to(x.reshape(with_extent(x.shape, axis, extent, 1)), shape)
        )
    return call.finish()


def _by_counts(call: ff.Operands, x: ff.DeviceArray, axis: int, counts: ff.DeviceArray) -> Any:
    ends = _running_totals(counts)
    if (total := int(ends[-1])) < 0:
        raise ValueError("repeat: 'repeats' must not hold a negative count")
    if total == MOST:
        raise ValueError("repeat: the counts add up to more than an array can hold")
    result = call.output(with_extent(x.shape, axis, total), x.dtype)
    if result.size:
        owners = call.empty((total,), np.int32)
        find_owners(ends, owners, threads=total)
        gather_into("repeat", result, x, axis, owners)
    return call.finish()
