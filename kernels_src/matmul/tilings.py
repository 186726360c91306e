"""Which tiles a product is cut into, and among how many blocks its depth is shared."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Tiling(NamedTuple):
    rows: int
    cols: int
    depth: int
    threads: int
    # Multiply-adds in a nanosecond, on one multiprocessor or core.
    rate: float
    # Whether the tile is held transposed.
    swapped: bool = False

    @property
    def constants(self) -> dict[str, Any]:
        return {"TILE": (self.rows, self.cols, self.depth, self.swapped), "THREADS": self.threads}


class Problem(NamedTuple):
    matrices: int
    rows: int
    cols: int
    depth: int
    itemsize: int
    # Whether it is the usual product, and not a semiring's.
    is_plain: bool = True
    # Whether the operands' rows are whole vectors.
    is_aligned: bool = True
    can_split: bool = True


_HOPPER = (
    Tiling(128, 256, 64, 256, 3050),
    Tiling(128, 192, 64, 256, 3000),
    Tiling(128, 128, 64, 256, 2850),
    Tiling(128, 64, 128, 256, 1700),
    Tiling(64, 128, 128, 128, 2300),
    Tiling(64, 64, 128, 128, 1450),
    Tiling(32, 64, 128, 128, 1000, swapped=True),
    Tiling(16, 64, 128, 128, 700, swapped=True),
    Tiling(64, 8, 128, 128, 340),
)
_MATRIX_UNITS = (
    Tiling(128, 128, 64, 128, 1400),
    Tiling(64, 64, 64, 128, 800),
    Tiling(16, 64, 64, 128, 300, swapped=True),
    Tiling(64, 8, 64, 128, 150),
)
# Without matrix units, by the name of the target.
_LARGE = {
    "cuda": (Tiling(128, 256, 16, 256, 175), Tiling(128, 128, 16, 128, 165)),
    "wgsl": (Tiling(128, 128, 16, 256, 135), Tiling(128, 128, 8, 256, 120)),
}
_LARGE_ELSEWHERE = (Tiling(128, 128, 16, 128, 155),)
_SMALL = (Tiling(64, 64, 16, 128, 110), Tiling(8, 64, 32, 128, 30), Tiling(64, 8, 32, 128, 30))
_CPU = (Tiling(128, 128, 64, 1, 30), Tiling(32, 64, 64, 1, 20), Tiling(4, 64, 64, 1, 5))
# For what only imitates a GPU. More work for each thread runs twice as fast on a driver, but is slower to
# compile, so it is kept for products of many multiply-adds.
_EMULATED, _EMULATED_LARGE = (Tiling(32, 32, 8, 64, 1),), (Tiling(16, 32, 2, 8, 2),)
_LEAST_LARGE = 2**23

# Multiprocessors or cores, where the driver doesn't say.
_USUAL_UNITS = {"gpu": 64, "cpu": 4}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
_LEAST_SHARE = 256
# Nanoseconds to start a tile and to launch a kernel, and bytes that memory moves in a nanosecond.
_TILE_NS, _LAUNCH_NS, _BANDWIDTH = 500, 3000, 4000


def count(extent: int, size: int) -> int:
    return -(-extent // size)


def candidates(device: Any, problem: Problem) -> tuple[Tiling, ...]:
    target = device.target
    if device.kind != "gpu":
        if target and target.cpu:
            return _CPU
        work = problem.matrices * problem.rows * problem.cols * problem.depth
        return _EMULATED_LARGE if target and work >= _LEAST_LARGE else _EMULATED
    if target.architecture >= 80 and problem.itemsize == 2 and problem.is_plain:
        if not problem.is_aligned:
            # The operands pass through registers, which leaves too few for a large tile.
            return _MATRIX_UNITS[1:]
        return _HOPPER if target.architecture == 90 else _MATRIX_UNITS
    return _SMALL if problem.itemsize == 8 else (*_LARGE.get(target.name, _LARGE_ELSEWHERE), *_SMALL)


def _nanoseconds(problem: Problem, units: int, tiling: Tiling, splits: int) -> float:
    """An estimate, good enough to rank the choices."""
    matrices, rows, cols, depth, itemsize, *_ = problem
    blocks = matrices * count(rows, tiling.rows) * count(cols, tiling.cols) * splits
    work = tiling.rows * tiling.cols * tiling.depth * count(depth, tiling.depth * splits)
    multiplying = count(blocks, units) * (work / tiling.rate + _TILE_NS)
    reading = matrices * (rows + cols) * depth * itemsize / _BANDWIDTH
    summing = _LAUNCH_NS + 8 * splits * matrices * rows * cols / _BANDWIDTH if splits > 1 else 0
    return math.pow(multiplying**4 + reading**4, 0.25) + summing


def choose(device: Any, problem: Problem) -> tuple[Tiling, int]:
    """The tiling, and the number of stretches that the depth is cut into."""
    units = getattr(device.target, "multiprocessors", 0) or _USUAL_UNITS[device.kind]
    limits, size = device.limits, max(problem.itemsize, 4)
    choices = (
        (tiling, splits)
        for tiling in candidates(device, problem)
        if tiling.threads <= limits.max_block
        # Each line of a staged operand may be padded by a vector.
        and (tiling.rows + tiling.cols) * (tiling.depth * size + 16) <= limits.max_shared_bytes
        for splits in _SPLITS
        if splits == 1 or (problem.can_split and splits * _LEAST_SHARE <= problem.depth)
    )
    return min(choices, key=lambda choice: _nanoseconds(problem, units, *choice))
