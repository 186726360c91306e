"""Copying between device arrays of any strides."""

from __future__ import annotations

from typing import Any, TypeVar

from ..dsl import language as ff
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
    squeezed = array.reshape([extent for extent in array.shape if extent != 1] or [1], copy=False)
    if array.dtype.itemsize == 8:
        return squeezed[..., None].view(TYPES["u32"])
    return squeezed.view(TYPES[f"u{8 * array.dtype.itemsize}"])


def assign(target: DeviceArray, source: DeviceArray) -> None:
    """`target[...] = source`, for arrays of one shape and type that don't overlap."""
    if target.size:
        if target._spec.contiguous and source._spec.contiguous:
            target, source = target.reshape(-1), source.reshape(-1)
        target, source = _as_bits(target), _as_bits(source)
        copy_elements(target, source, target.ndim, threads=target.shape)


OPERATIONS["assign"] = assign
