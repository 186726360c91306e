"""The order in which a solve or a factorisation takes its rows, and how that is cut into launches."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, i32

from ..sorting.sort import sort
from .levels import NARROW_TURNS, PASSES, SHORT_ROW, THREADS, Span, find_levels, narrow_threads, spans_of
from .pattern import Pattern, pointers_of


@ff.kernel
def find_groups(
    indptr: Array[i32], spans: Array[Span], levels: Array[i32], longest: Array[i32], whole_rows: bool
) -> None:
    """Turn each row's level into its group, and raise that group's `longest`. A thread for each row."""
    row = ff.global_id()
    length = indptr[row + 1] - indptr[row] if whole_rows else spans[row].end - spans[row].begin
    group = 2 * levels[row] + i32(length > SHORT_ROW)
    levels[row] = group
    ff.atomic_max(longest, group, length)


@ff.kernel
def order_spans(spans: Array[Span], order: Array[i32], out: Array[Span]) -> None:
    """`out = spans[order]`. Launch a thread for each."""
    out[ff.global_id()] = spans[order[ff.global_id()]]


class Launch(NamedTuple):
    """A range of levels. If there are several, one block takes them in turn."""

    first: int
    last: int
    threads: int
    short_blocks: int
    long_blocks: int


class Schedule:
    """A pattern's rows in groups: group `2 * level` has a level's short rows, and the next its long ones.

    A row's length counts one strict triangle, or with `whole_rows` all of it. Making a schedule waits.
    """

    def __init__(
        self, pattern: Pattern, lower: bool, whole_rows: bool = False, transposed: Pattern | None = None
    ) -> None:
        spans, missing = spans_of(pattern, lower)
        groups, count = find_levels(pattern, spans, lower, transposed)
        longest = ff.zeros(2 * count, i32, spans.device)
        find_groups(pattern.indptr, spans, groups, longest, whole_rows, threads=pattern.rows)
        groups, order = sort(groups, return_indices=True)
        # The spans in order, and where each group starts among them.
        self.tasks, self.starts = ff.empty(spans.shape, i32, spans.device), pointers_of(groups, 2 * count)
        order_spans(spans, order, self.tasks, threads=pattern.rows)
        # On the host, a column for each level: its short and long rows, and the greatest length of each.
        self.counts = np.diff(self.starts.numpy()).astype(np.int64).reshape(count, 2).T
        self.longest = longest.numpy().astype(np.int64).reshape(count, 2).T
        # The first row with no diagonal entry.
        self.missing: int | None = row if (row := missing.item()) < pattern.rows else None

    def launches(self, short_passes: Any, long_passes: Any, lanes: int = 1) -> list[Launch]:
        """The passes bound a row's loops in each level. A short row takes `lanes` threads."""
        (short, long), alone = self.counts, narrow_threads(self.starts.device)
        if not len(short):
            return []
        turns = -(-short * lanes // alone)
        passes = 2 + turns * short_passes + long * long_passes
        is_wide = (turns + long > NARROW_TURNS) | (passes > PASSES)
        stretch = np.cumsum(np.where(is_wide, 0, passes)) // PASSES
        cuts = (np.flatnonzero(is_wide[1:] | is_wide[:-1] | (stretch[1:] != stretch[:-1])) + 1).tolist()
        return [
            Launch(first, last, THREADS, -(-int(short[first]) * lanes // THREADS), int(long[first]))
            if last == first + 1
            else Launch(first, last, alone, 1, 0)
            for first, last in zip([0, *cuts], [*cuts, len(short)], strict=True)
        ]
