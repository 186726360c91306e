"""The kernels of `cdist` and `pdist`. Each takes points as rows, and writes a distance for each pair.

Their constants:
- `TILE` is the rows, columns and depth of a block's tile. Launch a block for each tile, on two axes.
- With `CONDENSED`, `x` and `y` are the same points, and `out` is a vector of the pairs above the diagonal.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from .condensed import condensed_index

T = TypeVar("T", bound=float)
Result = TypeVar("Result", bound=float)
# |x|^2 + |y|^2 - 2 x.y is trusted down to this share of |x|^2 + |y|^2, so it loses 4 bits at most.
_LEAST_SHARE = 1 / 16
# Long sums are taken in runs of this many terms, which would else be lost to rounding.
_RUN = 2048


@ff.func
def _with_term(total: Any, a: Any, b: Any, METRIC: Const[str]) -> Any:
    if METRIC == "hamming":
        return total + 1 if a != b else total
    gap = a - b
    if METRIC == "cityblock":
        return total + abs(gap)
    return max(total, abs(gap)) if METRIC == "chebyshev" else total + gap * gap


def _step(metric: str) -> Any:
    @ff.func
    def step(total: Any, a: Any, b: Any) -> Any:
        return _with_term(total, a, b, metric)

    return step


_STEPS = {
    each: _step(each) for each in ("euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev", "hamming")
}


@ff.func
def _root(square: Any) -> Any:
    """CUDA's `sqrt` has a branch, which keeps a thread's many roots from overlapping."""
    inverse = ff.rsqrt(square)
    guess = square * inverse
    root = ff.fma(ff.fma(-guess, guess, square), 0.5 * inverse, guess)
    return root if ff.isfinite(square) & (square > 0.0) else square


@ff.func
def _finished(total: Any, depth: i32, METRIC: Const[str]) -> Any:
    if METRIC == "euclidean":
        return _root(total)
    if METRIC == "hamming":
        return total / depth if depth > 0 else math.nan
    if METRIC == "cosine":
        # The points come scaled to a length of sqrt(depth). Their gap stays accurate where 1 - cos would not.
        return min(total * (type(total)(0.5) / depth), 2.0) if depth > 0 else math.nan
    return total


@ff.func
def _corner(TILE: Const[Any]) -> tuple[i32, i32]:
    return ff.block_id(0) * TILE[0], ff.block_id(1) * TILE[1]


@ff.func
def _is_wanted(TILE: Const[Any], CONDENSED: Const[bool]) -> bool:
    row, col = _corner(TILE)
    return not CONDENSED or row < col + TILE[1] - 1


@ff.func
def _operands(x: Any, y: Any, k: i32, TILE: Const[Any]) -> Any:
    row, col = _corner(TILE)
    return tile.load(x, (row, k), (TILE[0], TILE[2])), tile.load(y, (col, k), (TILE[1], TILE[2])).T


@ff.func
def _store(out: Any, distances: Any, points: i32, TILE: Const[Any], CONDENSED: Const[bool]) -> None:
    row, col = _corner(TILE)
    if CONDENSED:
        i, j = row + tile.rows(TILE[0]), col + tile.cols(TILE[1])
        tile.scatter(out, (condensed_index(i, j, points) if i < j < points else -1,), distances)
    else:
        tile.store(out, (row, col), distances)


@ff.func
def _total(x: Any, y: Any, start: i32, stop: i32, METRIC: Const[str], TILE: Const[Any]) -> Any:
    total = tile.zeros((TILE[0], TILE[1]), type(x.dtype(0)))
    for k in range(start, stop, TILE[2]):
        left, right = _operands(x, y, k, TILE)
        total = tile.contract(left, right, total, _STEPS[METRIC])
    return total


@ff.kernel(block="THREADS")
def by_terms(
    x: Array[T],
    y: Array[T],
    out: Array[Result],
    METRIC: Const[str],
    TILE: Const[Any],
    THREADS: Const[int],
    CONDENSED: Const[bool],
    IN_RUNS: Const[bool] = False,
) -> None:
    """The distance from each row of `x` to each of `y`, term by term. Launch a block for each tile."""
    depth = x.shape[1]
    if _is_wanted(TILE, CONDENSED):
        if IN_RUNS and METRIC != "chebyshev":
            total = tile.zeros((TILE[0], TILE[1]), type(x.dtype(0)))
            for start in range(0, depth, _RUN):
                total += _total(x, y, start, min(start + _RUN, depth), METRIC, TILE)
        else:
            total = _total(x, y, 0, depth, METRIC, TILE)
        _store(out, _finished(total, depth, METRIC), len(x), TILE, CONDENSED)


@ff.kernel(block="THREADS")
def by_products(
    x: Array[T],
    y: Array[T],
    x_squares: Array[T],
    y_squares: Array[T],
    out: Array[Result],
    doubtful: Array[i32],
    METRIC: Const[str],
    TILE: Const[Any],
    THREADS: Const[int],
    CONDENSED: Const[bool],
) -> None:
    """Distances from dot products and each row's sum of squares. Launch a block for each tile.

    That is half the work of `by_terms`. `doubtful` gets a flag for each tile, set if too much cancelled.
    """
    row, col = _corner(TILE)
    is_doubtful = 0
    if _is_wanted(TILE, CONDENSED):
        dots = 0.0
        for k in range(0, x.shape[1], TILE[2]):
            left, right = _operands(x, y, k, TILE)
            dots = tile.dot(left, right, dots)
        squares = tile.gather(x_squares, (row + tile.rows(TILE[0]),)) + tile.gather(
            y_squares, (col + tile.cols(TILE[1]),)
        )
        total = squares - 2.0 * dots
        if METRIC == "jaccard":
            # The points are zeros and ones, so these are exact counts.
            _store(out, total / max(squares - dots, 1.0), len(x), TILE, CONDENSED)
        else:
            is_doubtful = tile.max(0 if ff.isfinite(total) & (total >= _LEAST_SHARE * squares) else 1)
            _store(out, _finished(total, x.shape[1], METRIC), len(x), TILE, CONDENSED)
    if ff.thread_id() == 0:
        doubtful[ff.block_id(0), ff.block_id(1)] = is_doubtful


@ff.kernel(block="THREADS")
def redo_doubtful(
    x: Array[T],
    y: Array[T],
    out: Array[Result],
    doubtful: Array[i32],
    METRIC: Const[str],
    TILE: Const[Any],
    THREADS: Const[int],
    CONDENSED: Const[bool],
) -> None:
    """Works out again, term by term, the tiles that are flagged. Launch a block for each tile."""
    if doubtful[ff.block_id(0), ff.block_id(1)] != 0:
        total = _total(x, y, 0, x.shape[1], METRIC, TILE)
        _store(out, _finished(total, x.shape[1], METRIC), len(x), TILE, CONDENSED)


@ff.kernel
def minkowski(x: Array[T], y_columns: Array[T], out: Array[Result], p: T, CONDENSED: Const[bool]) -> None:
    """The p-norm of each row of `x` less each column of `y_columns`. Launch a thread for each pair.

    The powers cost far more than the loads, so tiles would gain nothing.
    """
    i, j = ff.global_id(0), ff.global_id(1)
    if CONDENSED and i >= j:
        return
    # Gaps are taken relative to the greatest, so that their powers stay within range.
    greatest = 0.0
    for k in range(x.shape[1]):
        greatest = max(greatest, abs(x[i, k] - y_columns[k, j]))
    distance = greatest
    if ff.isfinite(greatest) and greatest > 0.0:
        total = 0.0
        for start in range(0, x.shape[1], _RUN):
            part = 0.0
            for k in range(start, min(start + _RUN, x.shape[1])):
                part += (abs(x[i, k] - y_columns[k, j]) / greatest) ** p
            total += part
        distance *= total ** (1.0 / p)
    if CONDENSED:
        out[condensed_index(i, j, len(x))] = distance
    else:
        out[i, j] = distance


# These fit every device, a browser's too.
_PORTABLE: dict[str, Any] = {"T": f32, "Result": f32, "TILE": (32, 64, 4), "THREADS": 128}
_WHOLE = {**_PORTABLE, "CONDENSED": False}
cdist_euclidean_f32 = by_terms.specialize(METRIC="euclidean", **_WHOLE)
cdist_cityblock_f32 = by_terms.specialize(METRIC="cityblock", **_WHOLE)
cdist_chebyshev_f32 = by_terms.specialize(METRIC="chebyshev", **_WHOLE)
cdist_hamming_f32 = by_terms.specialize(METRIC="hamming", **_WHOLE)
cdist_jaccard_f32 = by_products.specialize(METRIC="jaccard", **_WHOLE)
cdist_cosine_f32 = by_products.specialize(METRIC="cosine", **_WHOLE)
cdist_cosine_redo_f32 = redo_doubtful.specialize(METRIC="cosine", **_WHOLE)
cdist_minkowski_f32 = minkowski.specialize(T=f32, Result=f32, CONDENSED=False)
pdist_euclidean_f32 = by_terms.specialize(METRIC="euclidean", CONDENSED=True, **_PORTABLE)
