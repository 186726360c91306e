"""Device buffers, and the pool that reuses them."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .device import Device

_SMALLEST = 256
_MIN_IDLE_LIMIT = 2**28


class Buffer:
    """Device memory. It goes back to its pool when nothing refers to it.

    `owner` keeps alive memory that belongs to another library. An empty buffer has no handle.
    """

    __slots__ = ("_free_list", "handle", "owner", "size")

    def __init__(
        self, handle: Any, size: int, free_list: list[Any] | None = None, owner: object = None
    ) -> None:
        self.handle, self.size, self.owner, self._free_list = handle, size, owner, free_list

    def __del__(self) -> None:
        # This may run inside any allocation, so it takes no lock. Work runs in order on one queue, so
        # the next user of the memory comes after every launch that still needs it.
        if self._free_list is not None:
            self._free_list.append(self.handle)


def size_class(size: int) -> int:
    """Round up by an eighth at most, so that similar requests share buffers."""
    step = max(_SMALLEST, 1 << max(0, size.bit_length() - 4))
    return -(-size // step) * step


class Pool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._free: defaultdict[int, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(handles) for size, handles in list(self._free.items()))

    def take(self, size: int) -> Buffer:
        if size == 0:
            return Buffer(None, 0)
        limit = self._device.limits.max_buffer_bytes
        if size > limit:
            raise MemoryError(
                f"{size} bytes is more than the {limit} that one array may take on {self._device}"
            )
        size = min(size_class(size), limit)
        free_list = self._free[size]
        try:
            return Buffer(free_list.pop(), size, free_list)
        except IndexError:
            return Buffer(self._allocate(size), size, free_list)

    def _allocate(self, size: int) -> Any:
        if self.idle_bytes > max(_MIN_IDLE_LIMIT, 4 * size):
            self.release()
        try:
            return self._device.allocate(size)
        except MemoryError:
            self.release()
            return self._device.allocate(size)

    def release(self) -> None:
        """Give idle memory back to the driver."""
        with self._lock:
            self._device.finish()
            for handles in list(self._free.values()):
                while handles:
                    self._device.free(handles.pop())
