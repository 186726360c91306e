"""Fused, gated, channel, batch and group norms, and the norms' gradients."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_EPS, _GROUPS = 1e-5, 32
# Below this many elements, rows and images shrink so that there are still several.
_FULL_SIZE = 2**22


@dataclass(frozen=True)
class Norm:
    """Both functions take the op, or `torch.nn.functional`, and then `x`, a like array, a weight and a bias.

    `axes` are those that a mean is taken over, once the channels are split into groups.
    """

    name: str
    rank: int
    axes: tuple[int, ...]
    ours: Callable[..., Any]
    with_torch: Callable[..., Any]
    # How many times the forward op must read or write an array like `x`.
    passes: int = 2

    def arguments(self, elements: int) -> list[NDArray[Any]]:
        cols, channels, side = (4096, 256, 64) if elements >= _FULL_SIZE else (128, 64, 4)
        item = {2: (cols,), 3: (channels, side * side), 4: (channels, side, side)}[self.rank]
        shape = (elements // int(np.prod(item)), *item)
        vectors = (inputs.normal(np.random.default_rng(seed), item[0]) for seed in (2, 3))
        return [inputs.tiled(inputs.normal, shape), inputs.tiled(inputs.normal, shape, 1), *vectors]

    def standardised(self, x: NDArray[Any]) -> tuple[Any, Any]:
        """`x` normalised in f64, and what that divided it by."""
        wide = x.astype(np.float64).reshape((len(x), _GROUPS, -1) if "group" in self.name else x.shape)
        if "rms" not in self.name:
            wide -= wide.mean(self.axes, keepdims=True)
        deviation = np.sqrt((wide * wide).mean(self.axes, keepdims=True) + _EPS)
        return (wide / deviation).reshape(x.shape), deviation

    def per_channel(self, vector: NDArray[Any]) -> NDArray[Any]:
        return vector.reshape(-1, *[1] * (self.rank - 2))


def _affine(op: Any, x: Any, _: Any, weight: Any, bias: Any) -> Any:
    return op(x, weight, bias, _EPS)


def _add_and_norm(functional: Any, x: Any, residual: Any, weight: Any, _: Any) -> Any:
    h = x + residual
    return functional.rms_norm(h, weight.shape, weight, _EPS), h


FUSED = Norm("fused_add_rms_norm", 2, (1,), lambda op, x, h, w, _: op(x, h, w, _EPS), _add_and_norm, 4)
GATED = Norm(
    "rms_norm_gated",
    2,
    (1,),
    lambda op, x, gate, w, b: op(x, w, b, gate, _EPS),
    lambda f, x, gate, w, b: (f.rms_norm(x, w.shape, w, _EPS) + b) * f.silu(gate),
    3,
)
RMS = Norm(
    "rms_norm",
    2,
    (1,),
    lambda op, x, _, w, b: op(x, w, _EPS),
    lambda f, x, _, w, b: f.rms_norm(x, w.shape, w, _EPS),
)
LAYER = Norm("layer_norm", 2, (1,), _affine, lambda f, x, _, w, b: f.layer_norm(x, w.shape, w, b, _EPS))
CHANNEL = Norm(
    "channel_norm", 3, (1,), _affine, lambda f, x, _, w, b: f.layer_norm(x.mT, w.shape, w, b, _EPS).mT
)
BATCH = Norm(
    "batch_norm_2d",
    4,
    (0, 2, 3),
    _affine,
    lambda f, x, _, w, b: f.batch_norm(x, None, None, w, b, True, 0, _EPS),
    3,
)
GROUP = Norm(
    "group_norm",
    4,
    (2,),
    lambda op, x, _, w, b: op(x, _GROUPS, w, b, _EPS),
    lambda f, x, _, w, b: f.group_norm(x, _GROUPS, w, b, _EPS),
)


def _check_sample(found: Any, expected: NDArray[Any]) -> None:
    sample = inputs.sample_of(len(expected))
    check(inputs.take(found, sample), inputs.take(expected, sample), 2e-5, 2e-5)


def _forward(norm: Norm, bench: Bench) -> Iterator[Row]:
    x, other, weight, bias = hosts = norm.arguments(bench.scale.elements)
    expected = norm.standardised(x + other if norm is FUSED else x)[0] * norm.per_channel(weight)
    if norm is not FUSED:
        expected += norm.per_channel(bias)
    if norm is GATED:
        expected *= other / (1.0 + np.exp(-other))

    def verify(results: Any) -> None:
        _check_sample(results[0] if isinstance(results, tuple) else results, expected)

    def with_torch(torch: Any, compiled: bool = False) -> float:
        launch, tensors = functools.partial(norm.with_torch, torch.nn.functional), bench.tensors(*hosts)
        timed = torch.compile(launch, fullgraph=True) if compiled else launch
        verify(timed(*tensors))
        return bench.time_torch(timed, tensors)

    launch, arrays = functools.partial(norm.ours, getattr(ops, norm.name)), bench.upload(*hosts)
    verify(launch(*arrays))
    traffic = norm.passes * x.nbytes
    row = functools.partial(Row, bench.time(launch, arrays), traffic, work="x".join(map(str, x.shape)))
    yield row(bench.copy_peer(traffic), bench.speed_target(0.85))
    yield row(bench.torch_peer(norm.name, with_torch), bench.speed_target(1.0))
    if norm is FUSED and bench.device.backend == "cuda" and bench.torch_device is not None:
        peer = bench.peer(
            "torch.compile", norm.name, lambda: with_torch(importlib.import_module("torch"), True)
        )
        yield row(peer, bench.speed_target(1.0))


def _expected_gradients(
    norm: Norm, x: NDArray[Any], dy: NDArray[Any], weight: NDArray[Any]
) -> tuple[Any, Any]:
    """Those of `x` and `weight`."""
    normal, deviation = norm.standardised(x)
    dnormal = dy * norm.per_channel(weight.astype(np.float64))
    dx = dnormal - normal * (dnormal * normal).mean(norm.axes, keepdims=True)
    if norm is not RMS:
        dx -= dnormal.mean(norm.axes, keepdims=True)
    return dx / deviation, (dy * normal).sum((0, *range(2, norm.rank)))


def _backward(norm: Norm, bench: Bench) -> Iterator[Row]:
    x, dy, weight, _ = hosts = norm.arguments(bench.scale.elements)
    dx, dweight = _expected_gradients(norm, x, dy, weight)
    name = f"{norm.name}_backward"

    def verify(gradients: Any) -> None:
        _check_sample(gradients[0], dx)
        check(inputs.take(gradients[1], [slice(None)]), dweight, 0.0, 1e-4 * np.abs(dweight).max())

    def with_torch(torch: Any) -> float:
        @functools.cache
        def recorded(*tensors: Any) -> tuple[Any, list[Any]]:
            x, weight, bias = (each.detach().requires_grad_() for each in tensors)
            y = norm.with_torch(torch.nn.functional, x, None, weight, bias)
            return y, [x, weight] if norm is RMS else [x, weight, bias]

        def backward(x: Any, dy: Any, weight: Any, bias: Any) -> Any:
            return torch.autograd.grad(*recorded(x, weight, bias), dy, retain_graph=True)

        verify(backward(*(tensors := bench.tensors(*hosts))))
        return bench.time_torch(backward, tensors)

    def launch(x: Any, dy: Any, weight: Any, bias: Any) -> Any:
        return norm.ours(functools.partial(getattr(ops, name), dy), x, None, weight, bias)

    verify(launch(*(arrays := bench.upload(*hosts))))
    # What the forward op reads twice, its backward reads twice, and dy with it.
    traffic, work = (2 * norm.passes - 1) * x.nbytes, "x".join(map(str, x.shape))
    peer = bench.torch_peer(name, with_torch)
    yield Row(bench.time(launch, arrays), traffic, peer, bench.speed_target(1.2), work=work)


CASES = [
    *(Case(norm.name, functools.partial(_forward, norm)) for norm in (FUSED, GATED, CHANNEL, BATCH, GROUP)),
    *(
        Case(f"{norm.name}_backward", functools.partial(_backward, norm))
        for norm in (RMS, LAYER, CHANNEL, BATCH)
    ),
]
