"""Recording many commands for one submit, which costs as much as dozens of dispatches."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import libf as checked_lib
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ...errors import DeviceError

MAX_COMMANDS = 256
_RING_BYTES = 2**18
# Submits that the host may be ahead of the device. Each holds memory until it has run.
_MAX_IN_FLIGHT = 8


class Batch:
    """The commands that have not been submitted. Its owner holds a lock around every call.

    Dispatches go into one compute pass, and their parameter blocks into one buffer, `ring`. The blocks are
    written just before the submit, and so after all earlier submits have read theirs.
    """

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self.make_ring(_RING_BYTES)
        self._max_commands = MAX_COMMANDS
        self.alignment: int = gpu.limits["min-uniform-buffer-offset-alignment"]
        self._offset = ffi.new("uint32_t[1]")
        self._in_flight: collections.deque[int] = collections.deque()
        # While timing, a pair of timestamps for each submit.
        self.timestamps: list[Any] | None = None
        self._reset()

    def make_ring(self, size: int) -> None:
        """Nothing may be waiting for a submit, and bind groups that hold the old ring must go."""
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self.ring = self._gpu.create_buffer(size=size, usage=usage)
        self._blocks, self._ring_bytes = bytearray(size), size

    @contextlib.contextmanager
    def in_one_submit(self) -> Iterator[None]:
        """The commands' parameter blocks must fit in the ring."""
        self.submit_recorded()
        self._max_commands = sys.maxsize
        try:
            yield
        finally:
            self._max_commands = MAX_COMMANDS
        self.submit_recorded()

    def _reset(self) -> None:
        self._encoder: Any = None
        self._pass: Any = None
        self._pipeline: Any = None
        self._commands = self._used = 0

    def encoder(self) -> Any:
        """Where to record one command that is not a dispatch."""
        if self._commands >= self._max_commands:
            self.submit()
        self._commands += 1
        self._end_pass()
        if self._encoder is None:
            self._encoder = self._gpu.create_command_encoder()
            if self.timestamps is not None:
                self.timestamps.append(self._gpu.create_query_set(type="timestamp", count=2))
                self._stamp(self.timestamps[-1], "end_of_pass_write_index", 0)
        return self._encoder

    def dispatch(self, pipeline: Any, bind_group: Any, block: bytes, room: int, x: int, y: int) -> None:
        """`pipeline` and `bind_group` are native handles. `room` is what `block` takes of the ring.

        This skips wgpu's wrappers, which cost most of a launch. A pass reports its errors when it ends.
        """
        if self._commands >= self._max_commands or self._used + room > self._ring_bytes:
            self.submit()
        if self._pass is None:
            self._pass = self.encoder().begin_compute_pass()
        native = self._pass._internal
        if pipeline is not self._pipeline:
            lib.wgpuComputePassEncoderSetPipeline(native, pipeline)
            self._pipeline = pipeline
        start = self._offset[0] = self._used
        self._blocks[start : start + len(block)] = block
        self._used = start + room
        self._commands += 1
        lib.wgpuComputePassEncoderSetBindGroup(native, 0, bind_group, 1 if room else 0, self._offset)
        lib.wgpuComputePassEncoderDispatchWorkgroups(native, x, y, 1)

    def _end_pass(self) -> None:
        if self._pass is not None:
            ending, self._pass, self._pipeline = self._pass, None, None
            ending.end()

    def _stamp(self, queries: Any, when: str, index: int) -> None:
        self._encoder.begin_compute_pass(timestamp_writes={"query_set": queries, when: index}).end()

    def submit(self) -> None:
        """Send what has been recorded, and with it the queue's pending writes."""
        queue = self._gpu.queue
        try:
            self._end_pass()
            if self._encoder is not None and self.timestamps:
                self._stamp(self.timestamps[-1], "end_of_pass_write_index", 1)
            # Submitting invalid commands aborts the process, whereas this raises.
            finished = [] if self._encoder is None else [self._encoder.finish()]
            if self._used:
                queue.write_buffer(self.ring, 0, self._blocks, 0, self._used)
            natives = ffi.new("WGPUCommandBuffer[]", [commands._internal for commands in finished])
            self._in_flight.append(
                checked_lib.wgpuQueueSubmitForIndex(queue._internal, len(natives), natives)
            )
        except wgpu.GPUError as error:
            raise DeviceError(f"WebGPU refused the queued work, none of which has run: {error}") from None
        finally:
            self._reset()
        if len(self._in_flight) > _MAX_IN_FLIGHT:
            self._wait_for(self._in_flight.popleft())

    def submit_recorded(self) -> None:
        if self._encoder is not None:
            self.submit()

    def finish(self) -> None:
        self.submit_recorded()
        if self._in_flight:
            self._wait_for(self._in_flight[-1])
            self._in_flight.clear()

    def _wait_for(self, submit: int) -> None:
        checked_lib.wgpuDevicePoll(self._gpu._internal, True, ffi.new("WGPUSubmissionIndex *", submit))
