"""Looking up rows of a table, and the table's gradient.

The gradient sorts the indices, so that the uses of each row lie together in the order of their positions. A
thread adds them up with no atomics. So that a very common token doesn't keep it long, whole chunks of one
token are summed beforehand, all at once.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32

from ..arguments import FLOATS, check_array, check_dtype
from ..indexing.gathering import gather_into
from ..indexing.indices import check_now, flat_positions, listed, usable
from ..sorting.sort import sort
from .runs import load_run, run_for, store_run

__all__ = ["embedding", "embedding_backward"]

T = TypeVar("T")
Total = TypeVar("Total")
CHUNK = 32


@ff.func
def _plus(totals: Any, values: Any) -> Any:
    sums: Any = ()
    for k in ff.unroll(range(len(totals))):
        sums = (*sums, totals[k] + values[k])
    return sums


@ff.func
def _zeros(TYPE: Const[Any], RUN: Const[int]) -> Any:
    zeros: Any = ()
    for _ in ff.unroll(range(RUN)):
        zeros = (*zeros, TYPE(0.0))
    return zeros


@ff.func
def _add_rows(totals: Any, dy: Any, order: Array[i32], begin: int, end: int, first: int) -> Any:
    for at in range(begin, end):
        totals = _plus(totals, load_run(dy, (order[at],), first, len(totals)))
    return totals


@ff.kernel
def find_starts(keys: Array[i32], starts: Array[i32]) -> None:
    """starts[k] is how many of the sorted `keys` are below k. Launch a thread for each."""
    key, low, high = ff.global_id(), 0, len(keys)
    while low < high:
        middle = low + (high - low) // 2
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    starts[key] = low


@ff.kernel
def sum_chunks(
    dy: Array[T], keys: Array[i32], order: Array[i32], parts: Array[Total], RUN: Const[int]
) -> None:
    """Sums each 32 sorted rows, if they have one key. Launch (rows // 32, columns / RUN) threads."""
    chunk, first = ff.global_id(0), ff.global_id(1) * RUN
    begin = chunk * CHUNK
    if keys[begin] == keys[begin + CHUNK - 1]:
        totals = _add_rows(_zeros(parts.dtype, RUN), dy, order, begin, begin + CHUNK, first)
        store_run(parts, (chunk,), first, totals)


@ff.kernel
def sum_uses(
    dy: Array[T], order: Array[i32], starts: Array[i32], parts: Array[Total], out: Array[T], RUN: Const[int]
) -> None:
    """out[k] is the sum of the rows of `dy` whose key is k. Launch (keys, columns / RUN) threads."""
    key, first = ff.global_id(0), ff.global_id(1) * RUN
    begin, end = starts[key], starts[key + 1]
    low = min((begin + CHUNK - 1) // CHUNK * CHUNK, end)
    high = max(end // CHUNK * CHUNK, low)
    totals = _add_rows(_zeros(parts.dtype, RUN), dy, order, begin, low, first)
    for chunk in range(low // CHUNK, high // CHUNK):
        totals = _plus(totals, load_run(parts, (chunk,), first, RUN))
    store_run(out, (key,), first, _add_rows(totals, dy, order, high, end, first))


embedding_chunks_f32 = sum_chunks.specialize(T=f32, Total=f32, RUN=1)
embedding_backward_f32 = sum_uses.specialize(T=f32, Total=f32, RUN=1)


def _checked(op: str, weight: ff.DeviceArray, indices: ff.DeviceArray) -> ff.DeviceArray:
    check_dtype(op, "weight", weight, FLOATS)
    if weight.ndim != 2:
        raise ValueError(f"{op}: 'weight' must have 2 axes, not shape {weight.shape}")
    return usable(op, "indices", indices)


def embedding(weight: Any, indices: Any, *, out: Any = None) -> Any:
    """`weight[indices]`, for indices of any shape. A negative one is out of range."""
    call = ff.Operands("embedding", weight=weight, indices=listed(indices), out=out)
    weight, indices = call.arrays[0], _checked("embedding", *call.arrays)
    result = call.output((*indices.shape, weight.shape[1]), weight.dtype)
    if indices.ndim != 1:
        result, indices = result.reshape(indices.size, weight.shape[1]), indices.reshape(-1)
    gather_into("embedding", result, weight, 0, indices)
    return call.finish()


def embedding_backward(dy: Any, weight: Any, indices: Any, *, out: Any = None) -> Any:
    """The gradient of `weight`, whose values are not read. Its bits repeat from run to run."""
    op = "embedding_backward"
    call = ff.Operands(op, dy=dy, weight=weight, indices=listed(indices), out=out)
    dy, weight, indices = call.arrays
    indices = _checked(op, weight, indices)
    (rows, cols), count = weight.shape, indices.size
    check_array(op, "dy", dy, weight.dtype, (*indices.shape, cols))
    result = call.output(weight.shape, weight.dtype)
    if not dy.size:
        check_now(op, indices, rows, False)
        result[...] = 0
        return call.finish()
    keys, order = sort(flat_positions(op, [indices.reshape(-1)], [rows], False), return_indices=True)
    dy, starts, run = dy.reshape(count, cols), call.empty((rows + 1,), i32), run_for(cols, dy.dtype)
    parts = call.empty((max(1, count // CHUNK), cols), f64 if dy.dtype.itemsize == 8 else f32)
    find_starts(keys, starts, threads=rows + 1)
    sum_chunks(dy, keys, order, parts, run, threads=(count // CHUNK, cols // run))
    sum_uses(dy, order, starts, parts, result, run, threads=(rows, cols // run))
    return call.finish()
