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


def _fold(name: str, bench: Bench) -> Iterator[Row]:
    """`name` is that of the op, and of NumPy's function."""
    matrix = inputs.tiled(inputs.normal, (bench.scale.elements // _COLUMNS, _COLUMNS), 0)
    (uploaded,), is_exact = bench.upload(matrix), name in ("max", "argmax")
    for way, (axis, lines) in _WAYS.items():
        x, array = (matrix.reshape(-1), uploaded.reshape(-1)) if way == "whole" else (matrix, uploaded)
        expected = getattr(np, name)(x[lines], axis, **({} if is_exact else {"dtype": np.float64}))
        launch = functools.partial(getattr(ops, name), axis=axis)
        found = launch(array)
        if name == "cumsum":
            check(found[lines][-4096:], expected[-4096:], 1e-5, 1e-2)
        else:
            check(found[-8:] if found.ndim else found, expected, *(() if is_exact else (1e-5, 1e-2)))

        def with_torch(torch: Any, x: NDArray[Any] = x, axis: int = axis) -> float:
            function = getattr(torch, _IN_TORCH.get(name, name))
            return bench.time_torch(functools.partial(function, dim=axis), bench.tensors(x))

        peer, target = bench.torch_peer((name, way), with_torch), bench.speed_target(1.0)
        work = f"{'x'.join(map(str, x.shape))} {way}"
        yield Row(bench.time(launch, [array]), x.nbytes + found.nbytes, peer, target, work=work)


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
