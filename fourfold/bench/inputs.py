"""Large random inputs that are quick to make, and samples of large results that are quick to check."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A prime, so that no two rows or blocks of a tiled input are alike.
_PERIOD = 1_000_003
_SAMPLES = 48

Draw = Callable[[np.random.Generator, int], NDArray[Any]]


def normal(random: np.random.Generator, count: int) -> NDArray[Any]:
    return random.standard_normal(count, np.float32)


@functools.lru_cache(maxsize=3)
def tiled(draw: Draw, shape: tuple[int, ...], seed: int = 0) -> NDArray[Any]:
    """A random block, repeated to fill `shape`. Devices share it, so it must not be changed."""
    return np.resize(draw(np.random.default_rng(seed), min(_PERIOD, math.prod(shape))), shape)


def sample_of(length: int, run: int = 1) -> list[slice]:
    """Runs along an axis: the first, the last, and others at random."""
    last = max(0, length - run)
    starts = {0, last, *np.random.default_rng(length).integers(last + 1, size=_SAMPLES).tolist()}
    return [slice(start, start + run) for start in sorted(starts)]


def take(array: Any, sample: list[slice]) -> NDArray[np.float64]:
    """Parts of a NumPy array, device array or tensor, without reading the rest."""
    parts = (array[run] for run in sample)
    return np.concatenate(
        [np.asarray(p.cpu().numpy() if hasattr(p, "cpu") else p, np.float64) for p in parts]
    )
