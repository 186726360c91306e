"""Cholesky, LU and solves: of many small matrices, and of one large one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check
from ..timing import time_host_loop

_SMALL = 32
# These leave out the wait that checks for a singular matrix, as ours do.
_TORCH_OPS = {"cholesky": "cholesky_ex", "lu_factor": "lu_factor_ex", "solve": "solve_ex"}
_FLOPS_PER_CUBE = {"cholesky": 1 / 3, "lu_factor": 2 / 3, "solve": 2 / 3}


def _arguments(name: str, count: int, n: int) -> list[NDArray[Any]]:
    # Not tiled: a repeated block would make a large matrix singular.
    a = inputs.normal(np.random.default_rng(1), count * n * n).reshape(count, n, n)
    if name == "cholesky":
        # The eigenvalues of a + a.mT lie within about 2.9 sqrt(n) of zero.
        return [a + a.mT + np.float32(6 * math.sqrt(n)) * np.eye(n, dtype=np.float32)]
    return [a, inputs.tiled(inputs.normal, (count, n, 1), 2)] if name == "solve" else [a]


def _check(name: str, arguments: list[NDArray[Any]], results: tuple[Any, ...], first_row: int) -> None:
    """Residuals on a random vector, which cost no more than reading the factors."""
    sample = inputs.sample_of(len(arguments[0]))
    a, found = inputs.take(arguments[0], sample), inputs.take(results[0], sample)
    n = a.shape[-1]
    probe = np.random.default_rng(3).standard_normal((n, 1))
    if name == "solve":
        scale = np.abs(a) @ np.abs(found)
        check((a @ found - inputs.take(arguments[1], sample)) / scale, np.zeros_like(found), atol=1e-5)
    elif name == "cholesky":
        check(found @ (found.mT @ probe), a @ probe, atol=1e-4 * n)
    else:
        expected, upper = a @ probe, np.triu(found) @ probe
        for vector, pivots in zip(expected, inputs.take(results[1], sample) - first_row, strict=True):
            for row, other in enumerate(pivots.astype(int)):
                vector[[row, other]] = vector[[other, row]]
        check(np.tril(found, -1) @ upper + upper, expected, atol=1e-4 * n)


def measure(name: str, is_batch: bool, bench: Bench) -> Iterator[Row]:
    """On a GPU, 10,000 of 32 by 32, or one of 4096 by 4096, whose launches overflow a device's timer."""
    elements = bench.scale.elements
    count, n = (max(10_000 * elements // 2**26, 1), _SMALL) if is_batch else (1, math.isqrt(elements) // 2)
    arguments = _arguments(name, count, n)
    scale = replace(bench.scale, host_launches=20 if is_batch and bench.device.kind == "gpu" else 1)

    def timed(
        op: Callable[..., Any], arrays: list[Any], finish: Callable[[], object], first_row: int
    ) -> float:
        results = op(*arrays)
        _check(name, arguments, results if isinstance(results, tuple) else (results,), first_row)
        return time_host_loop(functools.partial(op, *arrays), finish, scale)

    def with_torch(torch: Any) -> float:
        op = getattr(torch.linalg, _TORCH_OPS[name])
        return timed(op, bench.tensors(*arguments), bench.finish_torch, first_row=1)

    yield Row(
        timed(getattr(ops.linalg, name), bench.upload(*arguments), bench.device.finish, first_row=0),
        traffic=(1 if name == "solve" else 2) * arguments[0].nbytes,
        flops=int(_FLOPS_PER_CUBE[name] * count * n**3),
        peer=bench.torch_peer((name, count, n), with_torch),
        target=bench.speed_target(1.0 if is_batch else 0.4),
        work=f"({count}x{n}x{n})",
    )


CASES = [
    *(Case(f"{name} of a batch", functools.partial(measure, name, True)) for name in _TORCH_OPS),
    *(Case(f"{name} of one", functools.partial(measure, name, False)) for name in ("cholesky", "lu_factor")),
]
