"""CUDA, through the driver API. It uses the primary context, as PyTorch does, so their memory mixes."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ...codegen.manifest import EntryPoint
from ...codegen.targets import CUDA
from ..device import Bytes, Device, Launch, Program, Replay
from ..errors import DeviceError
from ..spec import Spec
from ..steps import Step
from . import nvrtc
from .common import ShaderDevice, round_up

_RESULT = driver.CUresult
# A launch fails with one of these, and does nothing, if the thread has no context or another device's.
_WRONG_CONTEXT = (int(_RESULT.CUDA_ERROR_INVALID_CONTEXT), int(_RESULT.CUDA_ERROR_INVALID_HANDLE))
# CUlaunchConfig starts with the grid, the block and the dynamic shared memory. The stream comes next,
# and then the address and the count of the attributes.
_CONFIG_HEAD = struct.Struct("<7I4x")
_CONFIG_TAIL = "<Q16s"
_EARLY_START = ctypes.create_string_buffer(
    struct.pack(
        "<I4xi60x", driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1
    )
)
_MAP_BYTES, _MAPS_KEPT = 128, 64
# Copies only move bits, so unsigned types serve for all, by size.
_MAP_TYPES = {
    size: int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"))
    for size in (1, 2, 4)
}
_MAP_STYLE = (
    int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
    int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
    int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
    int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
)
# Keeps a stream busy until the host lets go. It gives up in some 50 ms, as the host may be waiting for it.
_HOLD = """
extern "C" __global__ void hold(const volatile unsigned *released) {
    const long long start = clock64();
    while (!*released && clock64() - start < 100000000) {}
}
"""


def _name_of(code: int) -> str:
    return next((result.name for result in _RESULT if result == code), f"CUDA error {code}")


def _checked(result: tuple[Any, ...], task: str = "go on") -> Any:
    """The value of a call to cuda-bindings, which returns it after a status."""
    if result[0] == _RESULT.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the CUDA device is out of memory")
    if result[0] == _RESULT.CUDA_ERROR_ILLEGAL_ADDRESS:
        raise DeviceError(
            "a kernel touched memory outside its arrays, and CUDA can't be used again in this process; "
            "run with FOURFOLD_CHECK=1 to find the access"
        )
    if result[0]:
        raise DeviceError(f"the CUDA driver could not {task}: {_name_of(result[0])}")
    return result[-1]


@functools.cache
def _library() -> ctypes.CDLL:
    """Launches call the driver directly, as converting arguments would take longer than the launch."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class _PerThread(threading.local):
    stream = 0


class CudaDevice(ShaderDevice):
    """Each thread queues on the stream that it last chose. Events chain the streams into one order."""

    backend = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._device = device = _checked(driver.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(which, device)))

        target = dataclasses.replace(
            CUDA,
            max_block=attribute("MAX_THREADS_PER_BLOCK"),
            max_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            architecture=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        )
        name = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        super().__init__(name, "gpu", target, int(_checked(driver.cuDeviceTotalMem(device))))
        self.ordinal = ordinal
        self.architecture = f"sm_{target.architecture}"
        self._thread = _PerThread()
        self._last_stream = 0
        self._modules: dict[tuple[str, ...], Any] = {}

    @functools.cached_property
    def _context(self) -> Any:
        """Made at first use, as it takes time and memory."""
        return _checked(driver.cuDevicePrimaryCtxRetain(self._device))

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Make the context current. Another one comes back after, or PyTorch's device would change."""
        with self.lock:
            context = self._context
        current = int(_checked(driver.cuCtxGetCurrent()))
        if not current:
            _checked(driver.cuCtxSetCurrent(context))
        if current in (0, int(context)):
            yield
            return
        _checked(driver.cuCtxPushCurrent(context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[int]:
        """This thread's stream, made to follow all earlier work."""
        with self.lock, self._entered():
            stream = self._thread.stream
            # A stream that is being captured into a graph may not wait for work outside it.
            if stream != self._last_stream and not _checked(driver.cuStreamIsCapturing(stream)):
                self.order_before(stream)
                self._last_stream = stream
            yield stream

    def use_stream(self, stream: int) -> None:
        self._thread.stream = stream

    def current_stream(self) -> int:
        with self._queueing() as stream:
            return stream

    @functools.cached_property
    def _event(self) -> Any:
        return _checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def order_before(self, stream: int) -> None:
        with self.lock, self._entered():
            _checked(driver.cuEventRecord(self._event, self._last_stream))
            _checked(driver.cuStreamWaitEvent(stream, self._event, 0))

    def handle_at(self, handle: int, offset: int) -> int:
        return handle + offset

    def allocate(self, size: int) -> int:
        with self._entered():
            try:
                return int(_checked(driver.cuMemAlloc(round_up(size, 16))))
            except MemoryError:
                raise MemoryError(f"{self} has no room for {size} more bytes") from None

    def free(self, handle: int) -> None:
        with self._entered():
            _checked(driver.cuMemFree(handle))

    def _transfer(self, copy: Callable[..., tuple[Any, ...]], target: int, source: int, size: int) -> None:
        with self._entered():
            with self._queueing() as stream:
                _checked(copy(target, source, size, stream))
            # If the host's memory is pinned, the copy has only been queued.
            _checked(driver.cuStreamSynchronize(stream))

    def upload(self, handle: int, data: Bytes) -> None:
        self._transfer(driver.cuMemcpyHtoDAsync, handle, data.ctypes.data, data.nbytes)

    def download(self, handle: int, offset: int, data: Bytes) -> None:
        self._transfer(driver.cuMemcpyDtoHAsync, data.ctypes.data, handle + offset, data.nbytes)

    def clear(self, handle: int, size: int) -> None:
        with self._queueing() as stream:
            _checked(driver.cuMemsetD8Async(handle, 0, size, stream))

    def copy(self, target: int, source: int, size: int) -> None:
        with self._queueing() as stream:
            _checked(driver.cuMemcpyDtoDAsync(target, source, size, stream))

    def prepare_graph(self, steps: Sequence[Step]) -> Replay:
        from .cuda_graph import CudaGraph

        return CudaGraph(self, steps)

    def finish(self) -> None:
        if "_context" in vars(self):
            with self._entered():
                _checked(driver.cuCtxSynchronize())

    @functools.cached_property
    def _stopwatch(self) -> tuple[Any, Any, ctypes.c_uint]:
        """Two events, and a word of host memory that kernels can read."""
        start, end = (_checked(driver.cuEventCreate(0)) for _ in range(2))
        address = _checked(driver.cuMemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        return start, end, ctypes.c_uint.from_address(int(address))

    def time(self, work: Callable[[], object]) -> float:
        """The stream is held until all of `work` is queued, so the host's pace does not count."""
        with self._queueing() as stream:
            start, end, released = self._stopwatch
            hold = _launcher(self, self._function(_HOLD, "hold", ()), "hold", (1, 1), 1, [False], [0])
            released.value = 0
            try:
                hold([ctypes.addressof(released)], b"")
                _checked(driver.cuEventRecord(start, stream))
                work()
                with self._queueing() as last_stream:
                    _checked(driver.cuEventRecord(end, last_stream))
            finally:
                released.value = 1
            _checked(driver.cuEventSynchronize(end))
            return float(_checked(driver.cuEventElapsedTime(start, end))) * 1e-3

    def _function(self, source: str, name: str, options: Sequence[str]) -> Any:
        key = source, *options
        if key not in self._modules:
            cubin = nvrtc.compile_cubin(source, self.architecture, options)
            self._modules[key] = _checked(driver.cuModuleLoadData(cubin))
        status, function = driver.cuModuleGetFunction(self._modules[key], name.encode())
        if status == _RESULT.CUDA_ERROR_NOT_FOUND:
            raise DeviceError(f"the CUDA source has no entry point {name}")
        return _checked((status, function))

    def compile(self, source: str, entry: EntryPoint) -> Program:
        with self._entered():
            function = self._function(source, entry.name, entry.options)
            threads = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            self.check_fits(entry, _checked(driver.cuFuncGetAttribute(threads, function)))
            if entry.dynamic_shared:
                most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, most, entry.shared_bytes))
        return _Function(self, function, entry)


class _Function(Program):
    def __init__(self, device: CudaDevice, function: Any, entry: EntryPoint) -> None:
        self._device, self._function, self._entry = device, function, entry

    def prepare(self, groups: tuple[int, int]) -> Launch:
        entry = self._entry
        is_block = [binding.kind == "parameters" for binding in entry.bindings] + [True] * len(
            entry.tensor_maps
        )
        sizes = [entry.parameters_size] + [_MAP_BYTES] * len(entry.tensor_maps)
        size, shared = entry.dispatch.group_size, entry.shared_bytes * entry.dynamic_shared
        return _launcher(
            self._device,
            self._function,
            entry.name,
            groups,
            size,
            is_block,
            sizes,
            shared,
            entry.starts_early,
        )

    def prepare_with_maps(self, groups: tuple[int, int], arrays: Sequence[Spec]) -> Launch:
        entry, launch = self._entry, self.prepare(groups)
        positions = {name: at for at, binding in enumerate(entry.bindings) for name in binding.arrays}
        maps = [
            (
                positions[each.array],
                functools.lru_cache(_MAPS_KEPT)(functools.partial(self._encode, array, each.box)),
            )
            for each, array in zip(entry.tensor_maps, arrays, strict=True)
        ]
        return lambda handles, block: launch(
            handles, block + b"".join([encode(handles[at]) for at, encode in maps])
        )

    def _encode(self, array: Spec, box: Sequence[int], address: int) -> bytes:
        """A tensor map. It describes memory and owns none, so it holds for any array at that address."""
        size, rank = array.dtype.itemsize, len(box)
        memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        start = round_up(ctypes.addressof(memory), _MAP_BYTES)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        extents, strides = wide(*array.shape[::-1]), wide(*(size * step for step in array.strides[-2::-1]))
        with self._device._entered():
            code = _library().cuTensorMapEncodeTiled(
                *(ctypes.c_void_p(start), _MAP_TYPES[size], rank, ctypes.c_void_p(address), extents, strides),
                *(narrow(*box[::-1]), narrow(*[1] * rank), *_MAP_STYLE),
            )
        _checked((code,), f"describe an array to {self._entry.name}")
        return ctypes.string_at(start, _MAP_BYTES)


def _launcher(
    device: CudaDevice,
    function: Any,
    name: str,
    groups: tuple[int, int],
    group_size: int,
    is_block: Sequence[bool],
    block_sizes: Sequence[int],
    shared_bytes: int = 0,
    starts_early: bool = False,
) -> Launch:
    """`is_block` tells, for each argument of the function, those passed by value from the pointers.

    One piece of memory holds the launch's configuration, the parameter block and the pointers, so that a
    single call fills it.
    """
    block_size = sum(block_sizes)
    layout = struct.Struct(f"{_CONFIG_TAIL}{block_size}s{is_block.count(False)}Q")
    memory = ctypes.create_string_buffer(max(64, _CONFIG_HEAD.size + layout.size))
    _CONFIG_HEAD.pack_into(memory, 0, *groups, 1, group_size, 1, 1, shared_bytes)
    block = ctypes.addressof(memory) + _CONFIG_HEAD.size + struct.calcsize(_CONFIG_TAIL)
    pointers = iter(range(block + block_size, block + block_size + 8 * len(is_block), 8))
    blocks = itertools.accumulate(block_sizes, initial=block)
    addresses = (ctypes.c_void_p * len(is_block))(*(next(blocks if each else pointers) for each in is_block))
    # With arguments that are converted already, ctypes has nothing left to do.
    arguments = ctypes.byref(memory), ctypes.c_void_p.from_param(int(function)), ctypes.byref(addresses), None
    start = functools.partial(_library().cuLaunchKernelEx, *arguments)
    fill = functools.partial(layout.pack_into, memoryview(memory).cast("B"), _CONFIG_HEAD.size)
    attributes = struct.pack("<QI", ctypes.addressof(_EARLY_START), 1) if starts_early else b""
    thread = device._thread

    def launch(handles: Sequence[Any], parameters: bytes) -> None:
        with device.lock:
            stream = thread.stream
            fill(stream, attributes, parameters, *handles)
            if stream != device._last_stream or (code := start()) in _WRONG_CONTEXT:
                with device._queueing():
                    code = start()
        if code:
            _checked((code,), f"launch {name}")

    return launch


def discover(problems: list[str]) -> list[Device]:
    try:
        _library()
    except OSError:
        problems.append("NVIDIA's driver is not installed")
        return []
    (status,) = driver.cuInit(0)
    if status:
        forked = status == _RESULT.CUDA_ERROR_NOT_INITIALIZED
        problems.append(_name_of(status) + "; CUDA can't be used after a fork" * forked)
        return []
    found = [CudaDevice(ordinal) for ordinal in range(_checked(driver.cuDeviceGetCount()))]
    known = nvrtc.architectures()
    problems += (
        f"NVRTC {nvrtc.version()} can't compile for {device.name} ({device.architecture})"
        for device in found
        if device.architecture not in known
    )
    return [device for device in found if device.architecture in known]
