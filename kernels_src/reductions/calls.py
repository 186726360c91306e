"""What the host functions of reductions share: axes, the types of totals, and complex numbers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fourfold import lang as ff
from fourfold.lang import bf16, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64

from ..arguments import check_dtype

BOOL, COMPLEX = np.dtype(bool), np.dtype(np.complex64)
_WIDENED: Any = {bool: i32, i8: i32, i16: i32, u8: u32, u16: u32}
_KEPT: Any = (f32, f16, bf16, f64, i32, u32, i64, u64)
# By an array's dtype: the type of its elements, of their sum, and of their mean.
ELEMENT: dict[Any, Any] = {np.dtype(each): each for each in (*_KEPT, *_WIDENED)}
TOTAL = {dtype: _WIDENED.get(each, each) for dtype, each in ELEMENT.items()}
MEAN = {
    dtype: each if each in (f16, bf16) else f64 if dtype.itemsize == 8 else f32
    for dtype, each in ELEMENT.items()
}
NUMBERS = dict.fromkeys(dtype for dtype in ELEMENT if dtype != BOOL)


def check_real(op: str, name: str, array: ff.DeviceArray) -> None:
    if array is None or array.dtype != BOOL:
        check_dtype(op, name, array, NUMBERS)


def chosen_type(op: str, dtype: Any, allowed: Collection[Any]) -> Any:
    """The type for a `dtype` argument. As everywhere, Python's int and float are 32 bits wide."""
    found = np.dtype(i32 if dtype is int else f32 if dtype is float else dtype)
    if found not in allowed:
        wanted = ", ".join(str(ELEMENT[each]) for each in allowed)
        raise TypeError(f"{op}: 'dtype' must be one of {wanted}, not {dtype!r}")
    return ELEMENT[found]


def axes_of(op: str, axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    given = axis if isinstance(axis, tuple | list) else (axis,)
    return normalize_axis_tuple([one_axis(op, each) for each in given], rank, op)


def one_axis(op: str, axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"{op}: an axis must be an integer, not {axis!r}")
    return int(axis)


def reduced_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    if keepdims:
        return tuple([1 if k in axes else extent for k, extent in enumerate(shape)])
    return tuple([extent for k, extent in enumerate(shape) if k not in axes])


def computed(dtype: Any) -> Any:
    """The float type in which statistics of such an array are worked out."""
    return f64 if MEAN[dtype] is f64 else f32


def parts(array: ff.DeviceArray) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    return array.real, array.imag


def finish_reduction(
    call: ff.Operands, fold: Any, arguments: tuple[Any, ...], axis: Any, keepdims: bool, dtype: Any
) -> Any:
    """Run `fold` over axes of the call's first array, into its output."""
    shape = call.arrays[0].shape
    axes = axes_of(fold.__name__, axis, len(shape))
    result = call.output(reduced_shape(shape, axes, keepdims), dtype)
    fold(*arguments, axis=axes, keepdims=keepdims, out=parts(result) if result.dtype == COMPLEX else result)
    return call.finish()


def reduce_real(fold: Any, x: Any, axis: Any, keepdims: bool, out: Any, dtype: Any = None) -> Any:
    """A reduction of one array, to `dtype` or else to the array's own type."""
    if type(x) is ff.DeviceArray and out is None and x.dtype in ELEMENT:
        return fold(x, axis=axis, keepdims=keepdims)
    call = ff.Operands(fold.__name__, x=x, out=out)
    (x,) = call.arrays
    check_real(fold.__name__, "x", x)
    return finish_reduction(call, fold, (x,), axis, keepdims, dtype or x.dtype)
