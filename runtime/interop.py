"""Taking NumPy arrays and PyTorch tensors to a device, and results back. PyTorch is never imported here."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ..dsl.types import BF16, TYPE_OF_DTYPE
from .array import DeviceArray, element_dtype, spec_for, upload
from .device import Device
from .discovery import current_device
from .discovery import device as find_device
from .errors import DeviceError
from .memory import Buffer

_Key = TypeVar("_Key")
_DTYPE_OF_TORCH = {f"torch.{dtype.name}": dtype for dtype in TYPE_OF_DTYPE}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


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
    if [*(dtype.fields[name][1] for name in dtype.names), dtype.itemsize] != [
        0,
        *itertools.accumulate(sizes),
    ]:
        raise TypeError(f"the fields of {dtype} must lie in order, with no padding")
    return [scalar for name in dtype.names for scalar in struct_fields(dtype[name])]


def dtype_of(name: str, value: Any) -> np.dtype[Any]:
    """The element type of any kind of array argument."""
    if isinstance(value, DeviceArray | np.ndarray):
        dtype = plain_elements(value).dtype if isinstance(value, np.ndarray) else value.dtype
        if dtype in TYPE_OF_DTYPE and not isinstance(value, np.ma.MaskedArray):
            return dtype
    elif is_tensor(value):
        if str(value.dtype) in _DTYPE_OF_TORCH:
            return _DTYPE_OF_TORCH[str(value.dtype)]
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
            homes.setdefault(find_device(f"cuda:{value.get_device()}"), name)
    if len(homes) > 1:
        places = " and ".join(f"'{name}' is on {home}" for home, name in homes.items())
        raise DeviceError(
            f"one call can't mix devices, but {places}; move one with ff.asarray(x, device=...)"
        )
    return next(iter(homes), None) or current_device()


def _borrow(tensor: Any, device: Device) -> DeviceArray:
    """A CUDA tensor's own memory. Later work goes to PyTorch's current stream."""
    dtype = _DTYPE_OF_TORCH[str(tensor.dtype)]
    device.use_stream(sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream)  # type: ignore[attr-defined]
    # A buffer starts on a 16-byte boundary.
    lead = tensor.data_ptr() % 16
    spec = spec_for(device, dtype, tuple(tensor.shape), tuple(tensor.stride()), lead // dtype.itemsize)
    return DeviceArray(Buffer(tensor.data_ptr() - lead, spec.bounds[1] * dtype.itemsize, owner=tensor), spec)


def _on_host(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return plain_elements(value)
    tensor, torch = value.detach(), sys.modules["torch"]
    array: NDArray[Any] = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.view(BF16.dtype) if tensor.dtype is torch.bfloat16 else array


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


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False


class Transfer:
    """A call's array arguments on their device. `finish` brings those that it wrote back to the host."""

    def __init__(self, values: Mapping[str, Any], written: Collection[str]) -> None:
        self.device = device_of(values)
        self.arrays: dict[str, DeviceArray] = {}
        self._tensors = [values[name] for name in written if is_tensor(values[name])]
        hosts: dict[str, NDArray[Any]] = {}
        for name, value in values.items():
            dtype_of(name, value)
            if isinstance(value, DeviceArray):
                self.arrays[name] = value
            elif not isinstance(value, np.ndarray) and value.is_cuda:
                self.arrays[name] = _borrow(value, self.device)
            else:
                hosts[name] = _on_host(value)
        self._written_hosts = {name: hosts[name] for name in written if name in hosts}
        for name in written:
            _check_writable(name, hosts[name] if name in hosts else self.arrays[name])
        for group in overlapping({name: byte_bounds(host) for name, host in hosts.items()}):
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
            # Autograd must know that a tensor it may have saved has changed.
            if not tensor.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(tensor)


def _check_writable(name: str, array: NDArray[Any] | DeviceArray) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"'{name}' is written, but it is a read-only array")
    if may_overlap_itself(array.shape, array.strides):
        raise ValueError(
            f"'{name}' is written, but its elements overlap, as in a broadcast view; pass a copy"
        )


def asarray(value: Any, dtype: Any = None, device: Device | str | None = None) -> DeviceArray:
    """A device array with these values. A device array or CUDA tensor already in place is not copied.

    Python's own numbers become i32 or f32.
    """
    if isinstance(value, DeviceArray) or (is_tensor(value) and value.is_cuda):
        array = Transfer({"value": value}, ()).arrays["value"]
        if (device is None or find_device(device) is array.device) and (
            dtype is None or element_dtype(dtype) == array.dtype
        ):
            return array
        value, device = array.numpy(), device or array.device
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        host = _on_host(np.asarray(value) if isinstance(value, np.generic) else value)
    else:
        narrow = {"f": np.float32, "i": np.int32}.get(np.asarray(value).dtype.kind)
        host = np.asarray(value, narrow if dtype is None else element_dtype(dtype))
    return upload(
        host if dtype is None else host.astype(element_dtype(dtype), copy=False), find_device(device)
    )


def returner(given: Iterable[Any]) -> Callable[[DeviceArray], Any]:
    """How to hand back a new result as the kind of array that was given."""
    values = list(given)
    tensors = [value for value in values if is_tensor(value)]
    if any(isinstance(value, DeviceArray) for value in values) or any(tensor.is_cuda for tensor in tensors):
        return lambda array: array
    return _as_cpu_tensor if tensors else DeviceArray.numpy


def _as_cpu_tensor(array: DeviceArray) -> Any:
    torch, host = sys.modules["torch"], array.numpy()
    if host.dtype == BF16.dtype:
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)
