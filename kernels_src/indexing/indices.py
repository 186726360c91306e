"""Index arrays: taking them from the caller, and checking their values in a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, i32, i64, u32, u64

from ..arguments import check_dtype, dtypes
from ..shapes.layouts import Halves

Index = TypeVar("Index")
INTEGERS = dtypes(ff.i32, ff.i64, ff.i16, ff.i8, ff.u32, ff.u64, ff.u16, ff.u8)
# No array is this long, so an index that saturates is still out of range.
MOST = 2**31 - 1


@ff.func
def saturated(number: Any) -> i32:
    if type(number) is i64:
        return i32(ff.clamp(number, -MOST - 1, MOST))
    elif type(number) is u64 or type(number) is u32:
        return i32(min(number, MOST))
    else:
        return i32(number)


@ff.func
def resolved(index: Any, extent: i32, wraps: bool) -> tuple[i32, bool]:
    """Where an index points, and whether that is in range. If not, the launch fails, and this gives 0."""
    at = saturated(index)
    if wraps and at < 0:
        at += extent
    is_valid = u32(at) < u32(extent)
    if not is_valid:
        ff.fail(IndexError, "an index is out of range")
    return (at if is_valid else 0), is_valid


@ff.kernel
def narrow_integers(wide: Array[Halves], out: Array[i32], is_signed: bool, must_fit: bool) -> None:
    """64-bit integers as i32, for a device that lacks them. Those that don't fit saturate."""
    i = ff.global_id()
    low, high = i32(wide[i].low), i32(wide[i].high)
    if high == low >> 31 and (is_signed or low >= 0):
        out[i] = low
    else:
        out[i] = -MOST - 1 if is_signed and high < 0 else MOST
        if must_fit:
            ff.fail(OverflowError, "a value does not fit in i32, and this device can't compute with more")


@ff.kernel
def append_coordinate(
    index: Array[Index], flat: Array[i32], extent: i32, wraps: bool, is_first: bool
) -> None:
    """Turns row-major positions among some axes into those among one axis more."""
    i = ff.global_id()
    at, _ = resolved(index[i], extent, wraps)
    flat[i] = at if is_first else flat[i] * extent + at


append_coordinate_i32 = append_coordinate.specialize(Index=i32)


def narrowed(array: ff.DeviceArray, must_fit: bool = False) -> ff.DeviceArray:
    result = ff.empty(array.shape, i32, array.device)
    halves = array.reshape(-1, 1).view(u32)
    narrow_integers(halves, result.reshape(-1), array.dtype.kind == "i", must_fit, threads=array.size)
    return result


def listed(index: Any) -> Any:
    """An integer, or a list of them, as an array. Anything else is left as it is."""
    if not isinstance(index, int | np.integer | list | tuple | range):
        return index
    array = np.asarray(index)
    if array.dtype == object and all(isinstance(each, int) for each in array.flat):
        raise IndexError("an index is out of range")
    return array if array.size else array.astype(np.int32)


def usable(op: str, name: str, array: ff.DeviceArray) -> ff.DeviceArray:
    """An array of integers, in a type that its device can compute with."""
    check_dtype(op, name, array, INTEGERS)
    return (
        narrowed(array)
        if array.dtype.itemsize == 8 and "i64" not in array.device.limits.wide_types
        else array
    )


def refuse_empty_axis(op: str, extent: int, index: ff.DeviceArray) -> None:
    if index.size and not extent:
        raise IndexError(f"{op}: every index is out of range, as the axis is empty")


def flat_positions(op: str, coordinates: Sequence[ff.DeviceArray], shape: Sequence[int], wraps: bool) -> Any:
    """The row-major position of each point, given a vector of coordinates for each axis of `shape`."""
    refuse_empty_axis(op, math.prod(shape), coordinates[0])
    flat = ff.empty(coordinates[0].shape, i32, coordinates[0].device)
    for axis, (index, extent) in enumerate(zip(coordinates, shape, strict=True)):
        append_coordinate(index, flat, extent, wraps, axis == 0, threads=len(flat))
    return flat


def check_now(op: str, index: ff.DeviceArray, extent: int, wraps: bool) -> None:
    """For indices of empty slices. No kernel uses them, and reading an empty result would raise nothing."""
    if index.size:
        flat_positions(op, [index.reshape(-1)], [extent], wraps)[0].item()
