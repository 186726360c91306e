"""`fourfold demo`: one kernel, from Python to four shader files to every device."""

from __future__ import annotations

import runpy
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..codegen.targets import TARGETS
from ..runtime import discovery
from ..runtime.array import zeros
from ..runtime.device import Device
from ..runtime.errors import DeviceError
from ..runtime.interop import asarray
from .compiling import compile_paths
from .terminal import Failure, say, working

_SOURCE = Path(__file__).with_name("swiglu.py")
# Enough to leave the caches. A GPU gets several launches a timing, so that the host's share is small.
_ELEMENTS = {"gpu": 2**26, "cpu": 2**22}
_LAUNCHES = {"gpu": 20, "cpu": 1}
_TIMINGS = 3


def run_demo(out: Path) -> None:
    text = _SOURCE.read_text("utf-8")
    say(f"A kernel in Python:\n\n{textwrap.indent(text[text.index('@ff.kernel') :], '    ')}")
    for name in compile_paths([_SOURCE], list(TARGETS.values()), out, check=False):
        say(f"    {out / name}")
    module = out / "python" / _SOURCE.name
    swiglu = runpy.run_path(str(module))["swiglu"]
    say(f"\nRunning {module} on each device:\n")
    with working("Looking for devices"):
        devices = discovery.devices()
    errors = []
    for device in devices:
        try:
            with working(f"Running on {device}"):
                bandwidth = _check_and_time(swiglu, device)
            say(f"    {device!s:<15}matches NumPy {bandwidth / 1e9:8.1f} GB/s   {device.name}")
        except (DeviceError, MemoryError, Failure) as error:
            errors.append(f"on {device} ({device.name}): {error}")
    if missing := [backend for backend in discovery.BACKENDS if not discovery.devices_of(backend)]:
        say(f"\nNot found: {', '.join(missing)}. `fourfold devices` says how to get each.")
    if errors:
        raise Failure(*errors)


def _check_and_time(swiglu: Callable[..., None], device: Device) -> float:
    """The bytes that the kernel reads and writes in a second."""
    size = min(_ELEMENTS[device.kind], device.limits.max_buffer_bytes // 4)
    gate, up = np.random.default_rng(0).random((2, size), np.float32) * 8 - 4
    arrays = asarray(gate, device=device), asarray(up, device=device), zeros(size, np.float32, device)
    swiglu(*arrays, threads=size)
    launches = _LAUNCHES[device.kind]

    def work() -> None:
        for _ in range(launches):
            swiglu(*arrays, threads=size)

    seconds = min(device.time(work) for _ in range(_TIMINGS))
    expected = gate / (1 + np.exp(-gate)) * up
    if wrong := np.count_nonzero(~np.isclose(arrays[2].numpy(), expected, rtol=1e-5, atol=1e-6)):
        raise Failure(f"{wrong} of {size} results differ from NumPy's")
    return launches * sum(array.nbytes for array in arrays) / seconds
