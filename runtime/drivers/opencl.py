"""OpenCL, through pyopencl."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ...codegen.manifest import EntryPoint
from ...codegen.targets import OPENCL, Target
from ...dsl.limits import MAX_BLOCK, MAX_LOCAL_BYTES
from .. import files
from ..device import Bytes, Device, Kind, Launch, Program
from ..errors import DeviceError
from .common import ShaderDevice, first_line, round_up

_NVIDIA, _POCL = 0x10DE, "Portable Computing Language"
_PROBE = "kernel void probe(global float *x) { x[get_global_id(0)] += 1.0f; }"
# A driver's queue may grow without end, so the host waits once it is this many commands ahead.
_MAX_QUEUED = 2048
_WORKER_STACK_BYTES = 8 * MAX_BLOCK * MAX_LOCAL_BYTES


def _target(device: Any) -> Target:
    extensions = device.extensions.split()
    wide_types = {"f64"} if "cl_khr_fp64" in extensions else set()
    if device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions:
        wide_types |= {"i64", "u64"}
    # Other drivers for NVIDIA's cards exist, and take no PTX.
    ptx = device.vendor_id == _NVIDIA and device.platform.name == "NVIDIA CUDA"
    return dataclasses.replace(
        OPENCL,
        wide_types=frozenset(wide_types),
        max_block=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_shared_bytes=device.local_mem_size,
        cpu=bool(device.type & cl.device_type.CPU),
        inline_ptx=ptx,
        global_float_add=ptx and device.address_bits == 64,
        subgroups=ptx,
        subgroup_width=32 if ptx else 0,
    )


class OpenCLDevice(ShaderDevice):
    backend = "opencl"

    def __init__(self, device: Any) -> None:
        target = _target(device)
        kind: Kind = "cpu" if target.cpu else "gpu"
        super().__init__(device.name.strip(), kind, target, device.max_mem_alloc_size // 256 * 256)
        self._device = device
        self._identity = ("opencl", device.platform.version, device.name, device.driver_version)
        self._built: dict[tuple[str, ...], Any] = {}
        self._queued = 0
        self._checkpoint: Any = None
        self._timed: list[Any] | None = None

    @functools.cached_property
    def _context(self) -> Any:
        with _roomy_stacks():
            return cl.Context([self._device])

    @functools.cached_property
    def _queue(self) -> Any:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def _error(self, error: Any, doing: str) -> Exception:
        if error.code in (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY):
            return MemoryError(f"{self} ran out of memory while {doing}")
        return DeviceError(f"{self} failed while {doing}: {first_line(error)}")

    def _run(self, doing: str, call: Callable[[], Any]) -> Any:
        with self.lock:
            try:
                return call()
            except cl.Error as error:
                raise self._error(error, doing) from None

    def _note(self, event: Any) -> None:
        """Account for a command that has just been queued."""
        if self._timed is not None:
            self._timed.append(event)
        self._queued += 1
        if self._queued == _MAX_QUEUED // 2:
            earlier, self._checkpoint, self._queued = self._checkpoint, event, 0
            self._queue.flush()
            if earlier is not None:
                earlier.wait()

    def check_compiler(self) -> None:
        """Some drivers list a device that can compile nothing."""

        def probe() -> bytes:
            program = cl._cl._Program(self._context, _PROBE)
            program._build(options=b"-w", devices=None)
            cl.Kernel(program, "probe")
            return b""

        files.cached((*self._identity, _PROBE), probe)

    def allocate(self, size: int) -> Any:
        def make() -> Any:
            # PoCL ends the process if it runs out of memory at first use, unless it is asked for it now.
            at_once = cl.mem_flags.ALLOC_HOST_PTR if self.kind == "cpu" else 0
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | at_once, round_up(size, 16))
            # Drivers take the memory at first use, which is too late for the pool to make room.
            cl.enqueue_fill_buffer(self._queue, buffer, np.uint32(0), 0, 4)
            return buffer

        return self._run(f"allocating {size} bytes", make)

    def free(self, handle: Any) -> None:
        self._run("freeing memory", handle.release)

    def upload(self, handle: Any, data: Bytes) -> None:
        self._run("uploading", lambda: cl.enqueue_copy(self._queue, handle, data))

    def download(self, handle: Any, offset: int, data: Bytes) -> None:
        self._run("reading back", lambda: cl.enqueue_copy(self._queue, data, handle, src_offset=offset))

    def clear(self, handle: Any, size: int) -> None:
        self._run(
            "clearing memory",
            lambda: self._note(
                cl.enqueue_fill_buffer(self._queue, handle, np.uint32(0), 0, round_up(size, 4))
            ),
        )

    def copy(self, target: Any, source: Any, size: int) -> None:
        self._run(
            "copying", lambda: self._note(cl.enqueue_copy(self._queue, target, source, byte_count=size))
        )

    def flush(self) -> None:
        self._run("running kernels", lambda: self._queue.flush())

    def finish(self) -> None:
        # A device that was never used has no context yet, and needs none.
        self._run("running kernels", lambda: "_queue" in vars(self) and self._queue.finish())

    def time(self, work: Callable[[], object]) -> float:
        """The sum of the commands' own times, which leaves out the gaps between them."""
        with self.lock:
            events = self._timed = []
            try:
                work()
            finally:
                self._timed = None
            self.finish()
        return float(sum(event.profile.end - event.profile.start for event in events) * 1e-9)

    def compile(self, source: str, entry: EntryPoint) -> Program:
        options = [*entry.options, "-w"]
        rounds_correctly = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        if rounds_correctly and "-cl-fast-relaxed-math" not in options:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        key = source, " ".join(options)
        with self.lock:
            try:
                if key not in self._built:
                    self._built[key] = self._build(*key, entry)
                kernel = cl.Kernel(self._built[key], entry.name)
                fitting = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
            except cl.Error as error:
                raise self.compile_error(entry, error) from None
        # NVIDIA's figure may be far below what runs. There, a block that is too large fails to be queued.
        self.check_fits(entry, self.limits.max_block if self.target.inline_ptx else fitting)
        return _Kernel(self, kernel, entry)

    def _build(self, source: str, options: str, entry: EntryPoint) -> Any:
        """This goes below `cl.Program`, which keeps a cache of its own and makes warnings of any log."""
        fresh: list[Any] = []

        def from_source() -> Any:
            fresh.append(program := cl._cl._Program(self._context, source.encode()))
            try:
                program._build(options=options.encode(), devices=None)
            except cl.Error as error:
                log = program.get_build_info(self._device, cl.program_build_info.LOG)
                raise self.compile_error(entry, log.strip() or error) from None
            return program

        # PoCL has a cache too, and would compile each kernel a second time to give us a binary.
        if self._device.platform.name == _POCL:
            return from_source()
        key = *self._identity, options, source
        binary = files.cached(key, lambda: bytes(from_source().get_info(cl.program_info.BINARIES)[0]))
        if fresh:
            return fresh[0]
        try:
            program = cl._cl._Program(self._context, [self._device], [binary])
            program._build(options=options.encode(), devices=None)
        except cl.Error:
            return from_source()  # The driver has changed, though its version has not.
        return program


class _Kernel(Program):
    def __init__(self, device: OpenCLDevice, kernel: Any, entry: EntryPoint) -> None:
        self._device, self._kernel, self._entry = device, kernel, entry

    def prepare(self, groups: tuple[int, int]) -> Launch:
        device, kernel, entry = self._device, self._kernel, self._entry
        queue, note = device._run("opening", lambda: device._queue), device._note
        local_size = (entry.dispatch.group_size,)
        global_size = (groups[0] * groups[1] * local_size[0],)
        buffers = [i for i, binding in enumerate(entry.bindings) if binding.kind != "parameters"]
        blocks = [i for i, binding in enumerate(entry.bindings) if binding.kind == "parameters"]
        set_buffer, set_bytes, enqueue = kernel.set_arg, kernel._set_arg_buf, cl.enqueue_nd_range_kernel

        def launch(handles: Sequence[Any], parameters: bytes) -> None:
            with device.lock:
                try:
                    for position, handle in zip(buffers, handles, strict=True):
                        set_buffer(position, handle)
                    for position in blocks:
                        set_bytes(position, parameters)
                    note(enqueue(queue, kernel, global_size, local_size))
                except cl.Error as error:
                    raise device._error(
                        error, f"launching {entry.name} in blocks of {local_size[0]}"
                    ) from None

        return launch


@contextlib.contextmanager
def _roomy_stacks() -> Iterator[None]:
    """Threads that start in here get large stacks, where the C library allows it.

    PoCL keeps the local arrays of a whole block on a worker's stack, and crashes when they don't fit.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    # Each is a pthread_attr_t, with room to spare.
    usual, roomy = (ctypes.c_long * 16)(), (ctypes.c_long * 16)()
    if (
        libc is None
        or not hasattr(libc, "pthread_getattr_default_np")
        or libc.pthread_getattr_default_np(usual)
    ):
        yield
        return
    libc.pthread_attr_init(roomy)
    libc.pthread_attr_setstacksize(roomy, ctypes.c_size_t(_WORKER_STACK_BYTES))
    libc.pthread_setattr_default_np(roomy)
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)


@_roomy_stacks()
def discover(problems: list[str]) -> list[Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        problems.append("no OpenCL driver is installed")
        return []
    found: list[Device] = []
    for platform in platforms:
        try:
            listed = platform.get_devices()
        except cl.Error as error:
            problems.append(f"{platform.name}: {first_line(error)}")
            continue
        for one in listed:
            try:
                device = OpenCLDevice(one)
                device.check_compiler()
                found.append(device)
            except cl.Error as error:
                problems.append(f"{one.name} of {platform.name} can't compile kernels: {first_line(error)}")
    return found
