"""How many threads share a row."""

from __future__ import annotations

import functools
from typing import Any

# Few elements a thread spread a short row's loads widely; in a large block, more pay for its reductions.
_FEW_ELEMENTS, _MANY_ELEMENTS, _LARGE_BLOCK = 8, 16, 128
_MIN_BLOCK = 8
# The most elements that the compiler keeps in a thread's registers.
_MOST_HELD = 32


@functools.lru_cache(maxsize=1024)
def choose_block(device: Any, cols: int) -> tuple[int, bool]:
    """The block size for rows of this length, and whether they are too long for its registers."""
    block = _MIN_BLOCK
    while 2 * block <= device.limits.max_block:
        if block * (_FEW_ELEMENTS if block < _LARGE_BLOCK else _MANY_ELEMENTS) >= cols:
            break
        block *= 2
    return block, cols > block * _MOST_HELD
