"""How a convolution is cut into blocks on each device."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

Box = tuple[int, int, int]
# A shorter part of a sum would spend its time on its stores.
_LEAST_STEPS = 8
_UNFOLDED_MULTIPLE, _MOST_UNFOLDED = 32, 64


class Tiling(NamedTuple):
    """The constants of `convolve`, in its order."""

    pixels: int
    filters: int
    depth: int
    threads: int


def wants_dense(device: Any) -> bool:
    """Whether a copy of the pixels with their channels side by side pays for itself."""
    return bool(device.kind == "gpu")


def copies_boxes(device: Any, itemsize: int, channels: int) -> bool:
    """Whether Hopper's copy engine can feed its matrix units. It takes pixels of whole 16-byte vectors."""
    return (
        itemsize == 2 and channels % 8 == 0 and device.target is not None and device.target.architecture == 90
    )


def unfolded_width(device: Any, itemsize: int, values: int) -> int:
    """The channels of a pixel that holds a row of taps' `values`, or 0 if making such pixels doesn't pay."""
    width = -(-values // _UNFOLDED_MULTIPLE) * _UNFOLDED_MULTIPLE
    return width if copies_boxes(device, itemsize, width) and width <= _MOST_UNFOLDED else 0


@functools.lru_cache(maxsize=256)
def choose_tiling(
    device: Any, itemsize: int, pixels: int, groups: int, channels: int, filters: int
) -> Tiling:
    """`channels` and `filters` are those of one group."""
    target = device.target
    if target and target.cpu:
        return Tiling(32, 64 if filters > 16 and itemsize < 8 else 16, 32, 1)
    if device.kind != "gpu":
        # The interpreter is quickest with many threads, and a driver that imitates a GPU with few.
        return Tiling(32, 32, 4, 32) if target else Tiling(32, 16, 16, 256)
    width = next((width for width in (16, 32, 64) if filters <= width), 128)
    blocks = -(-pixels // 128) * groups * -(-filters // width)
    multiprocessors = target.multiprocessors or 64
    if itemsize == 2 and target.architecture >= 80:
        # Taller tiles read the weights less often, if there are enough of them to go round.
        is_tall = target.architecture == 90 and channels >= 32 and blocks >= 3 * multiprocessors // 2
        height = 256 if is_tall else 128 if 2 * blocks > multiprocessors else 64
        return Tiling(height, width, 64 if channels > 32 else 32, min(256, 2 * height))
    height = 128 if blocks >= multiprocessors and itemsize < 8 else 64
    width = min(width, height)
    depth = 16 if device.limits.max_shared_bytes >= 48 * 1024 else 8
    return Tiling(height, width, depth, min(device.limits.max_block, 256 if width == height else 128))


@functools.lru_cache(maxsize=256)
def choose_box(extents: Box, pixels: int) -> tuple[Box, Box]:
    """The box of `pixels`, a power of 2, that covers these extents in the fewest blocks; and their counts."""
    sides = [1 << power for power in range(pixels.bit_length())]
    boxes = [
        (pixels // (rows * cols), rows, cols) for rows in sides for cols in sides if rows * cols <= pixels
    ]

    def counts(box: Box) -> Box:
        images, rows, cols = (-(-extent // side) for extent, side in zip(extents, box, strict=True))
        return images, rows, cols

    box = min(boxes, key=lambda box: (math.prod(counts(box)), box[0], box[1]))
    return box, counts(box)


@functools.lru_cache(maxsize=256)
def choose_gradient_tiling(device: Any, itemsize: int, rows: int, filters: int) -> Tiling:
    """For the weights' gradient, whose tiles have `rows` of taps and channels, and sum over pixels."""
    # Parts of the sum fill the device, so tiles are as large as for any number of pixels.
    tiling = choose_tiling(device, itemsize, 2**30, 1, 64, filters)
    if device.kind != "gpu":
        return tiling
    height = min(tiling.pixels, 128 if rows > 64 else 64)
    width = 256 if tiling.pixels == 256 and height == 128 and filters % 256 == 0 else tiling.filters
    return Tiling(height, width, tiling.depth, min(tiling.threads, 2 * height))


def count_parts(device: Any, blocks: float, steps: int, most_steps: int) -> int:
    """The parts to cut a sum into, if each takes the room of so many multiprocessors.

    No part has more than `most_steps`, which bounds its rounding error and the passes of its loop.
    """
    multiprocessors = (device.target.multiprocessors or 64) if device.kind == "gpu" else 2
    at_once = max(1, int(multiprocessors / blocks))
    waves = -(-steps // (most_steps * at_once))
    return max(1, min(waves * at_once, steps // _LEAST_STEPS))
