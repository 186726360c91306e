"""PyTorch tensors as device arrays. PyTorch is never imported here: whoever has a tensor has done that."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dsl.types import BF16
from .array import DeviceArray
from .device import Device
from .discovery import cuda_device
from .memory import Buffer
from .spec import DTYPE_NAMES, Shape, Spec, spec_for

_DTYPE_OF_TORCH = {f"torch.{dtype.name}": dtype for dtype in DTYPE_NAMES}


def is_tensor(value: object) -> bool:
    # While PyTorch is being imported, it has no `Tensor` yet.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def dtype_of(name: str, tensor: Any) -> np.dtype[Any]:
    """The element type of a tensor that a device array can stand for."""
    dtype = _DTYPE_OF_TORCH.get(str(tensor.dtype))
    if dtype is None:
        raise TypeError(f"'{name}' is a tensor of {tensor.dtype}, which a kernel can't take")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"'{name}' is a tensor on {tensor.device}; move it to the CPU or to CUDA")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"'{name}' is a sparse, nested or lazily negated tensor; pass a plain one")
    if tensor.is_conj():
        raise TypeError(f"'{name}' is a lazily conjugated tensor; pass its .resolve_conj()")
    return dtype


def mark_changed(tensor: Any) -> None:
    """Autograd must know that a tensor it may have saved has been written."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class _TensorBuffer(Buffer):
    __slots__ = ()

    def before_use(self, device: Device) -> None:
        # The public `current_stream()` takes longer than a launch.
        device.use_stream(sys.modules["torch"]._C._cuda_getCurrentRawStream(device.ordinal))

    def after_write(self) -> None:
        mark_changed(self.owner)


class _GraphBuffer(Buffer):
    """Memory from PyTorch that is used as our own."""

    __slots__ = ("tensor",)
    tensor: Any


def _memory_for_graph(device: Any, size: int) -> Buffer | None:
    """What PyTorch captures is replayed long after our pool has reused the temporaries, so it lends those."""
    torch, stream = sys.modules["torch"], device._thread.stream
    if not stream or stream != torch._C._cuda_getCurrentRawStream(device.ordinal):
        return None
    if not torch.cuda.is_current_stream_capturing():
        return None
    tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device.ordinal}")
    buffer = _GraphBuffer(tensor.data_ptr(), size)
    buffer.tensor = tensor
    return buffer


@functools.lru_cache(maxsize=4096)
def _spec(ordinal: int, torch_dtype: Any, shape: Shape, strides: Shape, lead: int) -> Spec:
    dtype = _DTYPE_OF_TORCH[str(torch_dtype)]
    if lead % dtype.itemsize:
        raise ValueError(f"a tensor of {torch_dtype} must start on a multiple of {dtype.itemsize} bytes")
    device = cuda_device(ordinal)
    device.pool.lender = _memory_for_graph
    return spec_for(device, dtype, tuple(shape), strides, lead // dtype.itemsize)


def borrow(tensor: Any) -> DeviceArray:
    """A CUDA tensor's own memory. Work on it goes to PyTorch's current stream."""
    address = tensor.data_ptr()
    # A buffer starts on a 16-byte boundary.
    lead = address % 16
    spec = _spec(tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride(), lead)
    if not address and spec.size:
        raise ValueError("a tensor with no memory of its own can't be given to a kernel")
    return DeviceArray(_TensorBuffer(address - lead, lead + spec.reach[1], tensor), spec)


def try_borrow(value: Any) -> DeviceArray | None:
    """None for all but a plain CUDA tensor. Nothing is raised, as the full checks can name the argument."""
    try:
        is_plain = is_tensor(value) and value.is_cuda and not (value.is_neg() or value.is_conj())
        return borrow(value) if is_plain else None
    except (KeyError, ValueError, RuntimeError):
        return None


def empty_like(model: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """A new tensor, on the device of `model`."""
    return sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device=model.device)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def as_numpy(tensor: Any) -> NDArray[Any]:
    """A view of a CPU tensor."""
    tensor, torch = tensor.detach(), sys.modules["torch"]
    array: NDArray[Any] = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.view(BF16.dtype) if tensor.dtype is torch.bfloat16 else array


def as_pairs(tensor: Any) -> Any:
    return sys.modules["torch"].view_as_real(tensor.detach())


def from_numpy(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
