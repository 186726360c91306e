"""Pooling and upsampling, and their gradients. Off a GPU, only the first op is timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

# The side of the larger of a plane and its result.
_SIDE = 64


def _stem_windows() -> Any:
    """The cells of each window of 3, at a stride of 2 and with a padding of 1."""
    return abs(np.arange(_SIDE) - 2 * np.arange(_SIDE // 2)[:, None]) <= 1


def _tents() -> Any:
    centres = np.clip((np.arange(_SIDE) + 0.5) / 2 - 0.5, 0, _SIDE // 2 - 1)
    return np.maximum(0, 1 - abs(centres[:, None] - np.arange(_SIDE // 2)))


class _Pooling(NamedTuple):
    name: str
    options: tuple[Any, ...]
    # The weight of each cell in each result, along either axis, before each result's are made to sum to 1.
    weights: Callable[[], Any]
    # It takes `torch.nn.functional`.
    with_torch: Callable[[Any, Any], Any]

    def expected(self, x: NDArray[Any], dy: NDArray[Any]) -> tuple[Any, Any]:
        """The result for one plane, and the plane's gradient."""
        weights = self.weights()
        if "max" not in self.name:
            weights = weights / weights.sum(1, keepdims=True)
            return weights @ x @ weights.T, weights.T @ dy @ weights
        covered = weights[:, None, :, None] & weights[None, :, None, :]
        places = np.where(covered, x, -np.inf).reshape(dy.size, -1).argmax(1)
        return x.flat[places].reshape(dy.shape), np.bincount(places, dy.ravel(), x.size).reshape(x.shape)


_POOLINGS = (
    _Pooling("avg_pool_2d", (3, 2, 1), _stem_windows, lambda f, x: f.avg_pool2d(x, 3, 2, 1, False, False)),
    _Pooling("max_pool_2d", (3, 2, 1), _stem_windows, lambda f, x: f.max_pool2d(x, 3, 2, 1)),
    _Pooling("max_pool2d_nhwc", (3, 2, 1), _stem_windows, lambda f, x: f.max_pool2d(x, 3, 2, 1)),
    _Pooling(
        "adaptive_avg_pool_2d", (1, 1), lambda: np.ones((1, _SIDE)), lambda f, x: f.adaptive_avg_pool2d(x, 1)
    ),
    _Pooling("upsample_2d", (2, "bilinear"), _tents, lambda f, x: f.interpolate(x, None, 2, "bilinear")),
)


def _measure(op: _Pooling, bench: Bench) -> Iterator[Row]:
    planes, is_nhwc = bench.scale.elements // _SIDE**2, op.name.endswith("nhwc")
    channels = math.gcd(planes, 64)
    dy, x = (
        inputs.tiled(inputs.normal, (planes // channels, channels, side, side), seed)
        for seed, side in enumerate(op.weights().shape)
    )
    y, dx = op.expected(x[-1, -1].astype(np.float64), dy[-1, -1].astype(np.float64))
    hosts, traffic = (dy, np.moveaxis(x, 1, 3).copy() if is_nhwc else x), x.nbytes + dy.nbytes

    def verify(found: Any, expected: Any) -> None:
        check(inputs.take(found[-1, -1], [slice(None)]), expected, 1e-5, 1e-5 * np.abs(expected).max())

    def forward(x: Any) -> Any:
        result = getattr(ops, op.name)(x, *op.options)
        return result.transpose(0, 3, 1, 2) if is_nhwc else result

    def torch_forward(torch: Any) -> float:
        launch, (tensor,) = functools.partial(op.with_torch, torch.nn.functional), bench.tensors(hosts[1])
        verify(launch(tensor := tensor.movedim(3, 1) if is_nhwc else tensor), y)
        return bench.time_torch(launch, [tensor])

    def backward(dy: Any, x: Any) -> Any:
        return getattr(ops, f"{op.name}_backward")(dy, x, *op.options)

    def torch_backward(torch: Any) -> float:
        @functools.cache
        def recorded(x: Any) -> tuple[Any, Any]:
            return op.with_torch(torch.nn.functional, x := x.detach().requires_grad_()), x

        def launch(dy: Any, x: Any) -> Any:
            return torch.autograd.grad(*recorded(x), dy, retain_graph=True)[0]

        verify(launch(*(tensors := bench.tensors(*hosts))), dx)
        return bench.time_torch(launch, tensors)

    arrays, work = bench.upload(*hosts), f"{op.name} {'x'.join(map(str, hosts[1].shape))}"
    verify(forward(arrays[1]), y)
    row = functools.partial(Row, bench.time(forward, arrays[1:]), traffic, work=work)
    yield row(bench.copy_peer(traffic), bench.speed_target(0.85))
    yield row(bench.torch_peer(work, torch_forward), bench.speed_target(1.0))
    if not is_nhwc:
        verify(backward(*arrays), dx)
        peer = bench.torch_peer(work := f"{work} backward", torch_backward)
        yield Row(bench.time(backward, arrays), traffic, peer, bench.speed_target(1.2), work=work)


def _pooling(bench: Bench) -> Iterator[Row]:
    for op in _POOLINGS if bench.device.kind == "gpu" else _POOLINGS[:1]:
        yield from _measure(op, bench)


CASES = [Case("pooling", _pooling)]
