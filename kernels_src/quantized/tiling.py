"""What the choice of tile sizes depends on."""

from __future__ import annotations

from typing import Any


def has_matrix_units(device: Any) -> bool:
    return device.target is not None and bool(device.target.architecture >= 80)


def cpu_threads(device: Any) -> int:
    """A block of one thread lets a CPU's own compiler multiply tiles in vectors."""
    return 1 if device.target is not None and device.target.cpu else 64
