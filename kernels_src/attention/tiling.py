"""How attention is cut into blocks on each device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_HEAD_SIZE = 512
_MAX_MATRIX_HEAD_SIZE = 256
_MAX_SPLITS = 64
# What starting a block costs, and what merging splits does, in steps of the loop over keys.
_BLOCK_COST, _MERGE_COST = 1, 3
_GPU_TILES = (64, 64), (64, 32), (32, 32), (32, 16), (16, 16), (16, 8), (8, 8), (8, 4), (4, 4), (2, 2), (1, 1)
# For gradients on matrix units: the rows that a block owns, and those that it takes at each step.
_MATRIX_GRADIENT_TILES = (128, 64), (128, 32), (64, 32), (64, 16)
# Columns of sums that leave a thread the registers for two tiles of scores.
_MOST_SUMS = 256
_LINE_BYTES = 128


class Tiling(NamedTuple):
    """The constants of `attend`, in its order."""

    queries: int
    keys: int
    depth: int
    width: int
    threads: int


@functools.lru_cache(maxsize=256)
def choose_tiling(device: Any, itemsize: int, rows: int, depth: int, width: int, masked: bool) -> Tiling:
    """For `rows` queries in each head. Head sizes are rounded up, so that few variants are compiled."""
    target = device.target
    depth, width = _rounded(device, depth), _rounded(device, width)
    if _uses_matrix_units(device, itemsize, max(depth, width)):
        queries = 64 if rows <= 64 else 128
        # The scores share the registers with the sums, and with the mask.
        keys = 128 if target.architecture == 90 and not masked else 64
        return Tiling(queries, keys if max(depth, width) <= 128 else keys // 2, depth, width, 2 * queries)

    def fits(queries: int, keys: int) -> bool:
        operands = (queries + keys) * (depth + 4) + keys * width + 2 * queries * (keys + 4)
        if target and target.simdgroup_matrices:
            # Their sums pass through shared memory too.
            operands += queries * (keys + width)
        return bool(operands * max(itemsize, 4) <= device.limits.max_shared_bytes)

    return _portable(device, rows, depth, width, fits)


@functools.lru_cache(maxsize=256)
def choose_gradient_tiling(
    device: Any, itemsize: int, depth: int, width: int, masked: bool
) -> tuple[Tiling, bool]:
    """The tiling of `query_gradients`, and whether dk and dv need a launch each.

    `key_gradients` takes the same, with the parts of queries and keys swapped.
    """
    target, room = device.target, device.limits.max_shared_bytes
    depth, width = _rounded(device, depth), _rounded(device, width)
    if _uses_matrix_units(device, itemsize, max(depth, width)):
        # In shared memory a row is whole lines, and what changes at each step is there twice.
        row = sum(-(-size * itemsize // _LINE_BYTES) * _LINE_BYTES for size in (depth, width))
        is_apart = depth + width > _MOST_SUMS
        most = 32 if max(depth, width) > 128 or (masked and depth + width > 128) else 64
        own, step = next(
            (own, step)
            for own, step in _MATRIX_GRADIENT_TILES
            if step <= most and (own + 2 * step) * row < room
        )
        return Tiling(own, step, depth, width, 2 * own), is_apart

    def fits(own: int, step: int) -> bool:
        operands = (own + 2 * step) * (depth + width + 8) + 3 * own * (step + 4)
        if target and target.simdgroup_matrices:
            operands += own * (2 * step + depth + width)
        return bool(operands * max(itemsize, 4) <= room)

    return _portable(device, _GPU_TILES[0][0], depth, width, fits), False


def _rounded(device: Any, size: int) -> int:
    multiple = 32 if device.kind == "gpu" else 16
    return -(-size // multiple) * multiple


def _uses_matrix_units(device: Any, itemsize: int, size: int) -> bool:
    target = device.target
    return bool(target and target.architecture >= 80 and itemsize == 2 and size <= _MAX_MATRIX_HEAD_SIZE)


def _portable(device: Any, rows: int, depth: int, width: int, fits: Callable[[int, int], bool]) -> Tiling:
    is_vectorised = bool(device.target and device.target.cpu)
    most = 64 if device.kind == "gpu" else 32 if is_vectorised else 16
    tiles = ((min(queries, most if rows > 8 else 8), min(keys, most)) for queries, keys in _GPU_TILES)
    queries, keys = next((each for each in tiles if fits(*each)), _GPU_TILES[-1])
    # Where a CPU plays a GPU, long unrolled threads cost more to compile or interpret than they save.
    threads = min(256, device.limits.max_block, max(32, queries * keys // (4 if device.kind == "gpu" else 2)))
    return Tiling(queries, keys, depth, width, 1 if is_vectorised else threads)


@functools.lru_cache(maxsize=1024)
def choose_splits(device: Any, blocks: int, steps: int) -> int:
    """How many blocks share the keys of each tile of queries, when there are too few to fill the device."""
    target = device.target
    if device.kind != "gpu":
        at_once = 8
    else:
        at_once = (target.multiprocessors or 128) * (1 if target.architecture == 90 else 2)
    if blocks >= 2 * at_once:
        return 1

    def cost(splits: int) -> int:
        waves = -(-blocks * splits // at_once)
        return waves * (-(-steps // splits) + _BLOCK_COST) + _MERGE_COST * (splits > 1)

    # Partial results take memory, so they are kept to a few waves of blocks.
    return min(range(1, min(steps, _MAX_SPLITS, 8 * at_once // blocks) + 1), key=cost)
