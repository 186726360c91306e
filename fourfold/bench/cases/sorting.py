"""Sorting one long row, and the top few of many."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_K, _MOST_ROWS, _LEAST_COLS = 50, 64, 8192


def measure_argsort(bench: Bench) -> Iterator[Row]:
    """On a GPU, 2^24 f32. The input is not tiled, as a sort's speed depends on its values."""
    x = inputs.normal(np.random.default_rng(0), bench.scale.elements // 4)
    expected = np.argsort(x, kind="stable")

    def with_torch(torch: Any) -> float:
        def sort(x: Any) -> Any:
            return torch.argsort(x, stable=True)

        tensors = bench.tensors(x)
        check(sort(*tensors).cpu(), expected)
        return bench.time_torch(sort, tensors)

    def launch(x: ff.DeviceArray, out: ff.DeviceArray) -> None:
        ops.argsort(x, out=out)

    arrays = [*bench.upload(x), ff.zeros(x.shape, ff.i32)]
    launch(*arrays)
    check(arrays[1], expected)
    row = functools.partial(Row, bench.time(launch, arrays), 2 * x.nbytes, work=f"({x.size})")
    yield row(bench.torch_peer("argsort", with_torch), bench.speed_target(0.7))
    peers = bench.array_peers(
        "argsort", lambda xp, x: xp.argsort(x), [x], lambda at: check(x[at], x[expected])
    )
    yield from map(row, peers)


def measure_topk(bench: Bench) -> Iterator[Row]:
    """On a GPU, the top 50 of 64 rows of 131,072."""
    cols = max(_LEAST_COLS, bench.scale.elements // 8 // _MOST_ROWS)
    rows = max(1, bench.scale.elements // 8 // cols)
    x = inputs.normal(np.random.default_rng(0), rows * cols).reshape(rows, cols)
    expected = np.argsort(-x, kind="stable")[:, :_K]
    greatest = np.take_along_axis(x, expected, 1)

    def with_torch(torch: Any) -> float:
        tensors = bench.tensors(x)
        check(torch.topk(*tensors, _K).values.cpu(), greatest)
        return bench.time_torch(lambda x: torch.topk(x, _K), tensors)

    arrays = bench.upload(x)
    values, indices = ops.topk(arrays[0], _K)
    check(values, greatest)
    check(indices, expected)
    seconds, peer = bench.time(lambda x: ops.topk(x, _K), arrays), bench.torch_peer("topk", with_torch)
    yield Row(seconds, x.nbytes, peer, bench.speed_target(1.0), work=f"({_K} of {rows}x{cols})")


CASES = [Case("argsort", measure_argsort), Case("topk", measure_topk)]
