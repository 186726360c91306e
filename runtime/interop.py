"""Taking NumPy arrays and PyTorch tensors to a device, and results back."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from . import tensors
from .array import DeviceArray, element_dtype, upload
from .device import Device
from .discovery import cuda_device, current_device
from .discovery import device as find_device
from .errors import DeviceError
from .spec import COMPLEX64, DTYPE_NAMES, may_overlap_itself, spec_for
from .tensors import is_tensor

_Key = TypeVar("_Key")


def _is_masked(value: object) -> bool:
    # Naming `np.ma` would import it, which takes as long as optimising a small kernel.
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def plain_elements(array: NDArray[Any]) -> NDArray[Any]:
    """An array of structs as one of numbers, with an axis for the fields: u32 bits, if their types differ."""
    if array.dtype.names is None:
        return array
    types = set(struct_fields(array.dtype))
    return array[..., None].view(types.pop() if len(types) == 1 else np.uint32)


def struct_fields(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    """The scalars of a struct, which must lie in order with no gaps."""
    if dtype.subdtype is not None:
        return struct_fields(dtype.base) * int(np.prod(dtype.shape))
    if dtype.fields is None or dtype.names is None:
        return [dtype]
    sizes = [dtype[name].itemsize for name in dtype.names]
    offsets = [dtype.fields[name][1] for name in dtype.names]
    if [*offsets, dtype.itemsize] != [0, *itertools.accumulate(sizes)]:
        raise TypeError(f"the fields of {dtype} must lie in order, with no padding")
    return [scalar for name in dtype.names for scalar in struct_fields(dtype[name])]


def dtype_of(name: str, value: Any) -> np.dtype[Any]:
    """The element type of any kind of array argument, as a kernel takes it."""
    dtype = held_dtype(name, value)
    if dtype == COMPLEX64:
        raise TypeError(
            f"'{name}' holds complex64, which only an Array[ff.vec2] takes; or pass its .real and .imag"
        )
    return dtype


def as_pairs(name: str, value: Any) -> Any:
    """A complex array as a view with a last axis of two f32. Any other array is left as it is."""
    if held_dtype(name, value) != COMPLEX64:
        return value
    if isinstance(value, DeviceArray):
        return value._viewed("pairs", None)
    return value[..., None].view(np.float32) if isinstance(value, np.ndarray) else tensors.as_pairs(value)


def held_dtype(name: str, value: Any) -> np.dtype[Any]:
    """The element type that any kind of array has on a device."""
    if isinstance(value, DeviceArray | np.ndarray):
        dtype = plain_elements(value).dtype if isinstance(value, np.ndarray) else value.dtype
        if dtype in DTYPE_NAMES and not _is_masked(value):
            return dtype
    elif is_tensor(value):
        return tensors.dtype_of(name, value)
    else:
        raise TypeError(
            f"'{name}' must be a device array, NumPy array or PyTorch tensor, not {type(value).__name__}"
        )
    raise TypeError(f"'{name}' is a {type(value).__name__} of {value.dtype}, which a kernel can't take")


def device_of(arrays: Mapping[str, Any]) -> Device:
    """Where a call runs: on the device that its arrays are on, or on the current one."""
    homes: dict[Device, str] = {}
    for name, value in arrays.items():
        if isinstance(value, DeviceArray):
            homes.setdefault(value.device, name)
        elif is_tensor(value) and value.is_cuda:
            homes.setdefault(cuda_device(value.get_device()), name)
    if len(homes) > 1:
        places = " and ".join(f"'{name}' is on {home}" for home, name in homes.items())
        raise DeviceError(
            f"one call can't mix devices, but {places}; move one with ff.asarray(x, device=...)"
        )
    return next(iter(homes), None) or current_device()


def on_host(value: Any) -> NDArray[Any]:
    """A view of a NumPy array or CPU tensor."""
    return plain_elements(value) if isinstance(value, np.ndarray) else tensors.as_numpy(value)


def overlapping(ranges: Mapping[_Key, tuple[int, int]]) -> list[list[_Key]]:
    """The keys, grouped so that ranges that overlap are together."""
    groups: list[list[_Key]] = []
    end = 0
    for key, (low, high) in sorted(ranges.items(), key=lambda item: item[1]):
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(key)
        end = max(end, high)
    return groups


class Transfer:
    """A call's array arguments on their device. `finish` brings those that it wrote back to the host."""

    def __init__(
        self, values: Mapping[str, Any], written: Collection[str], device: Device | None = None
    ) -> None:
        self.device = device or device_of(values)
        self.arrays: dict[str, DeviceArray] = {}
        hosts: dict[str, NDArray[Any]] = {}
        for name, value in values.items():
            held_dtype(name, value)
            if isinstance(value, DeviceArray):
                self.arrays[name] = value
            elif not isinstance(value, np.ndarray) and value.is_cuda:
                self.arrays[name] = tensors.borrow(value)
            else:
                hosts[name] = on_host(value)
        for array in self.arrays.values():
            array._buffer.before_use(self.device)
        self._written_hosts = {name: hosts[name] for name in written if name in hosts}
        self._tensors = [values[name] for name in self._written_hosts if is_tensor(values[name])]
        for name in written:
            check_writable(name, hosts[name] if name in hosts else self.arrays[name])
        spans = {name: byte_bounds(host) if host.size else (0, 0) for name, host in hosts.items()}
        for group in overlapping(spans):
            if len(group) > 1 and any(name in written for name in group):
                self._upload_together({name: hosts[name] for name in group})
            else:
                self.arrays.update({name: upload(hosts[name], self.device) for name in group})

    def _upload_together(self, hosts: Mapping[str, NDArray[Any]]) -> None:
        """Views of one piece of memory must stay so, or a kernel would not see its own writes."""
        low = min(byte_bounds(host)[0] for host in hosts.values()) // 16 * 16
        image = np.zeros(max(byte_bounds(host)[1] for host in hosts.values()) - low, np.uint8)
        specs = {}
        for name, host in hosts.items():
            start = host.ctypes.data - low
            if not host.flags.aligned:
                raise ValueError(f"'{name}' overlaps another argument and is not aligned; pass a copy")
            np.ndarray(host.shape, host.dtype, image, start, host.strides)[...] = host
            strides = tuple(stride // host.itemsize for stride in host.strides)
            specs[name] = spec_for(self.device, host.dtype, host.shape, strides, start // host.itemsize)
        buffer = upload(image, self.device)._buffer
        self.arrays.update({name: DeviceArray(buffer, spec) for name, spec in specs.items()})

    def finish(self) -> None:
        # Everything is read before anything is written, so that a failure leaves the host's arrays whole.
        results = [(host, self.arrays[name].numpy()) for name, host in self._written_hosts.items()]
        for host, result in results:
            host[...] = result
        for tensor in self._tensors:
            tensors.mark_changed(tensor)


def check_writable(name: str, array: NDArray[Any] | DeviceArray) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"'{name}' is written, but it is a read-only array")
    if may_overlap_itself(array.shape, array.strides):
        raise ValueError(
            f"'{name}' is written, but its elements overlap, as in a broadcast view; pass a copy"
        )


def asarray(value: Any, dtype: Any = None, device: Device | str | None = None) -> DeviceArray:
    """A device array with these values. What is in place already is not copied.

    That holds for device arrays, and for CUDA memory from PyTorch or through DLPack. Python's own numbers
    become i32, f32 or complex64.
    """
    if is_tensor(value):
        held_dtype("value", value)
        # The detached tensor keeps the memory even if the user's is given other data.
        value = tensors.borrow(value.detach()) if value.is_cuda else tensors.as_numpy(value)
    elif not isinstance(value, DeviceArray | np.ndarray) and hasattr(value, "__dlpack__"):
        from . import dlpack

        value = dlpack.adopt(value)
    if isinstance(value, DeviceArray):
        if (device is None or find_device(device) is value.device) and (
            dtype is None or element_dtype(dtype) == value.dtype
        ):
            return value
        value, device = value.numpy(), device or value.device
    return upload(host_array(value, dtype), find_device(device))


def host_array(value: Any, dtype: Any = None) -> NDArray[Any]:
    """What `asarray` uploads."""
    if _is_masked(value):
        raise TypeError("a device array has no mask; pass `value.filled(...)`")
    if isinstance(value, np.ndarray | np.generic):
        host = plain_elements(np.asarray(value))
        host = host if host.dtype.isnative else host.astype(host.dtype.newbyteorder())
    else:
        host = np.asarray(value)
        if dtype is not None or host.dtype.kind in "fiuc":
            plain = {"f": float, "c": complex}.get(host.dtype.kind, int)
            host = np.asarray(value, element_dtype(plain if dtype is None else dtype))
    return host if dtype is None else host.astype(element_dtype(dtype), copy=False)
