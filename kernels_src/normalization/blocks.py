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


# Backward kernels keep their sums for the weights in registers, about 128 a thread, so a block takes many
# rows. This many threads fill a large GPU once; it is the same everywhere, and so is the order of the sums.
_RESIDENT_THREADS, _LARGEST_BLOCK = 132 * 512, 512
# The elements of each array that a thread holds. Each run of them costs a branch and an address.
_GRADIENT_ELEMENTS, _MOST_RUNS = 16, 8
_VECTOR_BYTES, _WARP = 16, 32
# Across channels: the elements that a thread holds, in runs of so many positions at most.
FORWARD_ELEMENTS, BACKWARD_ELEMENTS, _MOST_POSITIONS, _MOST_CHANNELS = 32, 16, 4, 16
# The positions that a block may read side by side, the best first, and the most threads that each is worth.
_TILES = ((128, 128), (32, 256), (16, _LARGEST_BLOCK), (8, _LARGEST_BLOCK))
_LEAST_PARTS = 4


def resident_blocks(block: int, work: int) -> int:
    """How many blocks share out `work` pieces. Each takes two at least, as its sums cost as much as one."""
    return min(-(-work // 2), _RESIDENT_THREADS // block)


@functools.lru_cache(maxsize=1024)
def choose_runs(device: Any, cols: int, itemsize: int) -> tuple[int, int, int, bool]:
    """For a backward: the block size, a thread's runs and their width, and whether a row is longer."""
    width = math.gcd(cols, _VECTOR_BYTES // itemsize)
    most = min(_GRADIENT_ELEMENTS // width, _MOST_RUNS)
    threads = -(-cols // (most * width))
    block = _round_up(threads, _WARP) if threads > _WARP else max(_MIN_BLOCK, _power_of_two(threads))
    block = min(block, _LARGEST_BLOCK, device.limits.max_block)
    needed = -(-cols // (block * width))
    return block, min(needed, most), width, needed > most


@functools.lru_cache(maxsize=1024)
def choose_lanes(device: Any, channels: int, length: int, elements: int) -> tuple[int, int, int, int, bool]:
    """Across channels: the block size, its runs of positions, their width, a thread's channels, and whether
    there are more. `length` is the last axis's.
    """
    width = math.gcd(length, _MOST_POSITIONS)
    held = min(elements // width, _MOST_CHANNELS, _power_of_two(-(-channels // _LEAST_PARTS)))
    for positions, most_threads in _TILES:
        lanes = min(positions // width, _WARP)
        needed = _round_up(-(-channels // held) * lanes, _WARP)
        # Each thread has a place in shared memory for two sums at each of its positions, which may be f64.
        room = device.limits.max_shared_bytes // (16 * width) - 2 * lanes
        block = min(needed, most_threads, device.limits.max_block, room // _WARP * _WARP)
        if block == needed:
            break
    return block, lanes, width, held, block < needed


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
