"""Compiling CUDA C with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from .. import files
from ..errors import DeviceError


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise DeviceError(f"NVRTC failed: {result[0].name}")
    return result[1:]


@functools.cache
def version() -> str:
    return ".".join(map(str, _checked(nvrtc.nvrtcVersion())))


def architectures() -> list[str]:
    """Those that this NVRTC can compile for, such as "sm_90"."""
    return [f"sm_{number}" for number in _checked(nvrtc.nvrtcGetSupportedArchs())[0]]


def compile_cubin(source: str, architecture: str, options: Sequence[str] = ()) -> bytes:
    """Machine code for an architecture such as "sm_90". A failure is a DeviceError that holds the log."""
    # `--minimal` leaves out textures and the device runtime, which take much of a small program's time.
    # NVRTC's own cache would only hold a second copy.
    named = any(option.startswith("--gpu-architecture") for option in options)
    flags = (*(() if named else (f"--gpu-architecture={architecture}",)), "--minimal", "--no-cache", *options)
    return files.cached(("nvrtc", version(), *flags, source), lambda: _compile(source, flags))


def _compile(source: str, flags: Sequence[str]) -> bytes:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            text = log.rstrip(b"\0").decode(errors="replace").strip()
            raise DeviceError(f"NVRTC could not compile the kernel ({status.name}):\n{text}")
        cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
