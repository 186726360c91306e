"""NumPy's elementwise ops against a copy and against PyTorch, and what an operator costs the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, Target, check
from ..timing import time_host_loops


def _coin(random: np.random.Generator, count: int) -> NDArray[Any]:
    return random.random(count) < 0.5


def _measure(name: str, draws: tuple[inputs.Draw, ...], bench: Bench) -> Iterator[Row]:
    """`name` is the same function's in NumPy and PyTorch. Each call allocates its result, as theirs do."""
    count, op = bench.scale.elements, getattr(ops, name)
    hosts = [inputs.tiled(draw, (count,), seed) for seed, draw in enumerate(draws)]
    sample = inputs.sample_of(count, 64)
    expected = getattr(np, name)(*(inputs.take(host, sample) for host in hosts))

    def verify(result: Any) -> None:
        check(inputs.take(result, sample), expected, 1e-6)

    def with_torch(torch: Any) -> float:
        launch, tensors = getattr(torch, name), bench.tensors(*hosts)
        verify(launch(*tensors))
        return bench.time_torch(launch, tensors)

    arrays = bench.upload(*hosts)
    verify(result := op(*arrays))
    traffic = sum(array.nbytes for array in (*arrays, result))
    row = functools.partial(Row, bench.time(op, arrays), traffic, work=f"2^{count.bit_length() - 1}")
    yield row(bench.copy_peer(traffic), bench.speed_target(0.90))
    yield row(bench.torch_peer(name, with_torch))
    yield from map(row, bench.array_peers(name, lambda xp, *each: getattr(xp, name)(*each), hosts, verify))


def _warm_operator(bench: Bench) -> Iterator[Row]:
    hosts, times = inputs.normal(np.random.default_rng(0), 2048).reshape(2, 8, 128), []
    ours = functools.partial(operator.add, *bench.upload(*hosts))
    check(ours(), hosts[0] + hosts[1])

    def finish() -> None:
        bench.device.finish()
        bench.card.finish()

    def in_turns(torch: Any) -> float:
        theirs = functools.partial(operator.add, *bench.tensors(*hosts))
        times.extend(time_host_loops([ours, theirs], finish, bench.scale))
        return times[1]

    peer = bench.torch_peer("operator", in_turns) if bench.device.backend == "cuda" else None
    times = times or time_host_loops([ours], finish, bench.scale)
    yield Row(times[0], peer=peer, target=Target("time", 1.5) if peer else None)


CASES = [
    Case("add of two arrays", functools.partial(_measure, "add", (inputs.normal, inputs.normal))),
    Case("exp of an array", functools.partial(_measure, "exp", (inputs.normal,))),
    Case("where", functools.partial(_measure, "where", (_coin, inputs.normal, inputs.normal))),
    Case("launch of an operator", _warm_operator),
]
