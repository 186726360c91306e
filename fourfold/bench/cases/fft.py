"""Complex transforms: many rows that each fit a block, and one long signal."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_ROW = 4096


def measure(batched: bool, target: float, bench: Bench) -> Iterator[Row]:
    """On a GPU, 4096 rows of 4096, or one of 2^22."""
    elements = bench.scale.elements
    rows, n = (max(1, elements // 4 // _ROW), _ROW) if batched else (1, elements // 16)
    x = inputs.normal(np.random.default_rng(0), rows * 2 * n).reshape(rows, -1).view(np.complex64)
    sample = inputs.sample_of(rows)
    expected = np.fft.fft(np.concatenate([x[run] for run in sample]).astype(np.complex128))

    def verify(parts: Any) -> None:
        check(inputs.take(parts, sample), expected.view(np.float64), 0.0, 5e-6 * n**0.5)

    def with_torch(torch: Any) -> float:
        tensors = bench.tensors(x)
        verify(torch.fft.fft(*tensors).view(torch.float32))
        return bench.time_torch(torch.fft.fft, tensors)

    def launch(x: ff.DeviceArray, out: ff.DeviceArray) -> None:
        ops.fft.fft(x, out=out)

    arrays = [*bench.upload(x), ff.zeros(x.shape, x.dtype)]
    launch(*arrays)
    verify(arrays[1].view(ff.f32))
    row, work = (
        functools.partial(Row, bench.time(launch, arrays), 2 * x.nbytes, work=f"({rows}x{n})"),
        ("fft", n),
    )
    yield row(bench.torch_peer(work, with_torch), bench.speed_target(target))
    peers = bench.array_peers(work, lambda xp, x: xp.fft.fft(x), [x], lambda y: verify(y.view(np.float32)))
    yield from map(row, peers)


CASES = [
    Case("fft rows", functools.partial(measure, True, 0.75)),
    Case("fft long", functools.partial(measure, False, 0.5)),
]
