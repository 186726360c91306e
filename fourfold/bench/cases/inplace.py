"""A plain copy, and the in-place ops against it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..raw_drivers import time_scalar_silu_mul
from ..results import Row, Target, check

_SCALE = 0.75


@dataclass(frozen=True)
class Update:
    """An op on `a` and `b`. It runs hundreds of times over, so `draw_b` keeps `a` from zero and infinity."""

    name: str
    launch: Callable[[Any, Any], object]
    reference: Callable[[Any, Any], Any]
    with_torch: Callable[[Any, Any, Any], object]
    draw_b: inputs.Draw = inputs.normal


def _near_one(random: np.random.Generator, count: int) -> NDArray[Any]:
    return random.uniform(0.99, 1.01, count).astype(np.float32)


def _near_three(random: np.random.Generator, count: int) -> NDArray[Any]:
    return random.uniform(2.5, 3.5, count).astype(np.float32)


def _silu_mul(a: NDArray[Any], b: NDArray[Any]) -> Any:
    gate = np.clip(a, -80, 80)
    return gate / (1 + np.exp(-gate)) * b


ADD = Update("add_inplace", ops.add_inplace, np.add, lambda torch, a, b: a.add_(b))
SCALED_ADD = Update(
    "scaled_add_inplace",
    lambda a, b: ops.scaled_add_inplace(a, b, _SCALE),
    lambda a, b: a + _SCALE * b,
    lambda torch, a, b: a.add_(b, alpha=_SCALE),
)
MUL = Update("mul_inplace", ops.mul_inplace, np.multiply, lambda torch, a, b: a.mul_(b), _near_one)
SILU_MUL = Update(
    "silu_mul_inplace",
    ops.silu_mul_inplace,
    _silu_mul,
    # PyTorch is spared the clamp, which would cost it a third pass. So it can't write back into `a`,
    # which would grow without bound.
    lambda torch, a, b: torch.nn.functional.silu(a).mul_(b),
    _near_three,
)


def _size(bench: Bench) -> str:
    return f"2^{bench.scale.elements.bit_length() - 1}"


def measure(update: Update, bench: Bench) -> Iterator[Row]:
    """The row against copy speed comes first."""
    shape = (bench.scale.elements,)
    a, b = inputs.tiled(inputs.normal, shape), inputs.tiled(update.draw_b, shape, 1)
    sample = inputs.sample_of(a.size, 4096)
    expected = update.reference(inputs.take(a, sample), inputs.take(b, sample))

    def verify(result: Any) -> None:
        check(inputs.take(result, sample), expected, 1e-5, 1e-6)

    def with_torch(torch: Any) -> float:
        launch, tensors = functools.partial(update.with_torch, torch), bench.tensors(a, b)
        verify(launch(*tensors))
        return bench.time_torch(launch, tensors)

    arrays = bench.upload(a, b)
    update.launch(*arrays)
    verify(arrays[0])
    traffic = 3 * a.nbytes
    row = functools.partial(Row, bench.time(update.launch, arrays), traffic, work=_size(bench))
    yield row(bench.copy_peer(traffic), bench.speed_target(0.97, 0.90))
    yield row(bench.torch_peer(update.name, with_torch))
    if update is SILU_MUL and (bench.device.backend, bench.device.kind) == ("opencl", "cpu"):
        scalar = bench.peer("scalar C", bench.device, lambda: time_scalar_silu_mul(bench, a, b, verify))
        yield row(scalar, Target("speed", 3.0))


def _copy(bench: Bench) -> Iterator[Row]:
    host = inputs.tiled(inputs.normal, (bench.scale.elements,))
    yield Row(bench.time_copy(host), 2 * host.nbytes, bench.copy_peer(2 * host.nbytes), work=_size(bench))


CASES = [
    Case("driver's copy", _copy),
    *(Case(update.name, functools.partial(measure, update)) for update in (ADD, SCALED_ADD, MUL, SILU_MUL)),
]
