"""Finding devices, and choosing one."""

from __future__ import annotations

import importlib
import os
import re
import sys
import threading

from .device import Device, chosen
from .errors import DeviceError

# Among devices of one kind, best first. On a Mac, our Metal driver is unproven and OpenCL is deprecated.
BACKENDS = (
    *(("webgpu", "metal", "opencl") if sys.platform == "darwin" else ("cuda", "opencl", "webgpu")),
    "interpreter",
)
HOW_TO_GET = {
    "cuda": "it needs an NVIDIA GPU, its driver, and fourfold's `cuda` extra",
    "opencl": "install your GPU's OpenCL driver, or PoCL for the CPU (Debian, Ubuntu: pocl-opencl-icd)",
    "webgpu": "install a Vulkan driver (for the CPU on Debian, Ubuntu: mesa-vulkan-drivers and libvulkan1)",
    "metal": "it needs a Mac, and fourfold's `metal` extra",
}

_lock = threading.RLock()
_found: dict[str, list[Device]] = {}
_default: list[Device] = []
# For each backend, why some or all of its devices can't be used.
problems: dict[str, list[str]] = {}


def devices_of(backend: str) -> list[Device]:
    with _lock:
        if backend not in _found:
            problems[backend] = []
            module = ".interpreter.device" if backend == "interpreter" else f".drivers.{backend}"
            found = []
            try:
                if backend in BACKENDS:
                    found = importlib.import_module(module, __package__).discover(problems[backend])
            except (ImportError, OSError, RuntimeError) as error:
                problems[backend].append(str(error).strip().partition("\n")[0])
            register(backend, sorted(found, key=lambda device: device.kind != "gpu"))
        return _found[backend]


def register(backend: str, found: list[Device]) -> None:
    for index, one in enumerate(found):
        one.index = index
    _found[backend] = found


def devices() -> list[Device]:
    """Every usable device, best first. The interpreter is always there, and last."""
    return sorted(
        (one for backend in BACKENDS for one in devices_of(backend)), key=lambda one: one.kind != "gpu"
    )


def device(name: str | Device | None = None) -> Device:
    """The device called "opencl" or "opencl:1", or the current one. Use it in a `with` block to choose it."""
    if name is None:
        return current_device()
    if isinstance(name, Device):
        return name
    match = re.fullmatch(r"(\w[\w-]*)(?::(\d+))?", name.strip().lower()) if isinstance(name, str) else None
    if match is None or not (match[1] in (*BACKENDS, *HOW_TO_GET) or match[1] in _found):
        raise DeviceError(
            f"there is no device {name!r}: name one of {', '.join(BACKENDS)}, with :N for the Nth"
        )
    backend, index = match[1], int(match[2] or 0)
    found = devices_of(backend)
    if index < len(found):
        return found[index]
    if found:
        raise DeviceError(f"there is no device {name!r}, only {', '.join(map(str, found))}")
    reasons = "".join(f" ({problem})" for problem in problems[backend])
    raise DeviceError(f"no {backend} device was found{reasons}: {HOW_TO_GET[backend]}")


def cuda_device(ordinal: int) -> Device:
    """The device that another library knows by this number."""
    device("cuda")
    for one in devices_of("cuda"):
        if one.ordinal == ordinal:
            return one
    raise DeviceError(f"CUDA device {ordinal} can't be used: {'; '.join(problems['cuda'])}")


def current_device() -> Device:
    if stack := chosen.get():
        return stack[-1]
    if name := os.environ.get("FOURFOLD_DEVICE"):
        return device(name)
    with _lock:
        if not _default:
            # Nothing beats a GPU of the first backend, so the other drivers need not even be loaded.
            first = [one for one in devices_of(BACKENDS[0]) if one.kind == "gpu"]
            _default.append((first or devices())[0])
            if _default[0].backend == "interpreter":
                print(
                    "fourfold: no device driver was found, so kernels run on the slow NumPy interpreter. "
                    "`fourfold devices` says how to get a faster device.",
                    file=sys.stderr,
                )
        return _default[0]


def synchronize() -> None:
    """Wait for every launch so far, and raise the first error that one of them recorded."""
    for found in list(_found.values()):
        for one in found:
            if not one.inherited:
                one.synchronize()
