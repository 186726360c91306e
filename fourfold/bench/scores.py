"""A line for each piece of work: how near the hardware's limit it is, and how it stands to its best peer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .results import COPY, OUR_CUDA, Row


@dataclass(frozen=True)
class Score:
    work: str
    device: str
    seconds: float
    # The least time that the work's bytes and arithmetic allow, over ours.
    share_of_ceiling: float | None
    best_peer: str | None
    speed_over_best_peer: float | None
    missed: bool


def scores_of(rows: Sequence[Row]) -> list[Score]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row.value and row.unit == "s":
            groups.setdefault((row.work, row.device), []).append(row)
    return [_score(group) for group in groups.values()]


def _score(rows: Sequence[Row]) -> Score:
    first = rows[0]
    assert first.value
    speeds = [
        (row.peer.seconds / row.value, row.peer.name)
        for row in rows
        if row.value and row.peer and row.peer.seconds and row.peer.name not in (COPY, OUR_CUDA)
    ]
    speed, peer = min(speeds, default=(None, None))
    share = first.least_seconds / first.value if first.least_seconds else None
    return Score(first.work, first.device, first.value, share, peer, speed, any(r.met is False for r in rows))
