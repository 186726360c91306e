"""Normal draws."""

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

_SEED = 2024
_RUN = 16


def _philox_normals(blocks: NDArray[Any]) -> NDArray[np.float64]:
    """The four normals of each of these blocks."""
    mask, (k0, k1) = 2**32 - 1, (_SEED, 0)
    c0: Any = blocks.astype(np.uint64)
    c1 = c2 = c3 = np.zeros_like(c0)
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & mask, (a >> 32) ^ c3 ^ k1, a & mask
        k0, k1 = (k0 + 0x9E3779B9) & mask, (k1 + 0xBB67AE85) & mask
    u = (np.stack([c0, c1, c2, c3], axis=1) >> 8) / 2**24
    points = np.sqrt(-2 * np.log1p(-u[:, 0::2])) * np.exp(2j * np.pi * u[:, 1::2])
    return np.ascontiguousarray(points).view(np.float64)


def measure(bench: Bench) -> Iterator[Row]:
    blocks = bench.scale.elements // 4

    def launch(out: ff.DeviceArray) -> None:
        ops.random.randn(seed=_SEED, out=out)

    def with_torch(torch: Any) -> float:
        tensor = torch.empty(4 * blocks, device=bench.torch_device).normal_()
        check([tensor.mean().item(), tensor.std().item()], [0, 1], atol=4 / blocks**0.5)
        return bench.time_torch(torch.Tensor.normal_, [tensor])

    launch(out := ff.zeros(4 * blocks, device=bench.device))
    sample = inputs.sample_of(blocks, _RUN)
    expected = _philox_normals(np.concatenate([np.arange(run.start, run.stop) for run in sample]))
    check(inputs.take(out.reshape(blocks, 4), sample), expected, atol=6e-6)
    seconds = bench.time(launch, [out])
    yield Row(seconds, out.nbytes, bench.torch_peer("randn", with_torch), bench.speed_target(1.2))


CASES = [Case("randn", measure)]
