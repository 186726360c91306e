"""How a convolution is cut into blocks on each device."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

Box = tuple[int, int, int]


class Tiling(NamedTuple):
    """The constants of `convolve`, in its order."""

    pixels: int
    filters: int
    depth: int
    threads: int


def copies_boxes(device: Any, itemsize: int, channels: int) -> bool:
    """Whether Hopper's copy engine can feed its matrix units. It takes pixels of whole 16-byte vectors."""
    return (
        itemsize == 2 and channels % 8 == 0 and device.target is not None and device.target.architecture == 90
    )


@functools.lru_cache(maxsize=256)
def choose_tiling(
    device: Any, itemsize: int, pixels: int, groups: int, channels: int, filters: int
) -> Tiling:
    """`channels` and `filters` are those of one group."""
    target = device.target
    if target and target.cpu:
        return Tiling(32, 64 if filters > 16 and itemsize < 8 else 16, 32, 1)
    if device.kind != "gpu":
        return Tiling(32, 16, 16, 256)
    width = next((width for width in (16, 32, 64) if filters <= width), 128)
    blocks = -(-pixels // 128) * groups * -(-filters // width)
    multiprocessors = target.multiprocessors or 64
    if itemsize == 2 and target.architecture >= 80:
        # Taller tiles read the weights less often, if there are enough of them to go round.
        is_tall = target.architecture == 90 and channels >= 64 and blocks >= 3 * multiprocessors // 2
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
