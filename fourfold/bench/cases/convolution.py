"""A 3 by 3 convolution with channels last, as in the middle of a vision network."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

# By the least `elements` of a device's scale: images, their side, and channels.
_SIZES = {2**26: (32, 56, 128), 2**22: (1, 28, 64), 0: (4, 16, 16)}


def _normal(random: np.random.Generator, count: int) -> NDArray[Any]:
    return inputs.normal(random, count).astype(np.float16)


def _check(result: Any, x: NDArray[Any], weight: NDArray[Any]) -> None:
    """The first and the last image."""
    side, taps = x.shape[1], weight.astype(np.float64)
    for image in 0, len(x) - 1:
        padded = np.pad(x[image].astype(np.float64), ((1, 1), (1, 1), (0, 0)))
        sums = np.sum([padded[i : i + side, j : j + side] @ taps[i, j] for i, j in np.ndindex(3, 3)], axis=0)
        check(inputs.take(result, [slice(image, image + 1)])[0], sums, 2**-10, 2**-10 * float(sums.std()))


def _convolution(bench: Bench) -> Iterator[Row]:
    images, side, channels = next(size for least, size in _SIZES.items() if bench.scale.elements >= least)
    x = inputs.tiled(_normal, (images, side, side, channels))
    weight = inputs.tiled(_normal, (3, 3, channels, channels), 1)

    def launch(x: Any, weight: Any, out: Any) -> None:
        ops.conv2d_nhwc(x, weight, padding=1, out=out)

    def with_torch(torch: Any) -> float:
        def convolve(x: Any, weight: Any) -> Any:
            return torch.nn.functional.conv2d(x, weight, padding=1)

        # PyTorch takes channels-last memory through views whose channels come first.
        hosts = x, np.ascontiguousarray(weight.transpose(3, 0, 1, 2))
        tensors = [tensor.permute(0, 3, 1, 2) for tensor in bench.tensors(*hosts)]
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            _check(convolve(*tensors).permute(0, 2, 3, 1), x, weight)
            return bench.time_torch(convolve, tensors)

    arrays = [*bench.upload(x, weight), ff.zeros(x.shape, ff.f16)]
    launch(*arrays)
    _check(arrays[-1], x, weight)
    seconds, traffic = bench.time(launch, arrays), sum(array.nbytes for array in arrays)
    work = f"f16 {images}x{side}x{side}x{channels}"
    peer, flops = bench.torch_peer("conv2d", with_torch), 2 * weight.size * images * side * side
    yield Row(seconds, traffic, peer, bench.speed_target(0.6), work=work, flops=flops, is_narrow=True)


CASES = [Case("conv2d_nhwc 3x3", _convolution)]
