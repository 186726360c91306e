"""Finding a value's bin, exactly, whatever a device does to NaN, subnormals and rounding.

A value is compared as a key: an i32 in the same order, or for 64 bits the type that NumPy compares in.
Arithmetic only guesses the bin. Unless the guess is clear of both edges, a table of keys decides.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourfold import lang as ff
from fourfold.lang import f32, f64, i32, i64, u32, u64

from .indices import MOST

_F32 = np.finfo(np.float32)


@ff.func
def key_of(value: Any) -> Any:
    if type(value) is f32:
        # Both zeros have one key, and NaN lies beyond the infinities.
        bits = ff.bitcast(value, i32)
        return -(bits & MOST) if bits < 0 else bits
    elif type(value) is u32:
        return i32(value ^ 0x80000000)
    elif type(value) is i64 or type(value) is u64:
        return f64(value)
    else:
        return value


@ff.func
def bin_of(value: Any, starts: Any, first: Any, last: Any, low: f32, scale: f32, slack: f32) -> i32:
    """The last bin whose start is not above the value, or -1 unless its key is from `first` to `last`."""
    key = value if type(first) is i64 or type(first) is u64 else key_of(value)
    if not first <= key <= last:
        return -1
    place = (f32(value) - low) * scale
    below = ff.floor(place)
    if abs(place - below - 0.5) < slack:
        return i32(below)
    top = len(starts) - 1
    # Near an edge, the bin is nearly always one of the two beside it.
    near = ff.clamp(i32(place + 0.5), 0, top)
    least, most = max(near - 1, 0), min(near + 1, top)
    least, most = (least if starts[least] <= key else 0), (max(near, least) if key < starts[most] else top)
    while least < most:
        middle = most - (most - least) // 2
        if starts[middle] <= key:
            least = middle
        else:
            most = middle - 1
    return least


class Table(NamedTuple):
    """The arguments of `bin_of`."""

    starts: NDArray[Any]
    first: float
    last: float
    low: float
    scale: float
    slack: float


def table_for(edges: NDArray[Any], dtype: np.dtype[Any]) -> Table | None:
    """For values of `dtype` and edges that don't descend. None if no value can lie between them."""
    given, edges = edges, edges.astype(np.float64)
    if dtype.itemsize == 8:
        keys = given.astype(np.result_type(given, dtype))
        starts, last = keys[:-1], keys[-1]
    elif dtype.kind in "iu":
        shift = 2**31 if dtype == np.uint32 else 0
        ceilings, last = np.ceil(edges[:-1]) - shift, np.floor(edges[-1]) - shift
        if last < -MOST - 1:
            return None
        # A bin that starts above every key would seem to hold the greatest.
        starts = ceilings[ceilings <= MOST].clip(-MOST - 1).astype(np.int32)
        last = np.int32(min(last, MOST))
    else:
        starts, last = _least_keys(edges[:-1]), -_least_keys(-edges[-1:])[0]
    return Table(starts, starts[0].item(), last.item(), *_guess(edges)) if starts.size else None


def _least_keys(edges: NDArray[Any]) -> NDArray[Any]:
    """The key of the least f32 that is not below each edge."""
    with np.errstate(over="ignore"):
        nearest = edges.astype(np.float32)
    bits = nearest.view(np.int32)
    return np.where(bits < 0, -(bits & MOST), bits) + (nearest < edges)


def _guess(edges: NDArray[Any]) -> tuple[float, float, float]:
    """`low`, `scale`, and how far from the middle of a bin a guess can be trusted."""
    bins, first, last = len(edges) - 1, float(edges[0]), float(edges[-1])
    reach, most = max(abs(first), abs(last)), float(_F32.max) / 4
    if not (reach < most and bins / most < last - first):
        return 0.0, 0.0, -1.0
    low, scale = float(np.float32(first)), float(np.float32(bins / (last - first)))
    if scale < _F32.tiny:
        return 0.0, 0.0, -1.0
    unevenness = float(np.abs((edges - low) * scale - np.arange(bins + 1)).max())
    # This covers the value's conversion, any grouping of the arithmetic, and subnormals that are flushed.
    rounding = 4 * float(_F32.eps) * (reach * scale + bins + 1) + 4 * float(_F32.tiny) * scale
    return low, scale, max(-1.0, 0.5 - unevenness - rounding)


def value_of(key: Any, dtype: np.dtype[Any]) -> float:
    """Undoes `key_of`."""
    if dtype.itemsize == 8 or dtype.kind in "iu":
        return float(key) + (2**31 if dtype == np.uint32 else 0)
    return math.copysign(float(np.int32(abs(key)).view(np.float32)), key)
