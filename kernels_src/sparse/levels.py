"""Level scheduling. A row depends on the rows that its entries in one triangle name.

Levels are found by Kahn's algorithm, which visits each entry once: a row joins a queue when the last row that
it waits for leaves. One block takes many narrow levels in a launch, and a wide level has a launch to itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32

from ..sorting.sort import sort
from .conversions import transpose
from .formats import as_csr, check_sparse
from .pattern import Pattern, lower_bound, pointers_of

__all__ = ["level_schedule"]

# A row with more entries than this gets a block, and any other a thread.
SHORT_ROW = 64
# A level is narrow if one block can take it in so many turns, each about a quarter of a launch's cost.
NARROW_TURNS = 4
# A block takes on no more work after this many passes of its loops, as some drivers end a long launch.
PASSES = 16384
THREADS = 256
_GPU_NARROW_THREADS = 1024
_KINDS = {"lower": True, "ilu": True, "upper": False}


class Span(NamedTuple):
    """A row, its entries in one strict triangle, and its diagonal entry or else -1."""

    row: i32
    begin: i32
    end: i32
    diagonal: i32


@ff.kernel
def find_spans(
    indptr: Array[i32], indices: Array[i32], spans: Array[Span], missing: Array[i32], lower: bool
) -> None:
    """`missing[0]` falls to the first row with no diagonal entry. Launch a thread for each row."""
    row = ff.global_id()
    begin, end = indptr[row], indptr[row + 1]
    middle = lower_bound(indices, begin, end, row)
    is_stored = middle < end and indices[middle] == row
    begin, end = (begin, middle) if lower else (middle + i32(is_stored), end)
    spans[row] = Span(row, begin, end, middle if is_stored else -1)
    if not is_stored:
        ff.atomic_min(missing, 0, row)


@ff.func
def _enqueue(row: i32, dependents: Any, queues: Any, progress: Any) -> None:
    which = i32(dependents[row].end - dependents[row].begin > SHORT_ROW)
    queues[which, ff.atomic_add(progress, which, 1)] = row


@ff.kernel
def start_levels(
    spans: Array[Span], dependents: Array[Span], waiting: Array[i32], queues: Array[i32], progress: Array[i32]
) -> None:
    """Queue the rows that wait for none. `progress` starts as zeros. Launch a thread for each row."""
    row = ff.global_id()
    count = spans[row].end - spans[row].begin
    waiting[row] = count
    if count == 0:
        _enqueue(row, dependents, queues, progress)


@ff.func
def _is_narrow(short: i32, long: i32, threads: i32) -> bool:
    return short <= NARROW_TURNS * threads and long <= NARROW_TURNS


@ff.kernel(block="BLOCK")
def advance_levels(
    indices: Array[i32],
    dependents: Array[Span],
    waiting: Array[i32],
    levels: Array[i32],
    queues: Array[i32],
    progress: Array[i32],
    heads: tuple[i32, i32],
    tails: tuple[i32, i32],
    level: i32,
    BLOCK: Const[int],
) -> None:
    """Give `level` to the queued rows, and queue those that waited for them. A lone block goes on.

    `indices` and `dependents` describe the transpose. There are two queues, for rows with few dependents and
    with many. `progress` has their tails, their heads, and the next level. Launch any number of blocks.
    """
    thread, blocks, passes, goes_on = ff.thread_id(), ff.grid_size(), 0, True
    while goes_on:
        for which in ff.unroll(range(2)):
            lane, lanes = (thread, BLOCK) if which else (0, 1)
            team, teams = (
                (ff.block_id(), blocks) if which else (ff.block_id() * BLOCK + thread, blocks * BLOCK)
            )
            for place in range(heads[which] + team, tails[which], teams):
                span = dependents[queues[which, place]]
                if lane == 0:
                    levels[span.row] = level
                for entry in range(span.begin + lane, span.end, lanes):
                    if ff.atomic_add(waiting, indices[entry], -1) == 1:
                        _enqueue(indices[entry], dependents, queues, progress)
                passes += 2 + ((span.end - span.begin) // BLOCK if which else SHORT_ROW)
        ff.barrier()
        heads, level, seen = tails, level + 1, (0, 0, passes)
        if thread == 0:
            seen = ff.atomic_add(progress, 0, 0), ff.atomic_add(progress, 1, 0), passes
        seen = ff.block_broadcast(seen)
        tails, short, long = (seen[0], seen[1]), seen[0] - heads[0], seen[1] - heads[1]
        goes_on = blocks == 1 and short + long > 0 and seen[2] < PASSES and _is_narrow(short, long, BLOCK)
    if thread == 0 and ff.block_id() == 0:
        progress[2], progress[3], progress[4] = heads[0], heads[1], level


advance_levels_256 = advance_levels.specialize(BLOCK=THREADS)


def narrow_threads(device: Any) -> int:
    """The size of a block that works alone."""
    return min(_GPU_NARROW_THREADS, int(device.limits.max_block)) if device.kind == "gpu" else THREADS


def spans_of(pattern: Pattern, lower: bool) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    """Each row's span, and an array with the first row that has no diagonal entry, or else their number."""
    device = pattern.indptr.device
    spans, missing = ff.empty((pattern.rows, 4), i32, device), ff.asarray([pattern.rows], device=device)
    find_spans(pattern.indptr, pattern.indices, spans, missing, lower, threads=pattern.rows)
    return spans, missing


def find_levels(
    pattern: Pattern, spans: ff.DeviceArray, lower: bool, transposed: Pattern | None = None
) -> tuple[ff.DeviceArray, int]:
    """Each row's level, and the number of levels. This waits."""
    rows, device = pattern.rows, spans.device
    transposed = transposed or transpose(pattern, pattern.indices)[0]
    dependents, _ = spans_of(transposed, not lower)
    waiting, levels = ff.empty(rows, i32, device), ff.empty(rows, i32, device)
    queues, progress = ff.empty((2, rows), i32, device), ff.zeros(5, i32, device)
    start_levels(spans, dependents, waiting, queues, progress, threads=rows)
    arrays, alone = (
        (transposed.indices, dependents, waiting, levels, queues, progress),
        narrow_threads(device),
    )
    # Each launch takes a level at least.
    for _ in range(rows + 1):
        *ends, level = progress.tolist()
        tails, heads = tuple(ends[:2]), tuple(ends[2:])
        short, long = tails[0] - heads[0], tails[1] - heads[1]
        if not short + long:
            break
        if _is_narrow(short, long, alone):
            advance_levels(*arrays, heads, tails, level, alone, blocks=1)
        else:
            advance_levels(*arrays, heads, tails, level, THREADS, blocks=max(-(-short // THREADS), long))
    return levels, level


def check_square(op: str, matrix: Any) -> int:
    check_sparse(op, "a", matrix)
    rows, cols = matrix.shape
    if rows != cols:
        raise ValueError(f"{op}: 'a' must be square, not of shape {matrix.shape}")
    return int(rows)


def level_schedule(a: Any, kind: str = "lower") -> tuple[ff.DeviceArray, ff.DeviceArray]:
    """`(level_ptr, rows)`: level `k` has `rows[level_ptr[k]:level_ptr[k + 1]]`, in ascending order.

    A row's level is 1 above the highest among the rows that it depends on, or 0 if there are none. Those are
    the columns of its stored entries before the diagonal, for "lower" and "ilu", or after it, for "upper".
    """
    check_square("level_schedule", a)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"level_schedule: 'kind' must be 'lower', 'upper' or 'ilu', not {kind!r}")
    pattern, lower = as_csr("level_schedule", "a", a)._pattern, _KINDS[kind]
    levels, count = find_levels(pattern, spans_of(pattern, lower)[0], lower)
    levels, rows = sort(levels, return_indices=True)
    return pointers_of(levels, count), rows
