"""Gather, scatter-add and histogram, against PyTorch. Its indices are i64, as usual, and ours are i32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_BINS, _RANGE = 256, (-4.0, 4.0)


def _indices(extent: int, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).integers(extent, size=shape, dtype=np.int32)


def _row(
    bench: Bench,
    work: str,
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    hosts: Sequence[Any],
    verify: Callable[[Any, bool], None],
) -> Row:
    """Both sides allocate their result. `verify` is told whether that is ours."""

    def with_torch(torch: Any) -> float:
        tensors = bench.tensors(
            *(host.astype(np.int64) if host.dtype == np.int32 else host for host in hosts)
        )
        verify(theirs(*tensors), False)
        return bench.time_torch(theirs, tensors)

    arrays = bench.upload(*hosts)
    verify(result := ours(*arrays), True)
    traffic = result.nbytes + sum(array.nbytes for array in arrays)
    peer = bench.torch_peer((__name__, work), with_torch)
    return Row(bench.time(ours, arrays), traffic, peer, bench.speed_target(1.0), work=work)


def _gather(bench: Bench) -> Iterator[Row]:
    side = math.isqrt(bench.scale.elements)
    x = inputs.tiled(inputs.normal, (side * 2, side // 2))
    index, sample = _indices(x.shape[1], x.shape), inputs.sample_of(len(x))
    expected = np.concatenate([np.take_along_axis(x[rows], index[rows], 1) for rows in sample])
    yield _row(
        bench,
        f"{len(x)}x{x.shape[1]}, within rows",
        lambda x, index: ops.gather(x, 1, index),
        lambda x, index: x.gather(1, index),
        (x, index),
        lambda result, _: check(inputs.take(result, sample), expected),
    )


def _scatter_add(bench: Bench) -> Iterator[Row]:
    size = bench.scale.elements
    x, src = inputs.normal(np.random.default_rng(1), size // 64), inputs.tiled(inputs.normal, (size,))
    index, whole = _indices(len(x), src.shape), [slice(None)]
    expected = x + np.bincount(index, src, len(x))
    yield _row(
        bench,
        f"{size} into {len(x)}",
        lambda x, index, src: ops.scatter_reduce(x, 0, index, src, "sum"),
        lambda x, index, src: x.scatter_add(0, index, src),
        (x, index, src),
        lambda result, _: check(inputs.take(result, whole), expected, 1e-5, 1e-4),
    )


def _histogram(bench: Bench) -> Iterator[Row]:
    x = inputs.tiled(inputs.normal, (bench.scale.elements,))
    expected, _ = np.histogram(x, _BINS, _RANGE)

    def verify(counts: Any, is_ours: bool) -> None:
        # PyTorch does not correct the rounding of a value beside an edge.
        check(inputs.take(counts, [slice(None)]), expected, atol=0 if is_ours else 2 + x.size * 1e-5)

    yield _row(
        bench,
        f"{x.size} into {_BINS} bins",
        lambda x: ops.histogram(x, _BINS, _RANGE)[0],
        lambda x: x.histc(_BINS, *_RANGE),
        (x,),
        verify,
    )


CASES = [Case("gather", _gather), Case("scatter-add", _scatter_add), Case("histogram", _histogram)]
