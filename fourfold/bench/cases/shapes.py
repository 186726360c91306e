"""Concatenation and transposing copies, against a plain copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

Shape = tuple[int, ...]


def _data(bench: Bench, shapes: Sequence[Shape]) -> list[NDArray[Any]]:
    flat, ends = inputs.tiled(inputs.normal, (bench.scale.elements,)), np.cumsum([*map(math.prod, shapes)])
    return [each.reshape(shape) for each, shape in zip(np.split(flat, ends), shapes, strict=False)]


def _rows(bench: Bench, function: Callable[..., Any], hosts: Sequence[Any], work: str) -> Iterator[Row]:
    """`function` takes our ops, NumPy or CuPy, and then the arrays."""
    expected = function(np, *hosts)
    sample, traffic = inputs.sample_of(expected.size, 1024), 2 * expected.nbytes

    def verify(result: Any) -> None:
        check(inputs.take(result.reshape(-1), sample), inputs.take(expected.reshape(-1), sample))

    launch, arrays = functools.partial(function, ops), bench.upload(*hosts)
    verify(launch(*arrays))
    row = functools.partial(Row, bench.time(launch, arrays), traffic, work=work)
    yield row(bench.copy_peer(traffic), bench.speed_target(0.9))
    yield from map(row, bench.array_peers((__name__, work), function, hosts, verify))


def _concatenate(bench: Bench) -> Iterator[Row]:
    def join(axis: int, xp: Any, *pieces: Any) -> Any:
        return xp.concatenate(pieces, axis)

    size = bench.scale.elements
    rows, cols = math.isqrt(size) * 2, math.isqrt(size) // 2
    ways: list[tuple[str, list[Shape], int]] = [
        ("rows", [(rows // 4, cols)] * 4, 0),
        ("columns", [(rows, cols // 2)] * 2, 1),
        ("odd lengths", [(size // 2 - 1,), (size // 2 + 1,)], 0),
        ("three single columns", [(size // 4, 1)] * 3, 1),
    ]
    for work, shapes, axis in ways:
        yield from _rows(bench, functools.partial(join, axis), _data(bench, shapes), f"({work})")


def _transposing_copy(bench: Bench) -> Iterator[Row]:
    def permute(axes: Shape, xp: Any, x: Any) -> Any:
        return xp.ascontiguousarray(x.transpose(axes))

    size = bench.scale.elements
    side = math.isqrt(size)
    ways: list[tuple[Shape, Shape]] = [
        ((side * 2, side // 2), (1, 0)),
        ((16, 3, side // 8, side // 8), (0, 2, 3, 1)),
        ((side // 2, side // 2, 4), (1, 0, 2)),
        ((size // 20**3, 20, 20, 20), (0, 3, 2, 1)),
    ]
    for shape, axes in ways:
        hosts, work = _data(bench, [shape]), f"{'x'.join(map(str, shape))} to {axes}"
        yield from _rows(bench, functools.partial(permute, axes), hosts, work)


CASES = [Case("concatenate", _concatenate), Case("transposing copy", _transposing_copy)]
