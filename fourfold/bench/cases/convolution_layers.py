"""Convolutions of many kinds, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check, with_mean

# The channels and the filters whose weights' gradient is checked.
_CHECKED = slice(-4, None)


class _Layer(NamedTuple):
    """Padding is half the taps. Sequences have their channels first, and all else has them last."""

    # The batch, and the extents of an item.
    pixels: tuple[int, ...]
    channels: int
    filters: int
    taps: int
    stride: int = 1
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.pixels) - 1

    def __str__(self) -> str:
        pixels, taps = "x".join(map(str, self.pixels)), "x".join([str(self.taps)] * self.rank)
        kind = " depthwise" * (self.groups > 1) + f" stride {self.stride}" * (self.stride > 1)
        return f"{pixels}x{self.channels} to {self.filters}, {taps}{kind}"

    def arrays(self, dtype: Any) -> list[NDArray[Any]]:
        """dy, x and the weight, with channels last."""
        outputs = self.pixels[0], *(-(-extent // self.stride) for extent in self.pixels[1:]), self.filters
        weight = *[self.taps] * self.rank, self.channels // self.groups, self.filters
        shapes = outputs, (*self.pixels, self.channels), weight
        # A quarter keeps sums over all the pixels well within f16.
        return [
            (inputs.tiled(inputs.normal, each, seed) / 4).astype(dtype) for seed, each in enumerate(shapes)
        ]


_LAYERS = (
    _Layer((32, 224, 224), 3, 64, 7, 2),
    _Layer((32, 56, 56), 64, 64, 3),
    _Layer((32, 56, 56), 128, 128, 3),
    _Layer((32, 56, 56), 128, 256, 3, 2),
    _Layer((32, 28, 28), 512, 128, 1),
    _Layer((32, 14, 14), 256, 256, 3),
    _Layer((32, 56, 56), 256, 256, 3, groups=256),
    _Layer((16, 2048), 512, 512, 3),
    _Layer((4, 16, 56, 56), 64, 128, 3),
)


def _expected(layer: _Layer, dy: NDArray[Any], x: NDArray[Any], weight: NDArray[Any]) -> list[NDArray[Any]]:
    """The result and dx for the last item of the batch, and a corner of the weights' gradient."""
    margin, is_depthwise = layer.taps // 2, layer.groups > 1
    sides = (0, 0), *[(margin, margin)] * layer.rank, (0, 0)
    last, some = (np.pad(part.astype(np.float64), sides) for part in (x[-1:], x[..., _CHECKED]))
    last_dy, some_dy = dy[-1:].astype(np.float64), dy[..., _CHECKED].astype(np.float64)
    y, dx, dw = np.zeros_like(last_dy), np.zeros_like(last), []
    for tap in np.ndindex(weight.shape[:-2]):
        reach = zip(tap, dy.shape[1:-1], strict=True)
        read = slice(None), *(slice(first, first + layer.stride * n, layer.stride) for first, n in reach)
        matrix = (np.diag(weight[tap][0]) if is_depthwise else weight[tap]).astype(np.float64)
        y += last[read] @ matrix
        dx[read] += last_dy @ matrix.T
        products = np.tensordot(some[read], some_dy, (range(layer.rank + 1), range(layer.rank + 1)))
        dw.append(products.diagonal()[None] if is_depthwise else products)
    inside = slice(None), *(slice(margin, margin + extent) for extent in layer.pixels[1:])
    return [y, dx[inside], np.reshape(dw, weight[..., _CHECKED, _CHECKED].shape)]


def _check(found: Sequence[Any], expected: Sequence[NDArray[Any]]) -> None:
    """The result, or both gradients, with channels last."""
    parts = [found[0][-1:], *(dw[..., _CHECKED, _CHECKED] for dw in found[1:])]
    for part, wanted in zip(parts, expected, strict=True):
        check(inputs.take(part, [slice(None)]), wanted, 2**-10, 2**-8 * float(wanted.std()))


def _ours(layer: _Layer, backward: bool, dy: Any, x: Any, weight: Any) -> Sequence[Any]:
    arguments = x, weight, None, layer.stride, layer.taps // 2, 1, layer.groups
    if layer.rank == 3:
        return [ops.conv3d(x, weight, layer.stride, layer.taps // 2)]
    if layer.rank == 2:
        return ops.conv2d_nhwc_backward(dy, *arguments) if backward else [ops.conv2d_nhwc(*arguments)]
    if not backward:
        return [ops.conv_1d(*arguments).mT]
    dx, dw = ops.conv_1d_backward(dy, *arguments)
    return dx.mT, dw.T


def _torch(torch: Any, layer: _Layer, backward: bool, dy: Any, x: Any, weight: Any) -> Sequence[Any]:
    steps = ([value] * layer.rank for value in (layer.stride, layer.taps // 2, 1))
    arguments = x, weight, None, *steps, False, [0] * layer.rank, layer.groups
    if not backward:
        return [torch.convolution(*arguments).movedim(1, -1)]
    dx, dw, _ = torch.ops.aten.convolution_backward(dy, *arguments, [True, True, False])
    return dx.movedim(1, -1), dw.movedim((1, 0), (-2, -1))


def _layer(bench: Bench, layer: _Layer) -> Iterator[Row]:
    dy, x, weight = hosts = layer.arrays(np.float16 if bench.device.kind == "gpu" else np.float32)
    result, *gradients = _expected(layer, *hosts)
    if layer.rank == 1:
        hosts = [each.copy() for each in (dy.swapaxes(1, 2), x.swapaxes(1, 2), weight.T)]

    def with_torch(backward: bool, torch: Any) -> float:
        if layer.rank == 1:
            tensors = bench.tensors(*hosts)
        else:
            # PyTorch takes channels-last memory through views whose channels come first.
            tensors = [
                each.movedim(-1, 1) for each in bench.tensors(dy, x, np.moveaxis(weight, -1, 0).copy())
            ]
        launch = functools.partial(_torch, torch, layer, backward)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            _check(launch(*tensors), gradients if backward else [result])
            return bench.time_torch(launch, tensors)

    arrays = bench.upload(*hosts)
    for backward in (False, True) if layer.rank < 3 else (False,):
        launch, work = functools.partial(_ours, layer, backward), f"{layer}{' backward' * backward}"
        _check(launch(*arrays), gradients if backward else [result])
        peer = bench.torch_peer(work, functools.partial(with_torch, backward))
        traffic = sum(host.nbytes for host in hosts) + backward * (x.nbytes + weight.nbytes)
        flops = (1 + backward) * 2 * weight.size * dy[..., 0].size
        yield Row(bench.time(launch, arrays), traffic, peer, work=work, flops=flops, is_narrow=True)


def _layers(bench: Bench) -> Iterator[Row]:
    """Only CUDA, with its matrix units, gets them all."""
    if (bench.device.backend, bench.device.kind) != ("cuda", "gpu"):
        side = max(16, math.isqrt(bench.scale.elements) // 64)
        return _layer(bench, _Layer((2, side, side), side, side, 3))
    return with_mean((row for layer in _LAYERS for row in _layer(bench, layer)), bench.speed_target(0.5))


CASES = [Case("convolution layers", _layers)]
