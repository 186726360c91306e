"""Arrays on a device, and views of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..dsl.types import Vector, as_type
from .device import Device
from .discovery import current_device
from .discovery import device as find_device
from .errors import DeviceError
from .memory import Buffer
from .spec import COMPLEX64, DTYPE_NAMES, Shape, Spec, spec_for, view_spec
from .steps import refuse_in_capture

# Operations that need kernels. The layers above fill this in, as they depend on this one.
OPERATIONS: dict[str, Callable[..., Any]] = {}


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
        refuse_in_capture("read an array")
        result = np.empty(self.shape, self.dtype)
        if self.size:
            self._buffer.before_use(self.device)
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

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __reduce__(self) -> tuple[Callable[..., DeviceArray], tuple[NDArray[Any]]]:
        return upload, (self.numpy(),)

    def copy(self) -> DeviceArray:
        """A contiguous copy on the same device."""
        result = empty(self.shape, self.dtype, self.device)
        OPERATIONS["assign"](result, self)
        return result

    def _viewed(self, *transform: Any) -> DeviceArray:
        return DeviceArray(self._buffer, view_spec(self._spec, *transform))

    def __getitem__(self, key: Any) -> DeviceArray:
        """A view, by integers, slices, `...` and None."""
        parts = tuple(map(_basic_index, key if isinstance(key, tuple) else (key,)))
        return self._viewed("index", parts)

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not isinstance(value, DeviceArray):
            value = upload(np.asarray(value, self.dtype), self.device)
        if value.device is not self.device:
            raise DeviceError(f"can't assign values on {value.device} into an array on {self.device}")
        if value.dtype != self.dtype:
            raise TypeError(f"can't assign {value.dtype} values into an array of {self.dtype}")
        source = value.copy() if overlaps(target, value) else value
        OPERATIONS["assign"](target, broadcast_to(source, target.shape))

    def reshape(self, *shape: int | Sequence[int], copy: bool | None = None) -> DeviceArray:
        """As in NumPy: a view if the strides allow one; otherwise a copy, unless `copy` is False."""
        extents = _integers(shape[0] if len(shape) == 1 else shape)
        if copy:
            return self.copy().reshape(extents)
        try:
            return self._viewed("reshape", extents)
        except ValueError:
            if copy is False or self._spec.contiguous:
                raise
        return self.copy().reshape(extents)

    def transpose(self, *axes: int | Sequence[int]) -> DeviceArray:
        order = _integers(axes[0] if len(axes) == 1 else axes) if axes else None
        return self._viewed("transpose", order)

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    def view(self, dtype: Any) -> DeviceArray:
        """The same memory as another type."""
        return self._viewed("view", element_dtype(dtype))

    @property
    def real(self) -> DeviceArray:
        """A view of the real parts."""
        return self._viewed("part", "real") if self._spec.dtype == COMPLEX64 else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> DeviceArray:
        """A view of the imaginary parts, or new zeros if the array is not complex."""
        if self._spec.dtype == COMPLEX64:
            return self._viewed("part", "imag")
        return zeros(self.shape, self.dtype, self.device)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype != COMPLEX64:
            raise TypeError(f"an array of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    def __dlpack_device__(self) -> tuple[int, int]:
        from . import dlpack

        return dlpack.place_of(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """CUDA and the interpreter share their memory. Any device gives a copy on the host, if asked."""
        from . import dlpack

        return dlpack.export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.backend != "cuda":
            raise AttributeError(f"an array on {self.device} has no CUDA interface")
        self.device.synchronize()
        self.device.pool.lend(self._buffer)
        data = (self._handle or 0, False)
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": data,
        }


def overlaps(a: DeviceArray, b: DeviceArray) -> bool:
    """Whether the stretches that two arrays span, of one device's memory, have a byte in common."""
    if a._buffer is b._buffer:
        distance = b._spec.offset * b.dtype.itemsize - a._spec.offset * a.dtype.itemsize
    elif a._buffer.owner is None and b._buffer.owner is None:
        return False
    else:
        # Memory from another library may come in two buffers, so only addresses can tell.
        distance = (b._handle or 0) - (a._handle or 0)
    (a_low, a_high), (b_low, b_high) = a._spec.reach, b._spec.reach
    return bool(a._spec.size and b._spec.size and a_low - b_high < distance < a_high - b_low)


def identical(a: DeviceArray, b: DeviceArray) -> bool:
    """Whether two arrays that share memory have the same elements in the same places."""
    same_start = a._handle == b._handle if type(a._handle) is int else a._spec.offset == b._spec.offset
    return bool(same_start and (a.dtype, a.shape, a._spec.strides) == (b.dtype, b.shape, b._spec.strides))


def broadcast_to(array: DeviceArray, shape: Sequence[int]) -> DeviceArray:
    """A view with this shape, by NumPy's rules."""
    return array if array._spec.shape == shape else array._viewed("broadcast", _integers(shape))


def _integers(given: Any) -> Shape:
    if type(given) is int:
        return (given,)
    return tuple(map(operator.index, given if type(given) is tuple or np.iterable(given) else (given,)))


def _basic_index(part: Any) -> Any:
    """One part of an index, in a form that can be hashed: a slice becomes a tuple."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        return tuple(n if n is None else operator.index(n) for n in (part.start, part.stop, part.step))
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise IndexError(
            f"a device array is indexed by integers, slices, ... and None, not {type(part).__name__}"
        )
    return operator.index(part)


def element_dtype(spelling: Any) -> np.dtype[Any]:
    """The dtype for `ff.f32` or anything that NumPy takes. Python's numbers have 32-bit parts."""
    if isinstance(spelling, np.dtype) and spelling in DTYPE_NAMES:
        return spelling
    if spelling is complex:
        return COMPLEX64
    scalar = as_type(spelling)
    dtype: np.dtype[Any] = scalar.dtype if scalar else np.dtype(spelling)
    if dtype not in DTYPE_NAMES:
        names = ", ".join(DTYPE_NAMES.values())
        raise TypeError(f"a device array can't hold {dtype}; it holds {names}, in native byte order")
    return dtype


def empty(shape: int | Sequence[int], dtype: Any = float, device: Device | str | None = None) -> DeviceArray:
    """An array whose contents are not set. A vector type adds an axis for its components."""
    extents = _integers(shape)
    if isinstance(dtype, type) and issubclass(dtype, Vector):
        extents, dtype = (*extents, dtype.length), dtype.element
    spec = spec_for(find_device(device), element_dtype(dtype), extents, None, 0)
    return DeviceArray(spec.device.pool.take(spec.size * spec.dtype.itemsize), spec)


def zeros(shape: int | Sequence[int], dtype: Any = float, device: Device | str | None = None) -> DeviceArray:
    """An array of zeros."""
    array = empty(shape, dtype, device)
    if array.size:
        array.device.clear_buffer(array._buffer)
    return array


def upload(host: NDArray[Any], device: Device | None = None) -> DeviceArray:
    array = empty(host.shape, host.dtype, device or current_device())
    if array.size:
        array.device.fill_buffer(array._buffer, np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    return array
