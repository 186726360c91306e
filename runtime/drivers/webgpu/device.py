"""A WebGPU device: its memory, its pipelines and its clock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule
from wgpu.backends.wgpu_native._api import libf as checked_lib
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ....codegen.manifest import Binding, EntryPoint
from ....codegen.targets import Target
from ...device import Bytes, Kind, Launch, Program, Replay
from ...errors import DeviceError
from ...steps import Step
from ..common import ShaderDevice, round_up
from .batch import Batch

_USAGE = wgpu.BufferUsage
_MAX_BIND_GROUPS = 4096
# Transfers go through staging memory, in pieces of this size.
_PIECE = 2**25
# wgpu's own names for standard features.
_FEATURE_NAMES = {"subgroups": "subgroup"}


class WebGPUDevice(ShaderDevice):
    backend = "webgpu"

    def __init__(self, gpu: Any, name: str, kind: Kind, target: Target) -> None:
        largest = min(gpu.limits["max-buffer-size"], gpu.limits["max-storage-buffer-binding-size"])
        super().__init__(name, kind, target, largest // 256 * 256)
        self._gpu, self._batch = gpu, Batch(gpu)
        self._modules: dict[str, Any] = {}
        # By pipeline and buffers.
        self._bind_groups: dict[tuple[Any, ...], Any] = {}

    @contextlib.contextmanager
    def _doing(self, task: str) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except wgpu.GPUError as error:
                if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower():
                    raise MemoryError(f"{self} ran out of memory while {task}") from None
                raise DeviceError(f"{self} failed while {task}: {error}") from None

    def allocate(self, size: int) -> Any:
        with self._doing(f"allocating {size} bytes"):
            usage = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
            return self._gpu.create_buffer(size=round_up(max(size, 1), 16), usage=usage)

    def free(self, handle: Any) -> None:
        with self._doing("freeing memory"):
            self._batch.submit_recorded()
            # Freeing is rare enough that finding the groups that hold this buffer would not pay.
            self._bind_groups.clear()
            handle.destroy()

    def upload(self, handle: Any, data: Bytes) -> None:
        whole = len(data) // 4 * 4
        with self._doing("uploading"):
            # A write goes ahead of the commands that are submitted with it.
            self._batch.submit_recorded()
            if whole < len(data):
                self._gpu.queue.write_buffer(handle, whole, data[whole:].tobytes().ljust(4, b"\0"))
            # A write holds its staging memory until a submit, so even the shortest needs one.
            for start in range(0, len(data), _PIECE):
                if start < whole:
                    self._gpu.queue.write_buffer(handle, start, data[start : min(start + _PIECE, whole)])
                self._batch.submit()

    def download(self, handle: Any, offset: int, data: Bytes) -> None:
        with self._doing("reading back"):
            size = round_up(min(len(data), _PIECE), 4) + 4
            staging = self._gpu.create_buffer(size=size, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)
            lead = offset % 4
            for start in range(0, len(data), _PIECE):
                piece = data[start : start + _PIECE]
                words = round_up(lead + len(piece), 4)
                self._batch.encoder().copy_buffer_to_buffer(handle, offset - lead + start, staging, 0, words)
                self._batch.finish()
                staging.map_sync("READ_NOSYNC")
                piece[:] = np.frombuffer(staging.read_mapped(copy=False), np.uint8, len(piece), lead)
                staging.unmap()
            staging.destroy()

    def clear(self, handle: Any, size: int) -> None:
        with self._doing("clearing memory"):
            self._batch.encoder().clear_buffer(handle, 0, round_up(size, 4))

    def copy(self, target: Any, source: Any, size: int) -> None:
        with self._doing("copying"):
            self._batch.encoder().copy_buffer_to_buffer(source, 0, target, 0, round_up(size, 4))

    def prepare_graph(self, steps: Sequence[Step]) -> Replay:
        record, batch = super().prepare_graph(steps), self._batch
        room = sum(round_up(step.plan.entry.parameters_size, batch.alignment) for step in steps if step.plan)
        if room > batch.ring.size:
            with self._doing("making a graph"):
                batch.submit_recorded()
                self._bind_groups.clear()
                batch.make_ring(room)

        def replay(changed: Mapping[Step, bytes]) -> None:
            with self._doing("replaying a graph"), batch.in_one_submit():
                record(changed)

        return replay

    def flush(self) -> None:
        with self._doing("running kernels"):
            self._batch.submit_recorded()

    def finish(self) -> None:
        with self._doing("running kernels"):
            self._batch.finish()

    def time(self, work: Callable[[], object]) -> float:
        """The sum of the submits' own times, which leaves out the gaps between them."""
        if "timestamp-query" not in self._gpu.features:
            return super().time(work)
        with self._doing("timing"):
            self._batch.submit_recorded()
            pairs = self._batch.timestamps = []
            try:
                work()
                self._batch.submit_recorded()
            finally:
                self._batch.timestamps = None
            if not pairs:
                return 0.0
            # Results must start on multiples of 256 bytes.
            stamps = np.empty((len(pairs), 32), np.int64)
            results = self._gpu.create_buffer(
                size=stamps.nbytes, usage=_USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC
            )
            self._batch.finish()
            for position, pair in enumerate(pairs):
                self._batch.encoder().resolve_query_set(pair, 0, 2, results, 256 * position)
            self.download(results, 0, stamps.reshape(-1).view(np.uint8))
            nanoseconds_per_tick = lib.wgpuQueueGetTimestampPeriod(self._gpu.queue._internal)
            return float((stamps[:, 1] - stamps[:, 0]).sum() * nanoseconds_per_tick * 1e-9)

    def compile(self, source: str, entry: EntryPoint) -> Program:
        self.check_fits(entry, self.limits.max_block)
        features = self._gpu.features
        if missing := [name for name in entry.options if not {name, _FEATURE_NAMES.get(name)} & features]:
            raise DeviceError(f"{entry.name} needs {', '.join(missing)}, which {self} does not have")
        with self.lock:
            try:
                if source not in self._modules:
                    self._modules[source] = self._module(source)
                return _Pipeline(self, self._modules[source], entry)
            except wgpu.GPUError as error:
                raise self.compile_error(entry, error) from None

    def _module(self, source: str) -> Any:
        """wgpu's usual call adds a 64-bit counter to every loop, in case it never ends. This one does not."""
        text = ffi.from_buffer(source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *")
        wgsl.chain.sType, wgsl.code.data, wgsl.code.length = lib.WGPUSType_ShaderSourceWGSL, text, len(text)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.addressof(wgsl, "chain")
        native = checked_lib.wgpuDeviceCreateShaderModuleTrusted(
            self._gpu._internal, descriptor, lib.WGPUShaderRuntimeChecks_BoundsChecks
        )
        return GPUShaderModule("", native, self._gpu)


def _is_writable(binding: Binding) -> bool:
    return binding.kind == "status" or binding.access not in ("read", "none")


def _layout_entry(binding: Binding, parameters_size: int) -> dict[str, Any]:
    buffer: dict[str, Any] = {"type": "storage" if _is_writable(binding) else "read-only-storage"}
    if binding.kind == "parameters":
        buffer = {"type": "uniform", "has_dynamic_offset": True, "min_binding_size": parameters_size}
    return {"binding": binding.binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": buffer}


class _Pipeline(Program):
    def __init__(self, device: WebGPUDevice, module: Any, entry: EntryPoint) -> None:
        self._device, self._entry = device, entry
        gpu = device._gpu
        entries = [_layout_entry(binding, entry.parameters_size) for binding in entry.bindings]
        self._layout = gpu.create_bind_group_layout(entries=entries)
        self._pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=[self._layout]),
            compute={"module": module, "entry_point": entry.name},
        )

    def _bind(self, handles: Sequence[Any]) -> Any:
        device, entry = self._device, self._entry
        bound = list(zip((b for b in entry.bindings if b.kind != "parameters"), handles, strict=True))
        # wgpu would notice only at the end of the pass, and drop all of it.
        if any(_is_writable(binding) and handles.count(handle) > 1 for binding, handle in bound):
            raise DeviceError(
                f"{entry.name} writes a buffer that is bound twice, which WebGPU does not allow"
            )
        entries = [{"binding": binding.binding, "resource": handle} for binding, handle in bound]
        block = {"buffer": device._batch.ring, "size": entry.parameters_size}
        entries += (
            {"binding": b.binding, "resource": block} for b in entry.bindings if b.kind == "parameters"
        )
        if len(device._bind_groups) >= _MAX_BIND_GROUPS:
            device._bind_groups.clear()
        with device._doing(f"binding the arguments of {entry.name}"):
            group = device._gpu.create_bind_group(layout=self._layout, entries=entries)
        device._bind_groups[self, *handles] = group
        return group

    def prepare(self, groups: tuple[int, int]) -> Launch:
        device, entry, (x, y) = self._device, self._entry, groups
        if max(groups) > device.target.max_groups_x:
            raise DeviceError(f"{entry.name} needs {x} by {y} groups, which is more than {device} can run")
        has_block = any(binding.kind == "parameters" for binding in entry.bindings)
        room = round_up(entry.parameters_size, device._batch.alignment) if has_block else 0
        pipeline, known, dispatch = self._pipeline._internal, device._bind_groups.get, device._batch.dispatch

        def launch(handles: Sequence[Any], parameters: bytes) -> None:
            with device.lock:
                group = known((self, *handles)) or self._bind(handles)
                dispatch(pipeline, group._internal, parameters, room, x, y)

        return launch
