"""Metal, through PyObjC. It has never run on Apple hardware; docs/targets.md says what has been checked."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import Metal
import numpy as np
import objc

from ...codegen.manifest import EntryPoint
from ...codegen.targets import METAL
from ..device import Bytes, Device, Launch, Program
from ..errors import DeviceError
from .common import ShaderDevice, first_line, round_up

_COMMANDS_PER_BUFFER = 64
# A queue blocks at 64 unfinished command buffers. Waiting well before that also finds errors sooner.
_MAX_IN_FLIGHT = 16
# `setBytes` is for less than this.
_INLINE_BYTES = 4096
# Positions in a grid are 32 bits wide.
_MAX_GRID_THREADS = 2**32 - 1

# The command buffer's method that makes the right kind of encoder, and what to do with that encoder.
_Command = tuple[str, Callable[[Any], object]]
_COMPUTE, _BLIT = "computeCommandEncoder", "blitCommandEncoder"


class MetalDevice(ShaderDevice):
    """Commands wait in a list and are encoded together, since Metal aborts if an open encoder is dropped."""

    backend = "metal"

    def __init__(self, gpu: Any) -> None:
        target = dataclasses.replace(
            METAL,
            max_block=gpu.maxThreadsPerThreadgroup().width,
            max_shared_bytes=gpu.maxThreadgroupMemoryLength(),
            simdgroup_matrices=bool(gpu.supportsFamily_(Metal.MTLGPUFamilyApple7)),
        )
        super().__init__(str(gpu.name()), "gpu", target, gpu.maxBufferLength() // 256 * 256)
        self._gpu, self._queue = gpu, gpu.newCommandQueue()
        if self._queue is None:
            raise DeviceError("Metal gave no command queue")
        self._libraries: dict[str, Any] = {}
        self._waiting: list[_Command] = []
        self._in_flight: deque[Any] = deque()
        self._busy_seconds = 0.0

    @contextlib.contextmanager
    def _calling(self, doing: str) -> Iterator[None]:
        """Without a pool of its own, what Metal autoreleases would live as long as the thread."""
        with self.lock, objc.autorelease_pool():
            try:
                yield
            except objc.error as error:
                raise DeviceError(f"{self} failed while {doing}: {first_line(error)}") from None

    def _enqueue(self, encoder: str, encode: Callable[[Any], object]) -> None:
        with self.lock:
            self._waiting.append((encoder, encode))
            if len(self._waiting) >= _COMMANDS_PER_BUFFER:
                self._submit(leave=_MAX_IN_FLIGHT)

    def _submit(self, leave: int) -> None:
        """Send what is waiting, and wait until only so many command buffers are unfinished."""
        with self._calling("running kernels"):
            commands, self._waiting = self._waiting, []
            if commands:
                self._commit(commands)
            while len(self._in_flight) > leave:
                self._in_flight[0].waitUntilCompleted()
                self._check(self._in_flight.popleft())

    def _commit(self, commands: list[_Command]) -> None:
        """Metal keeps these in order: a compute encoder is serial, and our buffers' hazards are tracked."""
        batch = self._given(self._queue.commandBuffer(), "command buffer")
        for kind, run in itertools.groupby(commands, key=lambda command: command[0]):
            encoder = self._given(getattr(batch, kind)(), "command encoder")
            try:
                for _, encode in run:
                    encode(encoder)
            finally:
                encoder.endEncoding()
        batch.commit()
        self._in_flight.append(batch)

    def _given(self, result: Any, what: str) -> Any:
        if result is None:
            raise DeviceError(f"the driver of {self} gave no {what}")
        return result

    def _check(self, batch: Any) -> None:
        if batch.status() == Metal.MTLCommandBufferStatusCompleted:
            self._busy_seconds += batch.GPUEndTime() - batch.GPUStartTime()
            return
        error = batch.error()
        if error is not None and error.code() == Metal.MTLCommandBufferErrorOutOfMemory:
            raise MemoryError(f"{self} ran out of memory while running kernels")
        raise DeviceError(f"{self} failed while running kernels: {_describe(error)}")

    def allocate(self, size: int) -> Any:
        with self._calling(f"allocating {size} bytes"):
            length = round_up(size, 16)
            buffer = self._gpu.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared)
        if buffer is None:
            raise MemoryError(f"{self} ran out of memory while allocating {size} bytes")
        return buffer

    def free(self, handle: Any) -> None:
        """PyObjC releases a buffer with its last reference, and each command that uses it holds one."""

    def upload(self, handle: Any, data: Bytes) -> None:
        with self._calling("uploading"):
            self.finish()
            _contents(handle, len(data))[:] = data

    def download(self, handle: Any, offset: int, data: Bytes) -> None:
        with self._calling("reading back"):
            self.finish()
            data[:] = _contents(handle, offset + len(data))[offset:]

    def clear(self, handle: Any, size: int) -> None:
        if length := round_up(size, 4):
            self._enqueue(_BLIT, lambda blit: blit.fillBuffer_range_value_(handle, (0, length), 0))

    def copy(self, target: Any, source: Any, size: int) -> None:
        if length := round_up(size, 4):
            self._enqueue(
                _BLIT,
                lambda blit: blit.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
                    source, 0, target, 0, length
                ),
            )

    def flush(self) -> None:
        self._submit(leave=_MAX_IN_FLIGHT)

    def finish(self) -> None:
        self._submit(leave=0)

    def time(self, work: Callable[[], object]) -> float:
        """The sum of the command buffers' own times, which leaves out the gaps between them."""
        with self.lock:
            self.finish()
            before = self._busy_seconds
            work()
            self.finish()
            return self._busy_seconds - before

    def compile(self, source: str, entry: EntryPoint) -> Program:
        self.check_fits(entry, self.limits.max_block)
        with self._calling(f"compiling {entry.name}"):
            if source not in self._libraries:
                # Warnings come as an error beside a library.
                library, error = self._gpu.newLibraryWithSource_options_error_(source, _safe_maths(), None)
                if library is None:
                    raise self.compile_error(entry, _describe(error))
                self._libraries[source] = library
            function = self._libraries[source].newFunctionWithName_(entry.name)
            if function is None:
                raise self.compile_error(entry, "the shader has no such entry point")
            pipeline, error = self._gpu.newComputePipelineStateWithFunction_error_(function, None)
            if pipeline is None:
                raise self.compile_error(entry, _describe(error))
            self.check_fits(entry, pipeline.maxTotalThreadsPerThreadgroup())
        return _Pipeline(self, pipeline, entry)


class _Pipeline(Program):
    def __init__(self, device: MetalDevice, pipeline: Any, entry: EntryPoint) -> None:
        self._device, self._pipeline, self._entry = device, pipeline, entry

    def prepare(self, groups: tuple[int, int]) -> Launch:
        device, entry = self._device, self._entry
        if groups[0] * entry.dispatch.group_size > _MAX_GRID_THREADS:
            raise DeviceError(f"{device} can't launch {entry.name} with 2^32 threads or more")
        grid, group = Metal.MTLSize(*groups, 1), Metal.MTLSize(entry.dispatch.group_size, 1, 1)
        buffers = [binding.binding for binding in entry.bindings if binding.kind != "parameters"]
        blocks = [binding.binding for binding in entry.bindings if binding.kind == "parameters"]

        def launch(handles: Sequence[Any], parameters: bytes) -> None:
            bound, inline = list(zip(handles, buffers, strict=True)), blocks
            if len(parameters) >= _INLINE_BYTES:
                block, inline = device.allocate(len(parameters)), []
                with device._calling(f"launching {entry.name}"):
                    _contents(block, len(parameters))[:] = np.frombuffer(parameters, np.uint8)
                bound += [(block, index) for index in blocks]

            def encode(encoder: Any) -> None:
                encoder.setComputePipelineState_(self._pipeline)
                for handle, index in bound:
                    encoder.setBuffer_offset_atIndex_(handle, 0, index)
                for index in inline:
                    encoder.setBytes_length_atIndex_(parameters, len(parameters), index)
                encoder.dispatchThreadgroups_threadsPerThreadgroup_(grid, group)

            device._enqueue(_COMPUTE, encode)

        return launch


def _contents(buffer: Any, size: int) -> Bytes:
    """The start of a buffer's own memory, which the GPU must not be using."""
    return np.frombuffer(buffer.contents().as_buffer(size), np.uint8)


def _describe(error: Any) -> str:
    return "Metal gave no reason" if error is None else str(error.localizedDescription())


def _safe_maths() -> Any:
    """Metal's default assumes that there is no NaN or infinity. `fast_math` kernels ask for more by name."""
    options = Metal.MTLCompileOptions.alloc().init()
    if options.respondsToSelector_("setMathMode:"):
        options.setMathMode_(Metal.MTLMathModeSafe)
        options.setMathFloatingPointFunctions_(Metal.MTLMathFloatingPointFunctionsPrecise)
    else:  # Before macOS 15.
        options.setFastMathEnabled_(False)
    return options


def discover(problems: list[str]) -> list[Device]:
    found: list[Device] = []
    with objc.autorelease_pool():
        # Unlike MTLCreateSystemDefaultDevice, this does not switch a laptop to its discrete GPU.
        gpus = list(Metal.MTLCopyAllDevices())
        for gpu in sorted(gpus, key=lambda one: bool(one.isLowPower())):
            try:
                if not any(map(gpu.supportsFamily_, (Metal.MTLGPUFamilyApple7, Metal.MTLGPUFamilyMac2))):
                    raise DeviceError("it is too old for SIMD-group operations")
                found.append(MetalDevice(gpu))
            except (DeviceError, objc.error) as error:
                problems.append(f"{gpu.name()}: {first_line(error)}")
    if not gpus:
        problems.append("Metal lists no GPU")
    return found
