"""Turning the axes that an op works along into contiguous rows, and its results back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from fourfold import lang as ff

from ..arguments import integer
from .keys import ORDERED


def check_ordered(op: str, name: str, array: ff.DeviceArray | None) -> None:
    if array is None:
        raise TypeError(f"{op}: '{name}' must be an array, not None")
    if array.dtype not in ORDERED:
        raise TypeError(f"{op}: '{name}' must hold real numbers or bools, not {array.dtype}")


def checked_axis(op: str, x: ff.DeviceArray, axis: Any) -> int:
    if not x.ndim:
        raise ValueError(f"{op}: 'x' must have at least one axis")
    return integer(op, "axis", axis, -x.ndim, x.ndim - 1) % x.ndim


def dense(array: ff.DeviceArray, rows: int, cols: int) -> ff.DeviceArray:
    """The elements as contiguous rows: a view where they lie so already, or else a copy."""
    flat, size = array.reshape(rows, cols), array.dtype.itemsize
    is_dense = flat.strides[1] == size and (rows == 1 or flat.strides[0] == cols * size)
    return flat if is_dense else flat.copy()


def _moved_last(array: ff.DeviceArray, axes: tuple[int, ...]) -> ff.DeviceArray:
    if axes == (array.ndim - 1,):
        return array
    return array.transpose((*(axis for axis in range(array.ndim) if axis not in axes), *axes))


def rows_along(x: ff.DeviceArray, *axes: int) -> ff.DeviceArray:
    """A row for each line of a non-empty array along these axes."""
    cols = math.prod(x.shape[axis] for axis in axes)
    return dense(_moved_last(x, axes), x.size // cols, cols)


@contextlib.contextmanager
def written_along(call: ff.Operands, axis: int, *results: ff.DeviceArray | None) -> Iterator[list[Any]]:
    """Contiguous rows to write in place of each result's lines along an axis. None stays None."""
    rows: list[Any] = []
    copies = []
    for result in results:
        if result is not None:
            cols = result.shape[axis]
            if math.prod(result.shape[axis + 1 :]) > 1:
                target = _moved_last(result, (axis,))
                copies.append((target, result := call.empty(target.shape, result.dtype)))
            result = result.reshape(-1, cols)
        rows.append(result)
    yield rows
    for target, scratch in copies:
        target[...] = scratch
