"""Sparse products against PyTorch's, which on a GPU are cuSPARSE's."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check
from ..timing import time_launches, wall_clock

_COLUMNS = 64


class _Matrix(NamedTuple):
    """Square, in CSR."""

    data: NDArray[Any]
    indices: NDArray[Any]
    indptr: NDArray[Any]

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    def times(self, x: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        """Some rows of the product, in f64."""
        runs = (slice(*self.indptr[row : row + 2]) for row in rows)
        return np.array([self.data[run].astype(np.float64) @ x[self.indices[run]] for run in runs])

    def times_vector(self, x: NDArray[Any]) -> NDArray[Any]:
        rows = np.repeat(np.arange(self.rows), np.diff(self.indptr))
        return np.bincount(rows, self.data * x.astype(np.float64)[self.indices], self.rows)


def _with_values(lengths: NDArray[Any], indices: NDArray[Any]) -> _Matrix:
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return _Matrix(inputs.normal(np.random.default_rng(1), len(indices)), indices.astype(np.int32), indptr)


@functools.lru_cache(maxsize=1)
def _stencil(entries: int) -> _Matrix:
    """Five points on a square grid."""
    side = math.isqrt(entries // 5)
    cell = np.arange(side * side)
    y, x = divmod(cell, side)
    inside = np.stack([y > 0, x > 0, x >= 0, x < side - 1, y < side - 1], axis=1)
    return _with_values(inside.sum(axis=1), (cell[:, None] + [-side, -1, 0, 1, side])[inside])


@functools.lru_cache(maxsize=2)
def _power_law(entries: int) -> _Matrix:
    """Random columns, in rows of 12 entries on average whose lengths have a Pareto tail of exponent 1.2."""
    random, rows = np.random.default_rng(0), entries // 12
    weights = np.minimum(random.pareto(1.2, rows) + 1, rows / 16)
    lengths = np.minimum(np.rint(weights * (entries / weights.sum())), rows).astype(np.int64)
    # A row's kth entry falls in the kth of equal parts of the columns, so that they ascend.
    k = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    parts = np.repeat(lengths, lengths)
    return _with_values(lengths, random.integers(k * rows // parts, (k + 1) * rows // parts))


_KINDS: dict[str, Callable[[int], _Matrix]] = {"stencil": _stencil, "power law": _power_law}


def _ours(bench: Bench, host: _Matrix) -> Any:
    return ops.sparse.csr_array(tuple(host), (host.rows, host.rows), device=bench.device)


def _theirs(bench: Bench, torch: Any, host: _Matrix) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(*bench.tensors(*host[::-1]), size=(host.rows, host.rows))


def _dense_product(bench: Bench, kind: str, columns: tuple[int, ...], target: float) -> Row:
    """On a GPU the matrix has 2^24 entries, and is several times the size of the cache."""
    host = _KINDS[kind](bench.scale.elements // 4)
    x, lengths = inputs.tiled(inputs.normal, (host.rows, *columns)), np.diff(host.indptr)
    sample = [*inputs.sample_of(host.rows, 16), slice(lengths.argmax(), lengths.argmax() + 1)]
    expected = host.times(x, np.r_[tuple(sample)])
    tolerance = 1e-5 * math.sqrt(lengths.max())

    def with_torch(torch: Any) -> float:
        matrix, tensors = _theirs(bench, torch, host), bench.tensors(x, np.zeros_like(x))

        def multiply(x: Any, out: Any) -> None:
            (torch.addmm if columns else torch.addmv)(out, matrix, x, beta=0, out=out)

        multiply(*tensors)
        check(inputs.take(tensors[1], sample), expected, 1e-4, 10 * tolerance)
        return bench.time_torch(multiply, tensors)

    def launch(x: ff.DeviceArray, out: ff.DeviceArray) -> None:
        (ops.sparse.spmm if columns else ops.sparse.spmv)(matrix, x, out=out)

    matrix, arrays = _ours(bench, host), [*bench.upload(x), ff.zeros(x.shape, ff.f32, bench.device)]
    launch(*arrays)
    check(inputs.take(arrays[1], sample), expected, 1e-5, tolerance)
    seconds, peer = bench.time(launch, arrays), bench.torch_peer(("sparse", kind, columns), with_torch)
    traffic = sum(array.nbytes for array in host) + 2 * x.nbytes
    return Row(seconds, traffic, peer, bench.speed_target(target), work=f"({kind}, {matrix.nnz} entries)")


def _sparse_product(bench: Bench, kind: str) -> Row:
    """A matrix times itself: on a GPU, 20 to 50 million products."""
    host = _KINDS[kind](bench.scale.elements // (8 if kind == "stencil" else 32))
    probe = inputs.normal(np.random.default_rng(2), host.rows)
    expected = host.times_vector(host.times_vector(probe))

    def check_square(*parts: Any) -> None:
        found = _Matrix(*map(np.asarray, parts)).times_vector(probe)
        check(found, expected, 1e-4, 1e-5 * np.abs(expected).max())

    def time(multiply: Any, matrix: Any, finish: Callable[[], object]) -> float:
        """By the wall clock, as both sides wait for the result's size, which the device's timer forbids."""
        return time_launches(wall_clock(finish), multiply, [(matrix, matrix)], bench.scale.repeats)

    def with_torch(torch: Any) -> float:
        matrix = _theirs(bench, torch, host)
        square = matrix @ matrix
        check_square(square.values().cpu(), square.col_indices().cpu(), square.crow_indices().cpu())
        return time(torch.matmul, matrix, bench.finish_torch)

    matrix = _ours(bench, host)
    square = ops.sparse.spgemm(matrix, matrix)
    check_square(square.data, square.indices, square.indptr)
    seconds = time(ops.sparse.spgemm, matrix, ff.synchronize)
    peer, traffic = bench.torch_peer(("spgemm", kind), with_torch), 8 * (2 * matrix.nnz + square.nnz)
    return Row(seconds, traffic, peer, bench.speed_target(0.4), work=f"({kind}, {matrix.nnz} entries)")


def _on_each_kind(measure: Callable[..., Row], *options: Any) -> Callable[[Bench], Iterator[Row]]:
    return lambda bench: (measure(bench, kind, *options) for kind in _KINDS)


CASES = [
    Case("spmv", _on_each_kind(_dense_product, (), 0.9)),
    Case(f"spmm {_COLUMNS} columns", _on_each_kind(_dense_product, (_COLUMNS,), 0.7)),
    Case("spgemm", _on_each_kind(_sparse_product)),
]
