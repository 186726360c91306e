"""The sizes that the sparse products work in."""

from __future__ import annotations

import math
from typing import Any

# Threads in a block of SpMV, and the consecutive entries that each takes: a power of two from 4 to 32.
BLOCK, ITEMS = 256, 8
# A tile's length along the path. It leaves room to start the tile's loads on a multiple of ITEMS.
STEP = (BLOCK - 1) * ITEMS
# Along the path, this many rows count as one entry: a power of two.
ROWS_PER_ENTRY = 4
# Rows whose bounds a thread of SpMV loads together.
ROW_LOADS = 2
# Threads in a block of SpMM, which are few as it lasts as long as its longest row; and loads kept in flight.
DENSE_BLOCK, DENSE_LOADS = 128, 4
_LEAST_CHUNK, _MOST_CHUNK = 128, 8192
# SpGEMM by merging: its block, the rows that a thread can merge, and the most products that it then takes.
MERGE_BLOCK, _WAYS, _MOST_MERGED = 128, (8, 16, 32), 4096
# With fewer rows than this for each product of the longest, threads are too few and too slow.
_ROWS_PER_MERGED, _ALWAYS_MERGED = 32, 128
# The products that SpGEMM by sorting holds at once, at about 44 bytes each.
_GPU_PRODUCTS, _CPU_PRODUCTS = 2**26, 2**22


def chunk_length(longest_row: int, columns: int) -> int:
    """Entries of a long row that one thread of SpMM sums: a multiple of 32.

    It grows with the row, whose chunks one thread adds up, and with the columns, to bound their memory.
    """
    return min(max(_LEAST_CHUNK, math.isqrt(longest_row) // 8, columns), _MOST_CHUNK) // 32 * 32


def merge_ways(rows: int, longest_left: int, longest_right: int) -> int | None:
    """How many rows a thread of SpGEMM merges; or None, if it should sort the products instead."""
    products = longest_left * longest_right
    if (
        products > min(max(_ALWAYS_MERGED, rows // _ROWS_PER_MERGED), _MOST_MERGED)
        or rows * products >= 2**31
    ):
        return None
    return next((ways for ways in _WAYS if ways >= longest_left), None)


def batch_products(device: Any) -> int:
    most = _GPU_PRODUCTS if device.kind == "gpu" else _CPU_PRODUCTS
    return min(most, int(device.limits.max_buffer_bytes) // 16)
