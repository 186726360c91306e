"""Sharing memory with other libraries through DLPack.

NumPy makes and frees every capsule, as its deleters are safe on any thread and at exit. It knows neither
CUDA nor bf16, so it is shown host memory of integers, which it never reads, and the capsule is relabelled.
"""

from __future__ import annotations

import ctypes
import types
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dsl.types import BF16
from .array import DeviceArray, element_dtype
from .device import Device
from .discovery import cuda_device
from .memory import Buffer
from .spec import spec_for
from .steps import refuse_in_capture

_CPU, _CUDA = 1, 2
_DEVICE_TYPES = {"interpreter": _CPU, "cuda": _CUDA, "opencl": 4, "webgpu": 15}
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_UINT, _BFLOAT = 1, 4
_LEGACY_STREAM, _NO_STREAM = 1, -1
# In a versioned capsule the tensor follows the version, the producer's context, the deleter and the flags.
_VERSIONED, _FLAGS_AT, _TENSOR_AT = b"dltensor_versioned", 24, 32
_READ_ONLY, _IS_COPY = 1, 2

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Label(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _opened(capsule: Any) -> tuple[_Label, ctypes.c_uint64]:
    """The label and the flags, in place."""
    name = _name_of(capsule)
    address = _address_of(capsule, name)
    if name != _VERSIONED:
        return _Label.from_address(address), ctypes.c_uint64()
    return _Label.from_address(address + _TENSOR_AT), ctypes.c_uint64.from_address(address + _FLAGS_AT)


def place_of(device: Device) -> tuple[int, int]:
    return _DEVICE_TYPES[device.backend], device.ordinal


def export(
    array: DeviceArray,
    stream: int | None,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    refuse_in_capture("share an array with another library")
    device, home = array.device, place_of(array.device)
    place = home if wanted is None else (int(wanted[0]), wanted[1])
    if place[0] not in (_CPU, _CUDA) or place not in (home, (_CPU, 0)):
        raise BufferError(
            f"an array on {device} can't be shared there; copy it to the host, with .numpy() or "
            'from_dlpack(x, device="cpu")'
        )
    # PyTorch can't take negative strides.
    copies = bool(copy) or place != home or min(array.strides, default=0) < 0
    if copies and copy is False:
        raise BufferError("an array that moves to the host, or has a negative stride, has to be copied")
    owner: Any
    if place != home:
        owner = array.numpy()
        address = owner.ctypes.data
    else:
        owner = array.copy() if copies else array
        address = _share(owner, stream) if owner.size else 0
    interface = {
        "version": 3,
        "shape": owner.shape,
        "strides": owner.strides,
        "typestr": np.dtype(f"u{owner.dtype.itemsize}").str,
        # NumPy takes no null pointer.
        "data": (address or 256, False),
    }
    holder = types.SimpleNamespace(owner=owner, __array_interface__=interface)
    capsule = np.asarray(holder).__dlpack__(max_version=max_version)
    label, flags = _opened(capsule)
    label.data, label.device_type, label.device_id = address, *place
    label.code = _BFLOAT if owner.dtype == BF16.dtype else _TYPE_CODES[owner.dtype.kind]
    flags.value |= _IS_COPY * copies
    return capsule


def _share(array: DeviceArray, stream: int | None) -> int:
    """The address of the first element, made ready for the consumer's stream."""
    device = array.device
    if device.backend != "cuda":
        device.synchronize()
        return int(array._handle.ctypes.data) + array._spec.offset * array.dtype.itemsize
    device.pool.lend(array._buffer)
    if stream != _NO_STREAM:
        array._buffer.before_use(device)
        device.current_stream()
        device.order_before(stream or _LEGACY_STREAM)
    return int(array._handle)


def adopt(value: Any) -> DeviceArray | NDArray[Any]:
    """Another library's array: its own memory if that is CUDA's or the host's, and otherwise a copy."""
    device_type, ordinal = value.__dlpack_device__()
    if device_type not in (_CPU, _CUDA):
        return np.from_dlpack(value, device="cpu")
    device = cuda_device(ordinal) if device_type == _CUDA else None
    request = {"stream": device.current_stream() or _LEGACY_STREAM} if device else {}
    try:
        capsule = value.__dlpack__(**request, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(**request)
    label, flags = _opened(capsule)
    truth = label.device_type, label.code
    is_bf16 = (label.code, label.bits) == (_BFLOAT, 16)
    label.device_type, label.code = _CPU, _UINT if is_bf16 else label.code
    try:
        owner: Any = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))
    finally:
        label.device_type, label.code = truth
    if device is None:
        host: NDArray[Any] = owner.view(BF16.dtype) if is_bf16 else owner
        return host
    dtype, address, shape, steps = owner.dtype, owner.ctypes.data, owner.shape, owner.strides
    # Out of sight of debuggers, which would print it.
    owner = owner.base
    dtype = element_dtype(BF16 if is_bf16 else dtype)
    if address % dtype.itemsize:
        raise ValueError(f"an array of {dtype} must start on a multiple of {dtype.itemsize} bytes")
    strides = tuple(step // dtype.itemsize for step in steps)
    low, high = spec_for(device, dtype, shape, strides, 0).reach
    start = (address + low) // 16 * 16
    spec = spec_for(device, dtype, shape, strides, (address - start) // dtype.itemsize)
    array = DeviceArray(Buffer(start, address + high - start, owner), spec)
    return array.copy() if flags.value & _READ_ONLY else array
