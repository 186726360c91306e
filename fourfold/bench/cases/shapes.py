"""Concatenation and transposing copies, against a plain copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

Shape = tuple[int, ...]


def _data(bench: Bench, shapes: Sequence[Shape]) -> list[NDArray[Any]]:
    flat, ends = inputs.tiled(inputs.normal, (bench.scale.elements,)), np.cumsum([*map(math.prod, shapes)])
    return [each.reshape(shape) for each, shape in zip(np.split(flat, ends), shapes, strict=False)]


def _row(bench: Bench, launch: Callable[..., object], hosts: Sequence[Any], expected: Any, work: str) -> Row:
    """`launch` takes the result first."""
    arrays = [ff.zeros(expected.shape, expected.dtype), *bench.upload(*hosts)]
    launch(*arrays)
    sample = inputs.sample_of(expected.size, 1024)
    check(inputs.take(arrays[0].reshape(-1), sample), inputs.take(expected.reshape(-1), sample))
    traffic = 2 * expected.nbytes
    return Row(
        bench.time(launch, arrays), traffic, bench.copy_peer(traffic), bench.speed_target(0.9), work=work
    )


def _concatenate(bench: Bench) -> Iterator[Row]:
    def launch(axis: int, out: Any, *pieces: Any) -> None:
        ops.concatenate(pieces, axis, out=out)

    size = bench.scale.elements
    rows, cols = math.isqrt(size) * 2, math.isqrt(size) // 2
    ways: list[tuple[str, list[Shape], int]] = [
        ("rows", [(rows // 4, cols)] * 4, 0),
        ("columns", [(rows, cols // 2)] * 2, 1),
        ("odd lengths", [(size // 2 - 1,), (size // 2 + 1,)], 0),
        ("three single columns", [(size // 4, 1)] * 3, 1),
    ]
    for work, shapes, axis in ways:
        hosts = _data(bench, shapes)
        yield _row(bench, functools.partial(launch, axis), hosts, np.concatenate(hosts, axis), f"({work})")


def _transposing_copy(bench: Bench) -> Iterator[Row]:
    def launch(axes: Shape, out: Any, x: Any) -> None:
        ops.ascontiguousarray(x.transpose(axes), out=out)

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
        yield _row(bench, functools.partial(launch, axes), hosts, hosts[0].transpose(axes), work)


CASES = [Case("concatenate", _concatenate), Case("transposing copy", _transposing_copy)]
