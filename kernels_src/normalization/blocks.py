"""How many threads share a row."""

from __future__ import annotations

import functools
from typing import Any

_ELEMENTS_A_THREAD = 8
_MIN_BLOCK = 8
# The most elements that the compiler keeps in a thread's registers.
_MOST_HELD = 32


@functools.lru_cache(maxsize=1024)
def choose_block(device: Any, cols: int) -> tuple[int, bool]:
    """The block size for rows of this length, and whether they are too long for its registers."""
    block = _MIN_BLOCK
    while block * _ELEMENTS_A_THREAD < cols and 2 * block <= device.limits.max_block:
        block *= 2
    return block, cols > block * _MOST_HELD
