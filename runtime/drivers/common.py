"""What the drivers share."""

from __future__ import annotations

import dataclasses
import os
import threading
from contextlib import AbstractContextManager

from ...codegen.manifest import EntryPoint
from ...codegen.targets import Target
from ...dsl.limits import MAX_BLOCK, MAX_SHARED_BYTES
from ..device import Device, Kind, Limits
from ..errors import DeviceError


class _Forked(AbstractContextManager[None]):
    """Takes the place of a lock in a forked process, where calling the driver would hang or crash."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        raise DeviceError(
            f"{self._device} was opened before this process forked, and its driver can't survive that; "
            'start workers with multiprocessing\'s "spawn" or "forkserver" method'
        )

    def __exit__(self, *exception: object) -> None:
        """It is never entered."""


class ShaderDevice(Device):
    """A device behind a native driver. Every call into the driver starts by taking `lock`."""

    target: Target

    def __init__(self, name: str, kind: Kind, target: Target, max_buffer_bytes: int) -> None:
        target = dataclasses.replace(
            target,
            max_block=min(target.max_block, MAX_BLOCK),
            max_shared_bytes=min(target.max_shared_bytes, MAX_SHARED_BYTES),
        )
        limits = Limits(target.max_block, target.max_shared_bytes, max_buffer_bytes, target.wide_types)
        super().__init__(name, kind, limits, target)
        self.lock: AbstractContextManager[object] = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        self.inherited, self.lock = True, _Forked(self)

    def check_fits(self, entry: EntryPoint, max_block: int) -> None:
        """`max_block` is the compiled kernel's own limit, which its use of registers may have lowered."""
        size, shared = entry.dispatch.group_size, self.limits.max_shared_bytes
        if size > max_block:
            raise DeviceError(
                f"{entry.name} has blocks of {size} threads, but {self} can run only {max_block} of its "
                "threads together; use a smaller block"
            )
        if entry.shared_bytes > shared:
            raise DeviceError(
                f"{entry.name} needs {entry.shared_bytes} bytes of shared memory, but {self} has {shared}"
            )

    def compile_error(self, entry: EntryPoint, log: object) -> DeviceError:
        return DeviceError(f"the driver of {self} could not compile {entry.name}:\n{str(log).strip()}")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
