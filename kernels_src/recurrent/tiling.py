"""How a layer is spread over threads. The choices come from counting cycles, and are not tuned."""

from __future__ import annotations

from typing import Any

_WIDTHS = (32, 64, 128)
_THREADS_TO_A_UNIT = 4
# A thread of the widest layer holds three times this, and has 128 registers.
_MOST_WEIGHT_BYTES = 128
# Batch items, units and depth, then threads; the most work for each load first.
_TILES = (((32, 16, 32), 128), ((16, 16, 32), 128), ((16, 8, 32), 64))
# An element for each thread, as CPU drivers are slow to compile more.
_OFF_GPU = ((8, 8, 16), 64)
_USUAL_MULTIPROCESSORS = 64


def resident_block(device: Any, units: int, itemsize: int) -> tuple[int, int] | None:
    """The width and the threads of a block that can hold the whole layer, if there is one."""
    for width in _WIDTHS:
        fits = width // _THREADS_TO_A_UNIT * itemsize <= _MOST_WEIGHT_BYTES
        if units <= width and fits and width * _THREADS_TO_A_UNIT <= device.limits.max_block:
            return width, width * _THREADS_TO_A_UNIT
    return None


def step_tiling(device: Any, batch: int, units: int) -> tuple[tuple[int, int, int], int, tuple[int, int]]:
    """The largest tile that leaves few multiprocessors idle, its threads, and the blocks."""
    multiprocessors = getattr(device.target, "multiprocessors", 0) or _USUAL_MULTIPROCESSORS
    for choice in _TILES if device.kind == "gpu" else (_OFF_GPU,):
        shape, threads = choice
        blocks = -(-batch // shape[0]), -(-units // shape[1])
        if 4 * blocks[0] * blocks[1] >= 3 * multiprocessors:
            break
    return shape, threads, blocks
