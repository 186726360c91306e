"""Elements of any type as unsigned keys that have the same order.

Kernels here take an array's bits: u8, u16 or u32, with two u32 for each 64-bit element. So a value is moved
unchanged, NaN is safe from a driver that assumes there is none, and 64-bit types need no 64-bit arithmetic.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from ..arguments import FLOATS, dtypes

T = TypeVar("T")
SIGNED = dtypes(ff.i8, ff.i16, ff.i32, ff.i64)
ORDERED = dict.fromkeys([*FLOATS, *SIGNED, *dtypes(ff.u8, ff.u16, ff.u32, ff.u64), np.dtype(bool)])
_WORDS: dict[int, Any] = {size: np.dtype(f"u{min(size, 4)}") for size in (1, 2, 4, 8)}


class Order(NamedTuple):
    """How bits become a key. For a 64-bit type, these describe the upper word.

    Kernels take the three as separate arguments, which are quicker to launch with than a struct.
    """

    # A float's sign bit; 0 for an integer.
    sign: u32
    # The bits of a float's infinity; all ones for an integer.
    infinity: u32
    # The key's bits to invert: a signed integer's highest, and then all of them to descend.
    flip: u32


@functools.cache
def order_of(dtype: np.dtype[Any], descending: bool = False) -> tuple[int, int, int]:
    """The fields of `Order`."""
    highest = 1 << (8 * min(dtype.itemsize, 4) - 1)
    flip = 2 * highest - 1 if descending else 0
    if dtype in FLOATS:
        return highest, int(np.array([np.inf], dtype).view(_WORDS[dtype.itemsize])[-1]), flip
    return 0, 2**32 - 1, flip ^ highest if dtype in SIGNED else flip


def bits_of(array: ff.DeviceArray) -> ff.DeviceArray:
    """A view of an array whose last axis is contiguous. That axis doubles for a 64-bit type."""
    return array.view(_WORDS[array.dtype.itemsize])


@ff.func
def key_of(bits: u32, order: Order) -> u32:
    """Both zeros get one key, and every NaN gets the one after infinity's."""
    magnitude = bits & ~order.sign
    key = order.sign - magnitude if bits & order.sign != 0 else order.sign + magnitude
    return (order.sign + order.infinity + 1 if magnitude > order.infinity else key) ^ order.flip


@ff.func
def load_key(x: Array[T], row: i32, col: i32, order: Order, WORDS: Const[int]) -> tuple[u32, u32]:
    """An element's key as an upper and a lower word. Only elements of two words use the lower."""
    if WORDS == 1:
        return key_of(u32(x[row, col]), order), u32(0)
    low, high = u32(x[row, 2 * col]), u32(x[row, 2 * col + 1])
    magnitude = high & ~order.sign
    if order.sign != 0 and (magnitude | u32(low != 0)) > order.infinity:
        high, low = order.sign + order.infinity + 1, u32(0)
    elif high & order.sign != 0:
        high, low = order.sign - magnitude - u32(low != 0), 0 - low
    else:
        high += order.sign
    # The lowest bit of `flip` tells whether the order descends.
    return high ^ order.flip, low ^ (0 - (order.flip & 1))


@ff.func
def key_bits(x: Array[T]) -> int:
    return 8 if x.dtype is ff.u8 else 16 if x.dtype is ff.u16 else 32


@ff.func
def store_bits(x: Array[T], row: i32, col: i32, bits: u32) -> None:
    if x.dtype is u32:
        x[row, col] = bits
    else:
        x[row, col] = i32(bits)


@ff.kernel
def wide_key_words(
    x: Array[u32], indices: Array[i32], words: Array[u32], upper: bool, sign: u32, infinity: u32, flip: u32
) -> None:
    """The lower word of each 64-bit element's key, or the upper word of the one that `indices` names."""
    row, col = ff.global_id(0), ff.global_id(1)
    high, low = load_key(x, row, indices[row, col] if upper else col, Order(sign, infinity, flip), 2)
    words[row, col] = high if upper else low


@ff.kernel
def take_along_rows(x: Array[T], indices: Array[i32], out: Array[T], WORDS: Const[int]) -> None:
    """`out[row, col] = x[row, indices[row, col]]`, for elements of `WORDS` words. A thread for each."""
    row, col = ff.global_id(0), ff.global_id(1)
    for word in ff.unroll(range(WORDS)):
        out[row, WORDS * col + word] = x[row, WORDS * indices[row, col] + word]


take_along_rows_u32 = take_along_rows.specialize(T=u32, WORDS=1)


def words_in(array: ff.DeviceArray) -> int:
    return 2 if array.dtype.itemsize == 8 else 1


def take(x: ff.DeviceArray, indices: ff.DeviceArray, out: ff.DeviceArray) -> None:
    take_along_rows(bits_of(x), indices, bits_of(out), words_in(x), threads=out.shape)
