"""Copying between device arrays of any strides."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from ..dsl import language as ff
from ..dsl.limits import MAX_RANK
from ..dsl.types import TYPES, Array, Const
from .array import OPERATIONS, DeviceArray
from .kernel import kernel

T = TypeVar("T")


@kernel
def copy_elements(target: Array[T], source: Array[T], RANK: Const[int]) -> None:
    index: Any = ()
    for axis in ff.unroll(range(RANK)):
        index = (*index, ff.global_id(axis))
    target[index] = source[index]


def _as_bits(array: DeviceArray) -> DeviceArray:
    """Unsigned words keep every NaN as it is, and exist on every device."""
    if array.dtype.itemsize == 8:
        return array[..., None].view(TYPES["u32"])
    return array.view(TYPES[f"u{8 * array.dtype.itemsize}"])


def _fewest_axes(target: DeviceArray, source: DeviceArray) -> list[int]:
    """A shape that both can be viewed in. Each rank costs a compilation, and each axis a division."""
    shape: list[int] = []
    steps = None
    for extent, *strides in zip(target.shape, target.strides, source.strides, strict=True):
        if extent > 1:
            merges = steps == [stride * extent for stride in strides]
            shape.append(extent * (shape.pop() if merges else 1))
            steps = strides
    return shape or [1]


def assign(target: DeviceArray, source: DeviceArray) -> None:
    """`target[...] = source`, for arrays of one shape and type that don't overlap."""
    if not target.size:
        return
    # The driver's own copy needs no compiling.
    at_starts = all(
        a._spec.contiguous and not a._spec.offset and a._buffer.owner is None for a in (target, source)
    )
    if at_starts and target.nbytes % 4 == 0:
        target.device.copy_buffer(target._buffer, source._buffer, target.nbytes)
        return
    target, source = _as_bits(target), _as_bits(source)
    shape = _fewest_axes(target, source)
    target, source = target.reshape(shape, copy=False), source.reshape(shape, copy=False)
    for index in np.ndindex(*shape[:-MAX_RANK]):
        copy_elements(target[index], source[index], len(shape) - len(index), threads=tuple(shape[-MAX_RANK:]))


OPERATIONS["assign"] = assign
