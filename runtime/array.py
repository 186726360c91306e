"""Arrays on a device, and views of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike, NDArray

from ..dsl.types import as_type
from ..dsl.vectors import Vector
from .device import Device
from .discovery import current_device
from .discovery import device as find_device
from .errors import DeviceError
from .memory import Buffer
from .operators import OPERATIONS as OPERATIONS
from .operators import Operators
from .spec import COMPLEX64, DTYPE_NAMES, Shape, Spec, can_assign, may_overlap_itself, spec_for, view_spec
from .steps import refuse_in_capture


class DeviceArray(Operators):
    """An array in a device's memory. Make one with `ff.asarray`, `ff.empty` or `ff.zeros`."""

    __slots__ = ("__weakref__", "_buffer", "_handle", "_spec")
    __module__ = "fourfold"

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
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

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

    def __iter__(self) -> Iterator[DeviceArray]:
        """Views along the first axis."""
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __str__(self) -> str:
        return str(self.numpy())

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

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else str(self)

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer with no axes can stand for a Python int, not {self!r}")
        return int(self.item())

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

    def astype(self, dtype: Any, *, copy: bool = True) -> DeviceArray:
        """`ff.ops.astype`. With `copy=False`, an array that has the type already is given back."""
        if element_dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        result: DeviceArray = OPERATIONS["astype"](self, dtype)
        return result

    def _viewed(self, *transform: Any) -> DeviceArray:
        return DeviceArray(self._buffer, view_spec(self._spec, *transform))

    def __getitem__(self, key: Any) -> DeviceArray:
        """A view, by integers, slices, `...` and None; a copy, if the key has integer arrays or masks."""
        parts = key if isinstance(key, tuple) else (key,)
        if (basic := _basic_key(parts)) is not None:
            return self._viewed("index", basic)
        result: DeviceArray = OPERATIONS["read_at"](self, parts)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        # NumPy would wrap an integer of its own that does not fit.
        basic, value = _basic_key(parts), value.item() if isinstance(value, np.integer) else value
        target = self if basic is None else self._viewed("index", basic)
        if not target._spec.contiguous and may_overlap_itself(target.shape, target.strides):
            raise ValueError("can't assign into an array whose elements overlap, as in a broadcast view")
        if basic is None:
            is_number = isinstance(value, int | float | complex | np.generic)
            OPERATIONS["write_at"](
                self, parts, np.asarray(value, self.dtype) if is_number else self._own(value)
            )
            return
        source = self._own(value)
        if overlaps(target, source):
            # Python ends `x[key] += y` by assigning the view to itself.
            if identical(target, source):
                return
            source = source.copy()
        OPERATIONS["assign"](target, spread_over(source, target.shape))

    def _own(self, value: Any) -> DeviceArray:
        """Values to assign, on this array's device and in its type."""
        if not isinstance(value, DeviceArray):
            if not getattr(value, "is_cuda", False):
                return upload(np.asarray(value, self.dtype), self.device)
            from .interop import asarray

            value = asarray(value)
        source: DeviceArray = value
        if source.device is not self.device:
            raise DeviceError(f"can't assign values on {source.device} into an array on {self.device}")
        if source.dtype != self.dtype and not can_assign(source.dtype, self.dtype):
            raise TypeError(f"can't assign {source.dtype} values into an array of {self.dtype}; use .astype")
        return source if source.dtype == self.dtype else source.astype(self.dtype)

    def fill(self, value: Any) -> None:
        self[...] = value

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

    def ravel(self) -> DeviceArray:
        """The elements on one contiguous axis: a view if the array is contiguous, and otherwise a copy."""
        return self.reshape(self.size, copy=not self._spec.contiguous)

    def flatten(self) -> DeviceArray:
        """A copy with one axis."""
        return self.reshape(self.size, copy=True)

    def squeeze(self, axis: int | Sequence[int] | None = None) -> DeviceArray:
        """A view without some axes of one element, or all of them."""
        ones = [k for k, extent in enumerate(self.shape) if extent == 1]
        axes = ones if axis is None else normalize_axis_tuple(_integers(axis), self.ndim)
        if not set(axes) <= set(ones):
            raise ValueError(f"can't squeeze axis {axis} of shape {self.shape}: it must have one element")
        return self.reshape([extent for k, extent in enumerate(self.shape) if k not in axes], copy=False)

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        order = list(range(self.ndim))
        first, second = normalize_axis_index(first, self.ndim), normalize_axis_index(second, self.ndim)
        order[first], order[second] = second, first
        return self.transpose(order)

    def transpose(self, *axes: int | Sequence[int]) -> DeviceArray:
        order = _integers(axes[0] if len(axes) == 1 else axes) if axes else None
        return self._viewed("transpose", order)

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    @property
    def mT(self) -> DeviceArray:
        return self.swapaxes(-2, -1)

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


def spread_over(values: DeviceArray, shape: Shape) -> DeviceArray:
    """As `broadcast_to`, for an assignment, which also drops leading axes of one element."""
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    try:
        return broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"can't broadcast values of shape {values.shape} into {shape}") from None


def _integers(given: Any) -> Shape:
    if type(given) is int:
        return (given,)
    return tuple(map(operator.index, given if type(given) is tuple or np.iterable(given) else (given,)))


def _basic_key(parts: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A key that makes a view, in a form that can be hashed: a slice becomes a tuple. None for any other."""
    key = []
    for part in parts:
        if isinstance(part, slice):
            part = tuple([n if n is None else operator.index(n) for n in (part.start, part.stop, part.step)])
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            part = operator.index(part)
        elif part is not None and part is not ...:
            return None
        key.append(part)
    return tuple(key)


def element_dtype(spelling: Any) -> np.dtype[Any]:
    """The dtype for `ff.f32` or anything that NumPy takes. Python's numbers have 32-bit parts."""
    if isinstance(spelling, np.dtype) and spelling in DTYPE_NAMES:
        return spelling
    if spelling is complex:
        return COMPLEX64
    if isinstance(spelling, int):
        raise TypeError(f"{spelling} is not a dtype; give a shape as one tuple, as in ff.zeros((4, 4))")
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
