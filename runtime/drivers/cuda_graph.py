"""Steps as a CUDA graph. Queueing them once on a stream that is being captured makes its nodes."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from ..steps import Step
from .cuda import CudaDevice, _checked, _library


class _NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("shape", ctypes.c_uint * 7),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("extra", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


class _KernelNode:
    """A launch whose parameter block can be replaced. Its other arguments stay in the node's own memory."""

    def __init__(self, node: int, step: Step) -> None:
        entry, self._node, self._parameters = step.plan.entry, ctypes.c_void_p(node), _NodeParameters()
        _checked((_library().cuGraphKernelNodeGetParams_v2(self._node, ctypes.byref(self._parameters)),))
        count = len(entry.bindings) + len(entry.tensor_maps)
        self._arguments = (ctypes.c_void_p * count)(*self._parameters.arguments[:count])
        self._block = ctypes.create_string_buffer(entry.parameters_size)
        position = [binding.kind for binding in entry.bindings].index("parameters")
        self._arguments[position] = ctypes.addressof(self._block)
        self._parameters.arguments = self._arguments

    def update(self, executable: ctypes.c_void_p, block: bytes) -> None:
        """Launches of the graph that are queued already keep the old block."""
        self._block.raw = block
        update = _library().cuGraphExecKernelNodeSetParams_v2
        if code := update(executable, self._node, ctypes.byref(self._parameters)):
            _checked((code,), "change a scalar of a graph")


class CudaGraph:
    def __init__(self, device: CudaDevice, steps: Sequence[Step]) -> None:
        self._device = device
        self._statuses = {step.plan.status: None for step in steps if step.plan and step.plan.status}
        with device.lock, device._entered():
            graph, nodes = self._capture(steps)
            self._executable = _checked(driver.cuGraphInstantiate(graph, 0), "make a graph")
            self._address = ctypes.c_void_p(int(self._executable))
            self._kernels = {step: _KernelNode(node, step) for step, node in nodes.items()}
        weakref.finalize(self, _destroy, device, graph, self._executable).atexit = False

    def _capture(self, steps: Sequence[Step]) -> tuple[Any, dict[Step, int]]:
        """The graph, and the node of each launch that has scalars."""
        thread, nodes = self._device._thread, {}
        stream = _checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        # In the other modes, the collector could spoil the capture by freeing something.
        _checked(
            driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        usual, thread.stream = thread.stream, int(stream)
        try:
            for step in steps:
                step.run()
                if step.scalars:
                    nodes[step] = _last_node(int(stream))
        finally:
            thread.stream = usual
            ended = driver.cuStreamEndCapture(stream)
            driver.cuStreamDestroy(stream)
        return _checked(ended, "capture a graph"), nodes

    def __call__(self, changed: Mapping[Step, bytes]) -> None:
        with self._device._queueing() as stream:
            for step, block in changed.items():
                self._kernels[step].update(self._address, block)
            _checked(driver.cuGraphLaunch(self._executable, stream), "launch a graph")
            self._device.unread_status.update(self._statuses)


def _last_node(stream: int) -> int:
    """What the next command on a capturing stream would follow."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    code = _library().cuStreamGetCaptureInfo_v3(
        ctypes.c_void_p(stream),
        ctypes.byref(status),
        None,
        None,
        ctypes.byref(nodes),
        None,
        ctypes.byref(count),
    )
    _checked((code,), "capture a graph")
    assert count.value == 1
    return int(nodes[0])


def _destroy(device: CudaDevice, graph: Any, executable: Any) -> None:
    """The driver frees a graph that is still running once it has finished."""
    if not device.inherited:
        driver.cuGraphExecDestroy(executable)
        driver.cuGraphDestroy(graph)
