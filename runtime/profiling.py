"""Timing each kernel on its device."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import steps


@dataclass(frozen=True)
class Event:
    """One launch, clear or copy. `start` counts seconds into the profile, on the host's clock."""

    name: str
    device: str
    start: float
    seconds: float
    bytes: int


class Profile:
    """What an `ff.profile()` block measured."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._start = time.perf_counter()

    def _measure(self, step: steps.Step, run: Callable[[], object]) -> None:
        seconds = step.device.time(run)
        start = max(0.0, time.perf_counter() - self._start - seconds)
        self.events.append(Event(step.name, str(step.device), start, seconds, step.traffic))

    def table(self) -> str:
        """A row for each kernel on each device, slowest first."""
        groups: dict[tuple[str, str], list[Event]] = {}
        for event in self.events:
            groups.setdefault((event.name, event.device), []).append(event)
        totals = {key: sum(event.seconds for event in events) for key, events in groups.items()}
        everything = sum(totals.values())
        rows = [("kernel", "device", "calls", "total us", "mean us", "share", "GB/s")]
        for key, seconds in sorted(totals.items(), key=lambda item: -item[1]):
            calls, moved = len(groups[key]), sum(event.bytes for event in groups[key])
            times = f"{seconds * 1e6:.1f}", f"{seconds * 1e6 / calls:.1f}"
            rates = (f"{seconds / everything:.0%}", f"{moved / seconds / 1e9:.1f}") if seconds else ("-", "-")
            rows.append((*key, str(calls), *times, *rates))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{side}{width}}}" for side, width in zip("<<>>>>>", widths, strict=True)]
        return "\n".join("  ".join(formats).format(*row) for row in rows)

    __str__ = table

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, which Perfetto opens too. Each device has a track."""
        # Loaded only now, to keep `import fourfold` quick.
        from . import files

        tracks = {device: n for n, device in enumerate(dict.fromkeys(event.device for event in self.events))}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": device}}
            for device, track in tracks.items()
        ]
        spans = [
            {"ph": "X", "name": event.name, "pid": 0, "tid": tracks[event.device]}
            | {"ts": event.start * 1e6, "dur": event.seconds * 1e6, "args": {"bytes": event.bytes}}
            for event in self.events
        ]
        files.replace_files({Path(path): json.dumps({"traceEvents": [*names, *spans]}).encode()})


@contextlib.contextmanager
def profile(trace: str | os.PathLike[str] | None = None, *, quiet: bool = False) -> Iterator[Profile]:
    """Time every launch, clear and copy on any thread. At the end, print a table and write a Chrome trace.

    Each launch is waited for, so the program runs more slowly than usual, though its kernels don't.
    """
    result = Profile()
    with steps.observing(result._measure):
        yield result
    if not quiet:
        print(result.table())
    if trace is not None:
        result.write_trace(trace)
