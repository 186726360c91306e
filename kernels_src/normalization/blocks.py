"""How many threads share a row."""

from __future__ import annotations

import functools
import math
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


# Backward kernels keep their sums for the weights in registers, so a block takes many rows. This many
# threads fill a large GPU once; it is the same everywhere, and so is the order of the sums.
_RESIDENT_THREADS, _MOST_BLOCKS = 132 * 1024, 132 * 32
_GRADIENT_ELEMENTS = 8
_VECTOR_BYTES = 16
# Across channels: the threads in a block, the positions that they read side by side, and the fewest threads
# that share a position.
_CHANNEL_BLOCK, _MOST_LANES, _LEAST_LANES, _LEAST_PARTS = 512, 32, 8, 4
# The most channels that a thread holds.
FORWARD_CHANNELS, BACKWARD_CHANNELS = 32, 16


def resident_blocks(block: int, work: int) -> int:
    """How many blocks share out `work` pieces. Each takes two at least, as its sums cost as much as one."""
    return min(-(-work // 2), _RESIDENT_THREADS // block, _MOST_BLOCKS)


@functools.lru_cache(maxsize=1024)
def choose_runs(device: Any, cols: int, itemsize: int) -> tuple[int, int, int, bool]:
    """For a backward: the block size, a thread's runs and their width, and whether a row is longer."""
    width, block = math.gcd(cols, _VECTOR_BYTES // itemsize), _MIN_BLOCK
    while block * _GRADIENT_ELEMENTS < cols and 2 * block <= device.limits.max_block:
        block *= 2
    return block, _GRADIENT_ELEMENTS // width, width, cols > block * _GRADIENT_ELEMENTS


@functools.lru_cache(maxsize=1024)
def choose_lanes(device: Any, channels: int, most_held: int) -> tuple[int, int, int, bool]:
    """Across channels: the block size, its positions, a thread's channels, and whether there are more."""
    largest = min(_CHANNEL_BLOCK, device.limits.max_block)
    parts, lanes, held = _LEAST_PARTS, _MOST_LANES, 1
    while parts * held < channels and held < most_held:
        held *= 2
    while parts * held < channels and 2 * parts * _LEAST_LANES <= largest:
        parts *= 2
    while parts * lanes > largest:
        lanes //= 2
    return parts * lanes, lanes, held, channels > parts * held
