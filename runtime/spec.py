"""Where an array's elements lie in its buffer."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dsl.limits import MAX_EXTENT
from ..dsl.types import TYPE_OF_DTYPE
from .device import Device

Shape = tuple[int, ...]

COMPLEX64: np.dtype[Any] = np.dtype(np.complex64)
# What a device array can hold, and how messages spell each. The language itself has no complex type.
DTYPE_NAMES = {dtype: str(scalar) for dtype, scalar in TYPE_OF_DTYPE.items()} | {COMPLEX64: "complex64"}


def can_assign(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """NumPy's "same_kind" rule, with bf16 as a float like the others."""
    kinds = [TYPE_OF_DTYPE[each].kind if each != COMPLEX64 else "complex" for each in (source, target)]
    order = ("bool", "unsigned", "signed", "float", "complex")
    return order.index(kinds[0]) <= order.index(kinds[1])


class Spec:
    """All that a launch needs to know of an array, but for where its buffer is.

    Equal specs are nearly always one object, so a launch can look its plan up by their identity.
    Strides and the offset count elements.
    """

    __slots__ = ("contiguous", "device", "dtype", "offset", "reach", "shape", "size", "strides")

    def __init__(
        self, device: Device, dtype: np.dtype[Any], shape: Shape, strides: Shape | None, offset: int
    ) -> None:
        shape = tuple(map(operator.index, shape))
        self.device, self.dtype, self.shape, self.offset = device, dtype, shape, offset
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative extent")
        self.size = math.prod(shape)
        dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if strides is None or not self.size:
            strides = dense
        # The stride of an axis with one element means nothing.
        self.strides = tuple(d if n == 1 else s for n, s, d in zip(shape, strides, dense, strict=True))
        self.contiguous = self.strides == dense
        low, high = self.bounds
        # The same bounds in bytes, counted from the array's first element.
        self.reach = (low - offset) * dtype.itemsize, (high - offset) * dtype.itemsize
        if max(self.size, high, high - low, *shape) > MAX_EXTENT:
            raise ValueError(f"an array of shape {shape} spans more than the limit of {MAX_EXTENT} elements")

    @property
    def bounds(self) -> tuple[int, int]:
        """The first element of the buffer that the array touches, and one past the last."""
        if not self.size:
            return self.offset, self.offset
        reach = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(0, r) for r in reach), self.offset + sum(max(0, r) for r in reach) + 1


spec_for = functools.lru_cache(maxsize=4096)(Spec)


def _index(array: NDArray[Any], parts: tuple[Any, ...]) -> NDArray[Any]:
    key = tuple(slice(*part) if isinstance(part, tuple) else part for part in parts)
    return array[key if ... in key else (*key, ...)]


_TRANSFORMS: dict[str, Callable[[NDArray[Any], Any], NDArray[Any]]] = {
    "index": _index,
    "reshape": lambda array, shape: array.reshape(shape, copy=False),
    "transpose": np.transpose,
    "view": lambda array, dtype: array.view(dtype),
    "broadcast": np.broadcast_to,
    "part": getattr,
    "pairs": lambda array, _: array[..., None].view(np.float32),
}


@functools.lru_cache(maxsize=4096)
def view_spec(spec: Spec, transform: str, argument: Any) -> Spec:
    """NumPy works out a view's geometry, on a stand-in whose memory must never be touched."""
    try:
        dtype, shape, strides, shift = _transformed(spec, transform, argument)
    except Exception as error:
        # A debugger that printed the stand-in would crash, so the frames that hold it are dropped.
        raise error.with_traceback(None) from None
    start = spec.offset * spec.dtype.itemsize + shift
    if any(step % dtype.itemsize for step in (start, *strides)):
        raise ValueError(f"a view as {dtype} must start, and step, on multiples of {dtype.itemsize} bytes")
    return spec_for(
        spec.device,
        dtype,
        shape,
        tuple(stride // dtype.itemsize for stride in strides),
        start // dtype.itemsize,
    )


def _transformed(spec: Spec, transform: str, argument: Any) -> tuple[np.dtype[Any], Shape, Shape, int]:
    """The view's dtype, shape, strides, and how far its first element has moved, in bytes."""
    size = spec.dtype.itemsize
    # `as_strided` keeps only NumPy's own dtypes.
    words = np.lib.stride_tricks.as_strided(
        np.empty(1, f"u{size}"), spec.shape, [s * size for s in spec.strides]
    )
    view = _TRANSFORMS[transform](words.view(spec.dtype), argument)
    if not view.size:
        return view.dtype, view.shape, (0,) * view.ndim, -spec.offset * size
    strides = tuple(
        stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)
    )
    return view.dtype, view.shape, strides, view.ctypes.data - words.ctypes.data


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False
