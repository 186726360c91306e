"""What the operators and methods of device arrays call."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

# Those that are not public ops, and their modules in kernels_src.
_PRIVATE = {
    **dict.fromkeys(
        ("floor_divide", "remainder", "bitwise_and", "bitwise_or", "bitwise_xor"), "elementwise.arithmetic"
    ),
    **dict.fromkeys(("left_shift", "right_shift", "invert"), "elementwise.arithmetic"),
    "positive": "elementwise.unary",
    **dict.fromkeys(("read_at", "write_at"), "indexing.subscripts"),
}


def find(name: str) -> Callable[..., Any]:
    module = f"..kernels_src.{_PRIVATE[name]}" if name in _PRIVATE else "."
    found: Callable[..., Any] = getattr(importlib.import_module(module, __package__), name)
    return found
