"""What the choice of tile sizes depends on."""

from __future__ import annotations

from typing import Any


def has_matrix_units(device: Any) -> bool:
    return device.target is not None and bool(device.target.architecture >= 80)
