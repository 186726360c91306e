"""Activations, softmax's relatives and the token ops, forward and backward, against a copy and PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check, with_mean

_HEADS, _HEAD_DIM = 32, 128
_COLS = _HEADS * _HEAD_DIM
# What each type may err by, as a share of the largest result. PyTorch rounds between its steps.
_TOLERANCES: dict[str, tuple[Any, float]] = {"f32": (np.float32, 1e-5), "bf16": (ml_dtypes.bfloat16, 2**-6)}


@dataclass(frozen=True)
class Work:
    """An op on some matrices of one shape. Of several results, the first is checked."""

    name: str
    matrices: int
    # Takes the numbers of some rows and the arrays, and gives those rows of the result.
    reference: Callable[..., Any]
    # Takes torch and the tensors. It gives the launch and its arguments, which may be what a forward saved.
    with_torch: Callable[..., Any]
    options: tuple[Any, ...] = ()
    # Draws an index for each row, as the last array.
    indices: Callable[[np.random.Generator, int], NDArray[Any]] | None = None
    # Matrices that the op takes but does not read.
    unread: int = 0


def _by_row(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, *arrays: function(*(array[rows].astype(np.float64) for array in arrays))


def _functional(name: str, *options: Any) -> Callable[..., Any]:
    return lambda torch, x: (lambda x: getattr(torch.nn.functional, name)(x, *options), [x])


def _aten(name: str, *options: Any) -> Callable[..., Any]:
    return lambda torch, dy, x: (lambda dy, x: getattr(torch.ops.aten, name)(dy, x, *options), [dy, x])


def _sigmoid(x: NDArray[Any]) -> Any:
    return 1 / (1 + np.exp(-x))


def _silu_slope(x: NDArray[Any]) -> Any:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


def _normal_share(x: NDArray[Any]) -> Any:
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def _gelu_slope(x: NDArray[Any]) -> Any:
    return _normal_share(x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)


def _log_softmax(x: NDArray[Any]) -> Any:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _softmax_gradient(dy: NDArray[Any], x: NDArray[Any]) -> Any:
    y = np.exp(_log_softmax(x))
    return y * (dy - (dy * y).sum(-1, keepdims=True))


def _turns(positions: NDArray[Any]) -> Any:
    return np.exp(1j * positions[:, None, None] * 1e4 ** (-np.arange(0, _HEAD_DIM, 2) / _HEAD_DIM))


def _rope(direction: int, rows: NDArray[Any], x: NDArray[Any], *unread: Any) -> Any:
    u, v = np.split(x[rows].astype(np.float64).reshape(-1, _HEADS, _HEAD_DIM), 2, -1)
    turned = (u + 1j * v) * _turns(direction * rows)
    return np.concatenate([turned.real, turned.imag], -1).reshape(-1, _COLS)


def _torch_rope(direction: int, torch: Any, x: Any, *unread: Any) -> Any:
    """With tables made beforehand, as eager models have them."""

    def launch(x: Any, cosines: Any, sines: Any) -> Any:
        x = x.view(-1, _HEADS, _HEAD_DIM)
        u, v = x.chunk(2, -1)
        return (x * cosines + torch.cat([-v, u], -1) * sines).view(-1, _COLS)

    turns = np.tile(_turns(direction * np.arange(len(x))), 2)
    return launch, [x, torch.tensor(turns.real).to(x), torch.tensor(turns.imag).to(x)]


def _torch_silu_mul_backward(torch: Any, dy: Any, a: Any, b: Any) -> Any:
    def launch(dy: Any, a: Any, b: Any, gate: Any) -> Any:
        return torch.ops.aten.silu_backward(dy * b, a), dy * gate

    return launch, [dy, a, b, torch.nn.functional.silu(a)]


def _torch_softmax_backward(torch: Any, dy: Any, x: Any) -> Any:
    return lambda dy, y: torch.ops.aten._softmax_backward_data(dy, y, -1, x.dtype), [dy, x.softmax(-1)]


def _embedding_gradient(rows: NDArray[Any], dy: NDArray[Any], weight: Any, indices: NDArray[Any]) -> Any:
    return np.stack([dy[indices == row].astype(np.float64).sum(0) for row in rows])


def _torch_embedding_backward(torch: Any, dy: Any, weight: Any, indices: Any) -> Any:
    return lambda dy, at: torch.ops.aten.embedding_dense_backward(dy, at, len(dy), -1, False), [dy, indices]


FORWARDS = (
    Work("silu", 1, _by_row(lambda x: x * _sigmoid(x)), _functional("silu")),
    Work("relu", 1, _by_row(lambda x: np.maximum(x, 0)), _functional("relu")),
    Work("gelu", 1, _by_row(lambda x: x * _normal_share(x)), _functional("gelu")),
    Work("mish", 1, _by_row(lambda x: x * np.tanh(np.logaddexp(0, x))), _functional("mish")),
    Work(
        "silu_mul",
        2,
        _by_row(lambda a, b: a * _sigmoid(a) * b),
        lambda torch, *factors: (lambda a, b: torch.nn.functional.silu(a) * b, factors),
    ),
    Work("log_softmax", 1, _by_row(_log_softmax), _functional("log_softmax", -1)),
    Work("rope", 1, functools.partial(_rope, 1), functools.partial(_torch_rope, 1), (_HEADS, _HEAD_DIM)),
    # No row comes twice, so no cache serves one.
    Work(
        "embedding",
        1,
        lambda rows, weight, indices: weight[indices[rows]],
        lambda torch, weight, indices: (torch.nn.functional.embedding, [indices, weight]),
        indices=lambda random, count: random.permutation(count),
    ),
)
BACKWARDS = (
    Work("silu_backward", 2, _by_row(lambda dy, x: dy * _silu_slope(x)), _aten("silu_backward")),
    Work("relu_backward", 2, _by_row(lambda dy, x: dy * (x > 0)), _aten("threshold_backward", 0)),
    Work("gelu_backward", 2, _by_row(lambda dy, x: dy * _gelu_slope(x)), _aten("gelu_backward")),
    Work("silu_mul_backward", 3, _by_row(lambda dy, a, b: dy * b * _silu_slope(a)), _torch_silu_mul_backward),
    Work("softmax_backward", 2, _by_row(_softmax_gradient), _torch_softmax_backward),
    Work(
        "rope_backward",
        2,
        functools.partial(_rope, -1),
        functools.partial(_torch_rope, -1),
        (_HEADS, _HEAD_DIM),
        unread=1,
    ),
    Work(
        "embedding_backward",
        2,
        _embedding_gradient,
        _torch_embedding_backward,
        indices=lambda random, count: random.integers(count, size=count),
        unread=1,
    ),
)


def _measure(bench: Bench, work: Work, type_name: str) -> Row:
    """Against PyTorch. Each call allocates its results, as PyTorch's do."""
    (dtype, tolerance), count = _TOLERANCES[type_name], max(1, bench.scale.elements // _COLS)
    matrices = [inputs.tiled(inputs.normal, (count, _COLS), seed) for seed in range(work.matrices)]
    indices = [work.indices(np.random.default_rng(0), count).astype(np.int32)] if work.indices else []
    hosts, sample = (
        [*(each.astype(dtype, copy=False) for each in matrices), *indices],
        inputs.sample_of(count),
    )
    expected = work.reference(np.array([run.start for run in sample]), *hosts).astype(np.float64)

    def verify(result: Any) -> None:
        check(inputs.take(result, sample), expected, 0.0, tolerance * np.abs(expected).max())

    def launch(*arrays: Any) -> tuple[Any, ...]:
        found = getattr(ops, work.name)(*arrays, *work.options)
        return found if isinstance(found, tuple) else (found,)

    def with_torch(torch: Any) -> float:
        floats = (each.to(getattr(torch, np.dtype(dtype).name)) for each in bench.tensors(*matrices))
        theirs, tensors = work.with_torch(torch, *floats, *bench.tensors(*indices))
        found = theirs(*tensors)
        verify((found[0] if isinstance(found, tuple) else found).float())
        return bench.time_torch(theirs, tensors)

    arrays, name = bench.upload(*hosts), f"{work.name} {type_name}"
    verify((results := launch(*arrays))[0])
    traffic = sum(array.nbytes for array in (*arrays, *results)) - work.unread * arrays[0].nbytes
    return Row(bench.time(launch, arrays), traffic, bench.torch_peer(name, with_torch), work=name)


def _chosen(bench: Bench, works: Sequence[Work]) -> list[tuple[Work, str]]:
    """A CPU has no targets and is slow to compile, so it measures only the first."""
    every = [(work, type_name) for type_name in _TOLERANCES for work in works]
    return every if bench.device.kind == "gpu" else every[:1]


def _forwards(bench: Bench) -> Iterator[Row]:
    for work, type_name in _chosen(bench, FORWARDS):
        row = _measure(bench, work, type_name)
        yield replace(row, peer=bench.copy_peer(row.traffic), target=bench.speed_target(0.85))
        yield replace(row, target=bench.speed_target(1.0))


def _backwards(bench: Bench) -> Iterator[Row]:
    return with_mean((_measure(bench, *each) for each in _chosen(bench, BACKWARDS)), bench.speed_target(1.2))


CASES = [Case("activations", _forwards), Case("activation gradients", _backwards)]
