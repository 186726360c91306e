"""Softmax and the norms, on rows of several lengths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

# The length that is held to copy speed. The others are held to PyTorch's.
MAIN_COLS = 4096
_OTHER_COLS = (128, 1000, 50257)


@dataclass(frozen=True)
class RowOp:
    """An op on `x` and some vectors as long as a row. `launch` takes the output after those."""

    name: str
    vectors: int
    launch: Callable[..., object]
    reference: Callable[..., Any]
    with_torch: Callable[..., Any]
    atol: float = 1e-5


def _softmax(x: NDArray[Any]) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


SOFTMAX = RowOp(
    "softmax", 0, lambda x, out: ops.softmax(x, out=out), _softmax, lambda torch, x: torch.softmax(x, -1), 0.0
)
RMS_NORM = RowOp(
    "rms_norm",
    1,
    lambda x, weight, out: ops.rms_norm(x, weight, out=out),
    lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
    lambda torch, x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6),
)
LAYER_NORM = RowOp(
    "layer_norm",
    2,
    lambda x, weight, bias, out: ops.layer_norm(x, weight, bias, out=out),
    lambda x, weight, bias: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias
    ),
    lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, weight.shape, weight, bias, 1e-5),
)


def measure(op: RowOp, cols: int, bench: Bench) -> Iterator[Row]:
    """For `MAIN_COLS`, the row against copy speed comes first."""
    rows = max(1, bench.scale.elements // cols)
    x = inputs.tiled(inputs.normal, (max(cols, bench.scale.elements),))[: rows * cols].reshape(rows, cols)
    vectors = [inputs.normal(np.random.default_rng(1 + seed), cols) for seed in range(op.vectors)]
    sample = inputs.sample_of(rows)
    expected = op.reference(inputs.take(x, sample), *vectors)

    def verify(result: Any) -> None:
        check(inputs.take(result, sample), expected, 2e-5, op.atol)

    def with_torch(torch: Any) -> float:
        launch, tensors = functools.partial(op.with_torch, torch), bench.tensors(x, *vectors)
        verify(launch(*tensors))
        return bench.time_torch(launch, tensors)

    arrays = [*bench.upload(x, *vectors), ff.zeros(x.shape, x.dtype)]
    op.launch(*arrays)
    verify(arrays[-1])
    traffic = sum(array.nbytes for array in arrays)
    row = functools.partial(Row, bench.time(op.launch, arrays), traffic, work=f"(rows: {rows})")
    if cols == MAIN_COLS:
        yield row(bench.copy_peer(traffic), bench.speed_target(0.88, 0.75))
    yield row(
        bench.torch_peer((op.name, cols), with_torch), None if cols == MAIN_COLS else bench.speed_target(1.0)
    )


CASES = [
    Case(f"{op.name} {cols}", functools.partial(measure, op, cols))
    for op in (SOFTMAX, RMS_NORM, LAYER_NORM)
    for cols in (MAIN_COLS, *_OTHER_COLS)
]
