"""Peers written by hand against pyopencl and wgpu, with none of our runtime in the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .harness import Bench
from .results import check
from .timing import time_host_loop, time_launches, wall_clock

_BLOCK = 256
_SCALAR_SILU_MUL = """
kernel void silu_mul(global float *a, global const float *b, int n) {
    int i = get_global_id(0);
    if (i < n) {
        float gate = clamp(a[i], -80.0f, 80.0f);
        a[i] = gate / (1.0f + exp(-gate)) * b[i];
    }
}
"""
_WGSL_ADD = f"""
@group(0) @binding(0) var<storage, read_write> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;

@compute @workgroup_size({_BLOCK})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
    a[id.x] += b[id.x];
}}
"""


def time_scalar_silu_mul(
    bench: Bench, a: NDArray[Any], b: NDArray[Any], verify: Callable[[NDArray[Any]], None]
) -> float:
    """`silu_mul_inplace` as OpenCL C with one element a work-item."""
    import pyopencl as cl

    found = (device for platform in cl.get_platforms() for device in platform.get_devices())
    context = cl.Context([next(device for device in found if device.name.strip() == bench.device.name)])
    queue, kernel = cl.CommandQueue(context), cl.Program(context, _SCALAR_SILU_MUL).build().silu_mul
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    sets = [
        [cl.Buffer(context, flags, hostbuf=host) for host in (a, b)]
        for _ in range(bench.scale.copies(a.nbytes + b.nbytes))
    ]

    def launch(*buffers: Any) -> None:
        kernel(queue, (-(-a.size // _BLOCK) * _BLOCK,), (_BLOCK,), *buffers, np.int32(a.size))

    launch(*sets[0])
    result = np.empty_like(a)
    cl.enqueue_copy(queue, result, sets[0][0])
    verify(result)
    return time_launches(wall_clock(queue.finish), launch, sets, bench.scale.repeats)


def time_lone_submit(bench: Bench, a: NDArray[Any], b: NDArray[Any]) -> float:
    """`a += b` as one wgpu dispatch in a submission of its own, with all else made beforehand."""
    import wgpu

    ours: Any = bench.device
    device = ours._gpu.adapter.request_device_sync()
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
    buffers = [device.create_buffer_with_data(data=host, usage=usage) for host in (a, b)]
    stage = {"module": device.create_shader_module(code=_WGSL_ADD), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def launch() -> None:
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(a.size // _BLOCK)
        compute.end()
        device.queue.submit([encoder.finish()])

    def read() -> NDArray[Any]:
        return np.frombuffer(device.queue.read_buffer(buffers[0]), a.dtype)

    launch()
    check(read(), a + b, 1e-6)
    return time_host_loop(launch, read, bench.scale)
