"""`fourfold bench`: each piece of work is checked, then timed beside its peers on the same hardware."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .. import lang as ff
from ..runtime.device import Device
from . import inputs, report
from .cases import CASES
from .cases.matmul import flops_per_second
from .harness import Bench, Case
from .results import Peer, Row, WrongResult, describe

__all__ = ["run"]


def run(
    json_path: Path | None = None,
    only: str | None = None,
    device: str | None = None,
    chart_path: Path | None = None,
) -> int:
    """Print a table for each device. Returns the exit status: 1 if a result was wrong, 2 for a bad `only`.

    `only` keeps the work whose name contains one of some comma-separated words.
    """
    words = [word.strip().lower() for word in (only or "").split(",") if word.strip()] or [""]
    if unknown := [word for word in words if not any(word in case.name.lower() for case in CASES)]:
        names = "; ".join(case.name for case in CASES)
        print(f"error: no case has {unknown[0]!r} in its name. They are: {names}", file=sys.stderr)
        return 2
    cases = [case for case in CASES if any(word in case.name.lower() for word in words)]
    return _run(cases, _devices(device), json_path, chart_path)


def _run(cases: list[Case], devices: list[Device], json_path: Path | None, chart_path: Path | None) -> int:
    peers: dict[Hashable, Peer] = {}
    benches = [Bench(one, peers) for one in devices]
    # The devices take turns on a case, as they share its inputs.
    steps = [(case, bench) for case in cases for bench in (benches if case.per_device else benches[:1])]
    rows: list[Row] = []
    report.save(rows, devices, json_path, chart_path)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # Redrawing from another thread would disturb the timing of launches.
    progress = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    task = progress.add_task("", total=len(steps))
    try:
        with progress:
            for done, (case, bench) in enumerate(steps):
                progress.update(
                    task, completed=done, description=f"{case.name}, {bench.device}", refresh=True
                )
                rows += _measure(case, bench)
                # Saved as it grows, so that not even a driver's crash loses what was measured.
                report.save(rows, devices, json_path, chart_path)
    finally:
        inputs.tiled.cache_clear()
        report.show(rows, devices)
    return int(any(row.wrong for row in rows))


def _devices(name: str | None) -> list[Device]:
    if name is not None:
        return [ff.device(name)]
    return [device for device in ff.devices() if device.backend != "interpreter"] or ff.devices()


def _least_seconds(row: Row, bench: Bench) -> float | None:
    """The longer of a copy of the work's bytes, and its arithmetic at the pace of a large product."""
    moving = bench.copy_peer(row.traffic).seconds if row.traffic else None
    pace = flops_per_second(bench, row.is_narrow) if row.flops else None
    return max(moving or 0.0, row.flops / pace if pace else 0.0) or None


def _measure(case: Case, bench: Bench) -> Iterator[Row]:
    def labelled(row: Row) -> Row:
        work = f"{case.name} {row.work}".strip()
        device = str(bench.device) if case.per_device else ""
        return replace(row, work=work, device=device, least_seconds=_least_seconds(row, bench))

    try:
        with bench.device:
            yield from map(labelled, case.rows(bench))
    except WrongResult as error:
        yield labelled(Row(None, problem=str(error), wrong=True))
    except Exception as error:
        yield labelled(Row(None, problem=describe(error)))
