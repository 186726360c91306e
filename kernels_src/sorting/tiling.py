"""The sizes that the sorting kernels work in."""

from __future__ import annotations

import functools
from typing import Any

# Rows up to this length are sorted by counting, several to a block.
SHORT_ROW, SHORT_BLOCK = 128, 256
# A scan's block takes at least a 32-byte sector of columns, and gives a thread about this many tiles.
SCAN_BLOCK, SCAN_WIDTH, SCAN_SHARE = 256, 8, 16
# Threads (32 to 256) and items a thread (8 or more), by growing size. Long rows take the last that fits.
TILES = ((32, 8), (64, 8), (128, 8), (256, 8), (256, 16))
# The largest that fits a browser's 16 KiB of shared memory.
PORTABLE = (128, 8)
# Items a thread in top-k's blocks of 256: odd, and under 32.
SELECT_ITEMS, PORTABLE_SELECT_ITEMS = 17, 9


def _shared_bytes(block: int, items: int) -> int:
    """Staged elements and indices, counters, and at most 4 KiB for the digits' targets and the scans."""
    return 8 * block * items + 32 * block + 4096


@functools.lru_cache(maxsize=1024)
def radix_tile(device: Any, cols: int) -> tuple[int, int, bool]:
    """Threads, items and whether to rank by votes: for the least tile that holds a row, or the largest."""
    target, limits = device.target, device.limits
    votes = target is None or (target.subgroups and target.subgroup_width == 32)
    fitting = [
        (block, items)
        for block, items in TILES
        if block <= limits.max_block and _shared_bytes(block, items) <= limits.max_shared_bytes
    ]
    if target is not None and target.cpu:
        # A CPU gains nothing by other sizes, and takes seconds to compile each.
        fitting = [PORTABLE]
    block, items = next((tile for tile in fitting if tile[0] * tile[1] >= cols), fitting[-1])
    return block, items, votes


def select_items(device: Any) -> int:
    fits = device.limits.max_shared_bytes >= 4 * 256 * SELECT_ITEMS + 4096
    return SELECT_ITEMS if fits and not (device.target and device.target.cpu) else PORTABLE_SELECT_ITEMS


def scan_width(tiles: int, columns: int) -> int:
    """How many columns a block of `scan_tiles` takes. The fewer, the more threads share each."""
    width = columns
    while width > SCAN_WIDTH and SCAN_BLOCK // width * SCAN_SHARE < tiles:
        width //= 2
    return width
