"""Distances between all pairs of points, as in `scipy.spatial.distance`."""

from __future__ import annotations

import functools
import math
from typing import Any

from fourfold import lang as ff

from ..arguments import real
from ..matmul.tilings import Problem, choose, count
from ..reductions.calls import MEAN, check_real
from . import kernels
from .points import SQUARES, prepared

__all__ = ["cdist", "pdist"]

_METRICS = (
    "euclidean", "sqeuclidean", "cityblock", "chebyshev", "minkowski", "cosine", "correlation", "hamming",
    "jaccard",
)  # fmt: skip
_NORMS = {1.0: "cityblock", 2.0: "euclidean", math.inf: "chebyshev"}
# With fewer coordinates, products save little, and points are more often close enough to need a second pass.
_DEPTH_FOR_PRODUCTS = 48
# Sums are short here, so two blocks should share a multiprocessor: one stores while the other adds.
_MOST_COLUMNS = 128
# With more coordinates, terms are summed in runs. That takes a second set of totals, and so a smaller tile.
_DEPTH_FOR_RUNS, _TILE_FOR_RUNS = 8192, 64
# Jaccard's counts are kept in floats.
_MOST_COUNTED = 2**24


def cdist(x: Any, y: Any, metric: str = "euclidean", *, p: float | None = None, out: Any = None) -> Any:
    """The distance from each row of `x` to each row of `y`. `p` is for "minkowski", and defaults to 2."""
    call = ff.Operands("cdist", x=x, y=y, out=out)
    x, y = call.arrays
    _check_points("cdist", "x", x)
    _check_points("cdist", "y", y)
    if y.dtype != x.dtype:
        raise TypeError(f"cdist: 'y' must hold {x.dtype}, as 'x' does, not {y.dtype}")
    if y.shape[1] != x.shape[1]:
        raise ValueError(
            f"cdist: the rows of 'x' have {x.shape[1]} elements, but those of 'y' have {y.shape[1]}"
        )
    metric, p = _metric("cdist", metric, p, x.shape[1])
    _measure(call, x, y, metric, p, call.output((len(x), len(y)), MEAN[x.dtype]))
    return call.finish()


def pdist(x: Any, metric: str = "euclidean", *, p: float | None = None, out: Any = None) -> Any:
    """As `cdist(x, x)`, but only the elements above the diagonal, row by row."""
    call = ff.Operands("pdist", x=x, out=out)
    (x,) = call.arrays
    _check_points("pdist", "x", x)
    metric, p = _metric("pdist", metric, p, x.shape[1])
    _measure(call, x, x, metric, p, call.output((len(x) * (len(x) - 1) // 2,), MEAN[x.dtype]))
    return call.finish()


def _check_points(op: str, name: str, array: ff.DeviceArray) -> None:
    check_real(op, name, array)
    if array.ndim != 2:
        raise ValueError(f"{op}: '{name}' must have 2 axes, not {array.ndim}")


def _metric(op: str, metric: Any, p: Any, depth: int) -> tuple[str, float]:
    if not isinstance(metric, str) or metric not in _METRICS:
        raise ValueError(f"{op}: 'metric' must be one of {', '.join(_METRICS)}, not {metric!r}")
    if metric == "jaccard" and depth > _MOST_COUNTED:
        raise ValueError(f"{op}: jaccard takes rows of at most {_MOST_COUNTED} elements, not {depth}")
    if p is None:
        return "euclidean" if metric == "minkowski" else metric, 2.0
    if metric != "minkowski":
        raise ValueError(f"{op}: 'p' is only for the metric minkowski, not {metric}")
    if not (p := real(op, "p", p)) > 0:
        raise ValueError(f"{op}: 'p' must be above 0, not {p}")
    return _NORMS.get(p, metric), p


@functools.lru_cache(maxsize=1024)
def _tiling(device: Any, rows: int, cols: int, depth: int, itemsize: int) -> tuple[tuple[int, ...], int]:
    """The tile and the threads that share it, after those of a matrix product of these extents."""
    tiling, _ = choose(device, Problem(1, rows, cols, depth, itemsize, is_plain=False, can_split=False))
    halvings = tiling.cols > _MOST_COLUMNS
    step = min(tiling.depth, 4) if depth <= 4 else tiling.depth
    return (tiling.rows, tiling.cols >> halvings, step), tiling.threads >> halvings


def _measure(call: ff.Operands, x: Any, y: Any, metric: str, p: float, result: ff.DeviceArray) -> None:
    if not result.size:
        return
    is_condensed, is_same = result.ndim == 1, y is x
    x = prepared(call, x, metric)
    y = x if is_same else prepared(call, y, metric)
    (rows, depth), cols = x.shape, len(y)
    if metric == "minkowski":
        kernels.minkowski(x, y.T.copy(), result, p, is_condensed, threads=(rows, cols))
        return
    metric = "cosine" if metric == "correlation" else metric
    in_runs = depth > _DEPTH_FOR_RUNS and metric != "jaccard"
    extents = (min(rows, _TILE_FOR_RUNS), min(cols, _TILE_FOR_RUNS)) if in_runs else (rows, cols)
    tile, threads = _tiling(call.device, *extents, depth, x.dtype.itemsize)
    constants, grid = (metric, tile, threads, is_condensed), (count(rows, tile[0]), count(cols, tile[1]))
    is_squares = metric in ("euclidean", "sqeuclidean", "cosine")
    if in_runs or not (metric == "jaccard" or (is_squares and depth >= _DEPTH_FOR_PRODUCTS)):
        kernels.by_terms(x, y, result, *constants, in_runs, blocks=grid)
        return
    x_squares, doubtful = SQUARES(x, axis=1), call.empty(grid, ff.i32)
    y_squares = x_squares if is_same else SQUARES(y, axis=1)
    kernels.by_products(x, y, x_squares, y_squares, result, doubtful, *constants, blocks=grid)
    if is_squares:
        kernels.redo_doubtful(x, y, result, doubtful, *constants, blocks=grid)
