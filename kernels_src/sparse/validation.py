"""Taking in a user's arrays. Indices are copied and checked once, so that no later kernel has to."""

from __future__ import annotations

from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, i32

from ..arguments import check_dtype, dtypes, integer
from .pattern import row_of

REALS = dtypes(ff.f32, ff.f64)
# An extent's `indptr` must fit in an array.
_MOST_EXTENT = 2**31 - 2**24 - 1
_NOWHERE = 2**31 - 1


@ff.kernel
def check_pointers(indptr: Array[i32], size: i32, fault: Array[i32]) -> None:
    """Lower `fault[0]` to the first place where `indptr` fails to rise from 0 to `size`. A thread each."""
    i = ff.global_id()
    value, before = indptr[i], indptr[max(i - 1, 0)]
    if value < before or value > size or (i == 0 and value != 0) or (i == len(indptr) - 1 and value != size):
        ff.atomic_min(fault, 0, i)


@ff.kernel
def check_indices(indices: Array[i32], extent: i32, fault: Array[i32]) -> None:
    """Lower `fault[0]` to the first place whose index is out of range. Launch a thread for each."""
    i = ff.global_id()
    if not 0 <= indices[i] < extent:
        ff.atomic_min(fault, 0, i)


@ff.kernel
def check_order(indptr: Array[i32], indices: Array[i32], fault: Array[i32]) -> None:
    """Lower `fault[0]` to the first entry that is not above the one before it in its row. A thread each."""
    i = ff.global_id()
    if i > 0 and indices[i] <= indices[i - 1] and indptr[row_of(indptr, i)] != i:
        ff.atomic_min(fault, 0, i)


def checked_shape(op: str, shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"{op}: 'shape' must be a pair of integers, not {shape!r}")
    return integer(op, "shape", shape[0], 0, _MOST_EXTENT), integer(op, "shape", shape[1], 0, _MOST_EXTENT)


def _is_resident(value: Any) -> bool:
    return isinstance(value, ff.DeviceArray) or getattr(value, "is_cuda", False)


def device_for(device: Any, *values: Any) -> Any:
    """The device that was asked for, or else that of the first array on one, or else the current one."""
    held = (ff.asarray(value).device for value in values if _is_resident(value))
    return ff.device(next(held, None) if device is None else device)


def values_on(op: str, name: str, value: Any, dtype: Any, device: Any) -> ff.DeviceArray:
    """An array of floats, which may be the caller's own."""
    if value is None:
        raise TypeError(f"{op}: '{name}' must be an array, not None")
    if dtype is not None and (dtype := ff.element_dtype(dtype)) not in REALS:
        raise TypeError(f"{op}: 'dtype' must be f32 or f64, not {dtype}")
    if dtype is not None and "complex" in str(getattr(value, "dtype", "")):
        raise TypeError(f"{op}: '{name}' must hold real numbers, not {value.dtype}")
    array = ff.asarray(value, None if _is_resident(value) else dtype, device)
    array = array if dtype is None else array.astype(dtype, copy=False)
    check_dtype(op, name, array, REALS)
    if array.dtype == np.float64 and "f64" not in device.limits.wide_types:
        raise TypeError(f"{op}: '{name}' holds f64, which {device} lacks; pass dtype=ff.f32")
    return array


def own_values(op: str, value: Any, dtype: Any, device: Any, size: int) -> ff.DeviceArray:
    data = values_on(op, "data", value, dtype, device)
    if data.shape != (size,):
        raise ValueError(f"{op}: 'data' must have shape {(size,)}, a value for each index, not {data.shape}")
    return data.copy() if _is_resident(value) else data


def own_indices(op: str, name: str, value: Any, device: Any) -> ff.DeviceArray:
    """A copy in i32. What does not fit becomes a number that no check passes."""
    array: Any = ff.asarray(value) if _is_resident(value) else np.asarray(value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{op}: '{name}' must hold integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{op}: '{name}' must have one axis, not {array.ndim}")
    if array.dtype.itemsize == 8 and array.size:
        if isinstance(array, ff.DeviceArray) and "i64" not in array.device.limits.wide_types:
            array = array.numpy()
        array = array.clip(-1 if array.dtype.kind == "i" else 0, _NOWHERE)
    return ff.asarray(array.astype(np.int32), device=device)


def _faults(device: Any, count: int) -> ff.DeviceArray:
    return ff.asarray(np.full(count, _NOWHERE, np.int32), device=device)


def _refuse_index(op: str, name: str, place: int, extent: int) -> None:
    if place != _NOWHERE:
        raise IndexError(f"{op}: {name}[{place}] is out of range for an axis of {extent}")


def check_coordinates(op: str, row: ff.DeviceArray, col: ff.DeviceArray, shape: tuple[int, int]) -> None:
    if len(row) != len(col):
        raise ValueError(f"{op}: 'row' and 'col' must have one length, not {len(row)} and {len(col)}")
    faults = _faults(row.device, 2)
    check_indices(row, shape[0], faults, threads=len(row))
    check_indices(col, shape[1], faults[1:], threads=len(col))
    for name, place, extent in zip(("row", "col"), faults.tolist(), shape, strict=True):
        _refuse_index(op, name, place, extent)


def check_compressed(op: str, indptr: ff.DeviceArray, indices: ff.DeviceArray, rows: int, cols: int) -> bool:
    """Whether the indices ascend strictly in each row. The kernels stay in bounds whatever they are given."""
    if len(indptr) != rows + 1:
        raise ValueError(f"{op}: 'indptr' must have {rows + 1} elements for this shape, not {len(indptr)}")
    faults, size = _faults(indptr.device, 3), len(indices)
    check_pointers(indptr, size, faults, threads=rows + 1)
    check_indices(indices, cols, faults[1:], threads=size)
    check_order(indptr, indices, faults[2:], threads=size)
    pointer, index, unsorted = faults.tolist()
    if pointer != _NOWHERE:
        raise ValueError(
            f"{op}: 'indptr' must go from 0 to {size}, the number of indices, and never fall; "
            f"indptr[{pointer}] breaks this"
        )
    _refuse_index(op, "indices", index, cols)
    return bool(unsorted == _NOWHERE)
