"""Replaying a graph of small kernels, where the launches are all the work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, Target, check
from ..timing import time_host_loop

_KERNELS, _COUNT = 200, 1024
_A, _B = inputs.normal(np.random.default_rng(0), 2 * _COUNT).reshape(2, _COUNT)
# One in so many launches takes the scalar, as a model's layers take their position.
_SCALAR_EVERY = 10


def _time(bench: Bench, replay: Callable[[], object], finish: Callable[[], object]) -> float:
    replays = max(1, bench.scale.host_launches // 50)
    return time_host_loop(replay, finish, replace(bench.scale, host_launches=replays))


def _row(bench: Bench, replay: Callable[[], object], bound: float | None) -> Row:
    def with_torch(torch: Any) -> float:
        a, b = bench.tensors(_A, _B)
        with torch.cuda.device(bench.card.index), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(_KERNELS):
                a.add_(b, alpha=0.5)
        graph.replay()
        _check(a.cpu().numpy(), 0.5 * _KERNELS)
        return _time(bench, graph.replay, bench.card.finish)

    return Row(
        _time(bench, replay, bench.device.finish),
        peer=bench.torch_peer("graph", with_torch) if bench.card.backend == "cuda" else None,
        target=Target("time", bound) if bound and bench.device.backend == "cuda" else None,
        work=f"({_KERNELS} kernels)",
    )


def _check(found: Any, factor: float) -> None:
    check(found, _A + factor * _B.astype(np.float64), 1e-4, 1e-4)


def _replay(bench: Bench) -> Iterator[Row]:
    a, b = bench.upload(_A, _B)
    with ff.capture() as graph:
        for _ in range(_KERNELS):
            ops.scaled_add_inplace(a, b, 0.5)
    graph.replay()
    _check(a, 0.5 * _KERNELS)
    yield _row(bench, graph.replay, 1.1)


def _replay_with_scalar(bench: Bench) -> Iterator[Row]:
    (a, b), factor = bench.upload(_A, _B), ff.scalar(ff.f32)
    with ff.capture() as graph:
        for step in range(_KERNELS):
            ops.scaled_add_inplace(a, b, 0.0 if step % _SCALAR_EVERY else cast(float, factor))
    values = itertools.cycle([0.25, -0.25])

    def replay() -> None:
        factor.set(next(values))
        graph.replay()

    replay()
    _check(a, 0.25 * _KERNELS / _SCALAR_EVERY)
    yield _row(bench, replay, None)


CASES = [Case("graph replay", _replay), Case("graph replay, new scalar", _replay_with_scalar)]
