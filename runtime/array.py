"""Arrays on a device, and views of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..dsl.limits import MAX_EXTENT
from ..dsl.types import TYPE_OF_DTYPE, Vector, as_type
from .device import Device
from .discovery import current_device
from .discovery import device as find_device
from .memory import Buffer

Shape = tuple[int, ...]
# Operations that need kernels. The layers above fill this in, as they depend on this one.
OPERATIONS: dict[str, Callable[..., Any]] = {}


class Spec:
    """All that a launch needs to know of an array, but for where its buffer is.

    Equal specs are nearly always one object, so a launch can look its plan up by their identity.
    Strides and the offset count elements.
    """

    __slots__ = ("contiguous", "device", "dtype", "offset", "shape", "size", "strides")

    def __init__(
        self, device: Device, dtype: np.dtype[Any], shape: Shape, strides: Shape | None, offset: int
    ) -> None:
        self.device, self.dtype, self.shape, self.offset = device, dtype, shape, offset
        self.size = math.prod(shape)
        dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if strides is None or not self.size:
            strides = dense
        # The stride of an axis with one element means nothing.
        self.strides = tuple(d if n == 1 else s for n, s, d in zip(shape, strides, dense, strict=True))
        self.contiguous = self.strides == dense
        low, high = self.bounds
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


class DeviceArray:
    """An array in a device's memory. Make one with `ff.asarray`, `ff.empty` or `ff.zeros`."""

    __slots__ = ("__weakref__", "_buffer", "_handle", "_spec")
    __module__ = "fourfold"
    __array_ufunc__ = None

    def __init__(self, buffer: Buffer, spec: Spec) -> None:
        self._buffer, self._spec, self._handle = buffer, spec, buffer.handle
        if spec.offset and buffer.size:
            self._handle = spec.device.handle_at(buffer.handle, spec.offset * spec.dtype.itemsize)

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def nbytes(self) -> int:
        return self._spec.size * self._spec.dtype.itemsize

    @property
    def strides(self) -> Shape:
        """In bytes, as in NumPy."""
        return tuple(stride * self.dtype.itemsize for stride in self._spec.strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def numpy(self) -> NDArray[Any]:
        """Wait for the device, and return a copy on the host."""
        result = np.empty(self.shape, self.dtype)
        if self.size:
            dense = self if self._spec.contiguous else self.copy()
            start = dense._spec.offset * self.dtype.itemsize
            self.device.download(dense._buffer.handle, start, result.reshape(-1).view(np.uint8))
            self.device.raise_failures()
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a device array can't be read on the host without a copy")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def item(self) -> Any:
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __reduce__(self) -> tuple[Callable[..., DeviceArray], tuple[NDArray[Any]]]:
        return upload, (self.numpy(),)

    def copy(self) -> DeviceArray:
        """A contiguous copy on the same device."""
        result = empty(self.shape, self.dtype, self.device)
        OPERATIONS["assign"](result, self)
        return result

    def _viewed(self, transform: Callable[[NDArray[Any]], NDArray[Any]]) -> DeviceArray:
        """Let NumPy work out a view's geometry, on a stand-in whose memory is never touched."""
        stand_in = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        view = transform(stand_in)
        start = self._spec.offset * self.dtype.itemsize + view.ctypes.data - stand_in.ctypes.data
        if any(step % view.itemsize for step in (start, *view.strides)):
            raise ValueError(
                f"a view as {view.dtype} must start, and step, on multiples of {view.itemsize} bytes"
            )
        strides = tuple(stride // view.itemsize for stride in view.strides)
        offset = start // view.itemsize if view.size else 0
        return DeviceArray(self._buffer, spec_for(self.device, view.dtype, view.shape, strides, offset))

    def __getitem__(self, key: Any) -> DeviceArray:
        """A view, by integers, slices, `...` and None."""
        parts = tuple(map(_basic_index, key if isinstance(key, tuple) else (key,)))
        return self._viewed(lambda array: array[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not isinstance(value, DeviceArray):
            value = upload(np.asarray(value, self.dtype), self.device)
        if value.dtype != self.dtype:
            raise TypeError(f"can't assign {value.dtype} values into an array of {self.dtype}")
        source = value.copy() if value._buffer is self._buffer or value._buffer.owner is not None else value
        OPERATIONS["assign"](target, source._viewed(lambda array: np.broadcast_to(array, target.shape)))

    def reshape(self, *shape: int | Sequence[int], copy: bool | None = None) -> DeviceArray:
        """As in NumPy: a view if the strides allow one; otherwise a copy, unless `copy` is False."""
        extents: Any = shape[0] if len(shape) == 1 else shape
        if copy:
            return self.copy().reshape(extents)
        try:
            return self._viewed(lambda array: array.reshape(extents, copy=False))
        except ValueError:
            if copy is False or self._spec.contiguous:
                raise
        return self.copy().reshape(extents)

    def transpose(self, *axes: Any) -> DeviceArray:
        return self._viewed(lambda array: array.transpose(*axes))

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    def view(self, dtype: Any) -> DeviceArray:
        """The same memory as another type."""
        return self._viewed(lambda array: array.view(element_dtype(dtype)))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.backend != "cuda":
            raise AttributeError(f"an array on {self.device} has no CUDA interface")
        self.device.synchronize()
        data = (self._handle or 0, False)
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": data,
        }


def _basic_index(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise IndexError(
            f"a device array is indexed by integers, slices, ... and None, not {type(part).__name__}"
        )
    return operator.index(part)


def element_dtype(spelling: Any) -> np.dtype[Any]:
    """The dtype for `ff.f32`, `float`, or anything that NumPy takes. Python's int and float are 32 bits wide."""
    scalar = as_type(spelling)
    dtype: np.dtype[Any] = scalar.dtype if scalar else np.dtype(spelling)
    if dtype not in TYPE_OF_DTYPE:
        names = ", ".join(str(known) for known in TYPE_OF_DTYPE.values())
        raise TypeError(f"a device array can't hold {dtype}; it holds {names}, in native byte order")
    return dtype


def empty(shape: int | Sequence[int], dtype: Any = float, device: Device | str | None = None) -> DeviceArray:
    """An array whose contents are not set. A vector type adds an axis for its components."""
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(extent < 0 for extent in extents):
        raise ValueError(f"the shape {extents} has a negative extent")
    if isinstance(dtype, type) and issubclass(dtype, Vector):
        extents, dtype = (*extents, dtype.length), dtype.element
    spec = spec_for(find_device(device), element_dtype(dtype), extents, None, 0)
    return DeviceArray(spec.device.pool.take(spec.size * spec.dtype.itemsize), spec)


def zeros(shape: int | Sequence[int], dtype: Any = float, device: Device | str | None = None) -> DeviceArray:
    """An array of zeros."""
    array = empty(shape, dtype, device)
    if array.size:
        array.device.clear(array._buffer.handle, array._buffer.size)
    return array


def upload(host: NDArray[Any], device: Device | None = None) -> DeviceArray:
    array = empty(host.shape, host.dtype, device or current_device())
    if array.size:
        array.device.upload(array._buffer.handle, np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    return array
