"""Padding for shared memory, found by counting the bank conflicts of each candidate."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BANKS = 32
# The threads whose accesses are counted. Later ones mostly repeat their pattern.
_SAMPLE = 4 * BANKS


class Padding(NamedTuple):
    """Element `p` of a line lies at `line * pitch + p + p // period * gap`."""

    pitch: int
    period: int
    gap: int


def first_threads(lines: int, width: int, across: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """The line of each thread, and which of that line's `width` butterflies it has."""
    work = np.minimum(np.arange(_SAMPLE), lines * width - 1)
    return (work % lines, work // lines) if across else (work // width, work % width)


def conflicts(slots: NDArray[Any]) -> Any:
    """The extra cycles that accesses take. The last axis is by thread; threads may share a slot."""
    ordered = np.sort(slots.reshape(*slots.shape[:-1], -1, BANKS))
    distinct = np.diff(ordered, prepend=-1) != 0
    groups = np.arange(ordered.size) // BANKS * BANKS
    counts = np.bincount(groups + ordered.ravel() % BANKS, distinct.ravel(), ordered.size)
    return (counts.reshape(ordered.shape).max(-1) - 1).sum(-1)


def choose_padding(
    length: int,
    span: int,
    radix: int,
    writers: tuple[NDArray[Any], NDArray[Any]],
    readers: tuple[NDArray[Any], NDArray[Any]],
    stride: int,
    max_pitch: int,
) -> Padding:
    """For the results of a stage, of which each reader takes every `stride`th.

    Gaps fall only where all of a thread's accesses stay a constant distance from its first.
    """
    group = span * radix
    periods = [p for p in (group, 2 * group, 4 * group, 8 * group) if p < length]
    gaps = sorted({1, span % BANKS, (span - group) % BANKS} - {0})
    shapes = [(length, 0), *((p, gap) for p in periods if stride % p == 0 or p % stride == 0 for gap in gaps)]
    candidates = [
        Padding(pitch, period, gap)
        for period, gap in shapes
        for least in [length + (length - 1) // period * gap]
        for pitch in range(least, min(least + BANKS, max_pitch + 1))
    ]
    pitches, periods_of, gaps_of = np.array(candidates).T[..., None]
    written = writers[0], writers[1] // span * group + writers[1] % span
    cost = sum(conflicts(line * pitches + p + p // periods_of * gaps_of) for line, p in (written, readers))
    return candidates[int(np.lexsort((pitches[:, 0], cost))[0])]
