"""Finding WebGPU adapters, and finding out by trial what their drivers do."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native import extras

from ....codegen.manifest import Binding, Dispatch, EntryPoint
from ....codegen.targets import WGSL
from ....dsl.limits import MAX_SUBGROUP
from ... import files
from ...device import Device
from ..common import first_line
from .device import WebGPUDevice

_FEATURES = {"subgroup", "timestamp-query", "shader-f16", "shader-int64", "shader-float32-atomic"}
# NVIDIA and lavapipe. Other drivers choose a width for each shader, and wgpu does not report the range.
_FIXED_WIDTH_VENDORS = (0x10DE, 0x10005)
_PROBE_THREADS = 128
_SUBGROUP_PROBE = f"""
@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@compute @workgroup_size({_PROBE_THREADS})
fn probe(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_invocation_id) lane: u32,
         @builtin(subgroup_size) width: u32) {{
    words[4u * thread] = width;
    words[4u * thread + 1u] = lane;
    words[4u * thread + 2u] = subgroupShuffle(thread, 0u);
    words[4u * thread + 3u] = subgroupAdd(thread);
}}
"""
_LOOP_PASSES = 200_000
# The loop's effect has no closed form, so a compiler has to keep it.
_LOOP_PROBE = """
@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@compute @workgroup_size(1)
fn probe() {
    let wanted = words[0];
    var made = 0u;
    var noise = wanted;
    while (made < wanted) { noise = (noise ^ (noise >> 7u)) * 2654435761u; made += 1u; }
    words[0] = made;
    words[1] = noise;
}
"""


def _probe(device: WebGPUDevice, source: str, threads: int, start: list[int]) -> NDArray[np.uint32]:
    """What one group makes of these words. A driver is asked once, and its answer kept on disk."""

    def run() -> bytes:
        data = np.array(start, np.uint32).view(np.uint8)
        entry = EntryPoint(
            "probe", (Binding(0, "array", "read_write"),), (), 0, Dispatch(threads, threads), ()
        )
        handle = device.allocate(len(data))
        device.upload(handle, data)
        device.compile(source, entry).prepare((1, 1))([handle], b"")
        device.download(handle, 0, data)
        device.free(handle)
        return data.tobytes()

    identity = repr(sorted(device._gpu.adapter.info.items()))
    return np.frombuffer(
        files.cached(("webgpu", wgpu.__version__, identity, source, repr(start)), run), np.uint32
    )


def _subgroup_width(device: WebGPUDevice, adapter: Any) -> int:
    """The width, if it is fixed and subgroups are runs of consecutive threads; otherwise 0."""
    fixed = adapter.info["vendor_id"] in _FIXED_WIDTH_VENDORS or adapter.info["device"].startswith("Apple")
    if not fixed or "subgroup" not in adapter.features:
        return 0
    try:
        seen = _probe(device, _SUBGROUP_PROBE, _PROBE_THREADS, [0] * 4 * _PROBE_THREADS)
    except RuntimeError:
        return 0
    if not 1 < (width := int(seen[0])) <= MAX_SUBGROUP:
        return 0
    lane = np.arange(_PROBE_THREADS) % width
    first = np.arange(_PROBE_THREADS) - lane
    expected = np.stack([np.full_like(lane, width), lane, first, first * width + sum(range(width))], axis=1)
    return width if np.array_equal(seen, expected.ravel()) else 0


def _open(adapter: Any) -> WebGPUDevice:
    gpu = adapter.request_device_sync(required_features=sorted(_FEATURES & adapter.features))
    limits, software = gpu.limits, adapter.info["adapter_type"] == "CPU"
    is_vulkan = adapter.info["backend_type"] == "Vulkan"
    target = dataclasses.replace(
        WGSL,
        max_block=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        max_shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_groups_x=limits["max-compute-workgroups-per-dimension"],
        max_buffers=min(
            limits["max-storage-buffers-per-shader-stage"], limits["max-bindings-per-bind-group"] - 1
        ),
        declares_extensions=False,
        wide_products="shader-int64" in gpu.features,
        global_float_add=is_vulkan and "shader-float32-atomic" in gpu.features,
        component_stores=is_vulkan,
    )
    device = WebGPUDevice(gpu, adapter.info["device"], "cpu" if software else "gpu", target)
    width = _subgroup_width(device, adapter)
    cuts_loops = software and int(_probe(device, _LOOP_PROBE, 1, [_LOOP_PASSES, 0])[0]) != _LOOP_PASSES
    device.target = dataclasses.replace(
        device.target,
        subgroups=bool(width),
        subgroup_width=width,
        cuts_loops=cuts_loops,
        runs_spare_lanes=software,
    )
    return device


@contextlib.contextmanager
def _quiet_wayland() -> Iterator[None]:
    """Mesa looks for a display, and libwayland complains on stderr unless this variable holds a path."""
    if "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        yield
    finally:
        del os.environ["XDG_RUNTIME_DIR"]


def discover(problems: list[str]) -> list[Device]:
    found: list[Device] = []
    with _quiet_wayland():
        # This keeps OpenGL from being loaded. It fails if the program has used wgpu already.
        with contextlib.suppress(RuntimeError):
            extras.set_instance_extras(backends=["Primary"], flags=["Empty"])
        adapters = [a for a in wgpu.gpu.enumerate_adapters_sync() if "GL" not in a.info["backend_type"]]
        for adapter in sorted(adapters, key=lambda one: one.info["adapter_type"] != "DiscreteGPU"):
            try:
                found.append(_open(adapter))
            except (RuntimeError, MemoryError, wgpu.GPUError) as error:
                problems.append(f"{adapter.info['device']}: {first_line(error)}")
    if not adapters:
        problems.append("wgpu found no Vulkan, Metal or Direct3D adapter")
    return found
