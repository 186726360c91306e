"""`fourfold devices`."""

from __future__ import annotations

import sys

from ..runtime import discovery
from ..runtime.device import Device
from .terminal import say, working


def show_devices() -> None:
    with working("Looking for devices"):
        found = discovery.devices()
    for device in found:
        say(f"{device!s:<15}{device.name} ({device.kind.upper()})\n{'':<15}{_limits(device)}")
    say(f"\nThe best is {found[0]}. Choose another with FOURFOLD_DEVICE or `with ff.device(...)`.")
    for backend in discovery.BACKENDS:
        problems = discovery.problems.get(backend, [])
        if not discovery.devices_of(backend):
            say(f"\nNo {backend} device: {discovery.HOW_TO_GET[backend]}.")
        elif problems:
            say(f"\nSome {backend} devices can't be used.")
        for problem in problems:
            say(f"  {problem}")


def _limits(device: Device) -> str:
    limits = device.limits
    parts = [f"blocks of {limits.max_block} threads", f"{_size(limits.max_shared_bytes)} shared"]
    if limits.max_buffer_bytes < sys.maxsize:
        parts.append(f"arrays of {_size(limits.max_buffer_bytes)}")
    return ", ".join([*parts, " ".join(sorted(limits.wide_types)) or "no 64-bit types"])


def _size(count: int) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{round(count / unit, 1):g} {name}"
