"""Reductions and scans of a whole matrix, its rows and its columns; and distances between points."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_COLUMNS = 4096
# For each way to fold the matrix: the axis, and a few whole lines along it.
_WAYS: dict[str, tuple[int, Any]] = {
    "whole": (0, ...),
    "rows": (1, slice(-8, None)),
    "columns": (0, (..., slice(-8, None))),
}
# The same function in PyTorch, whose `max` along an axis would find the indices too.
_IN_TORCH = {"max": "amax"}


def _fold_one_way(name: str, way: str, bench: Bench) -> Iterator[Row]:
    """`name` is that of the op, and of NumPy's function."""
    (axis, lines), is_exact = _WAYS[way], name in ("max", "argmax")
    matrix = inputs.tiled(inputs.normal, (bench.scale.elements // _COLUMNS, _COLUMNS), 0)
    x = matrix.reshape(-1) if way == "whole" else matrix
    expected = getattr(np, name)(x[lines], axis, **({} if is_exact else {"dtype": np.float64}))

    def fold(xp: Any, x: Any) -> Any:
        return getattr(xp, name)(x, axis=axis)

    def verify(found: Any, looseness: float = 1.0) -> None:
        tolerances = (0.0, 0.0) if is_exact else (1e-5 * looseness, 1e-2 * looseness)
        if name == "cumsum":
            check(found[lines][-4096:], expected[-4096:], *tolerances)
        else:
            check(found[-8:] if found.ndim else found, expected, *tolerances)

    # A peer may add one element after another in f32, as NumPy's `cumsum` does.
    verify_peer = functools.partial(verify, looseness=100)

    def with_torch(torch: Any) -> float:
        launch = functools.partial(getattr(torch, _IN_TORCH.get(name, name)), dim=axis)
        verify_peer(launch(*(tensors := bench.tensors(x))).cpu().numpy())
        return bench.time_torch(launch, tensors)

    launch, arrays = functools.partial(fold, ops), bench.upload(x)
    verify(found := launch(*arrays))
    work = f"{'x'.join(map(str, x.shape))} {way}"
    row = functools.partial(Row, bench.time(launch, arrays), x.nbytes + found.nbytes, work=work)
    yield row(bench.torch_peer((name, way), with_torch), bench.speed_target(1.0))
    yield from map(row, bench.array_peers((name, way), fold, [x], verify_peer))


def _fold(name: str, bench: Bench) -> Iterator[Row]:
    return (row for way in _WAYS for row in _fold_one_way(name, way, bench))


def _cdist(bench: Bench) -> Iterator[Row]:
    """Only a GPU has the time for a result of the usual size."""
    cols = math.isqrt(bench.scale.elements) // (2 if bench.device.kind == "gpu" else 16)
    for depth in (3, 128):
        x, y = (inputs.tiled(inputs.normal, (rows, depth), rows) for rows in (4 * cols, cols))
        sample, arrays = inputs.sample_of(len(x)), bench.upload(x, y)
        expected = np.linalg.norm(inputs.take(x, sample)[:, None] - y, axis=-1)
        found = ops.cdist(arrays[0], arrays[1])
        check(inputs.take(found, sample), expected, 1e-5)

        def with_torch(torch: Any, points: tuple[NDArray[Any], ...] = (x, y)) -> float:
            return bench.time_torch(torch.cdist, bench.tensors(*points))

        peer, work = bench.torch_peer(("cdist", depth), with_torch), f"{len(x)}x{cols} of {depth}"
        traffic = x.nbytes + y.nbytes + found.nbytes
        yield Row(bench.time(ops.cdist, arrays), traffic, peer, bench.speed_target(1.0), work=work)


CASES = [
    *(Case(name, functools.partial(_fold, name)) for name in ("sum", "max", "argmax", "cumsum")),
    Case("cdist", _cdist),
]
