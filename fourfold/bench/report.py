"""Rows as tables, and as files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .. import __version__
from ..runtime.device import Device
from ..runtime.files import replace_files
from . import chart
from .results import Row
from .scores import Score, scores_of

_UNITS = {
    "s": ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((1e6, "MB"), (1e3, "kB")),
}
_VERDICTS = {True: Text("met", "green"), False: Text("missed", "red"), None: Text("")}
# A file or pipe has no width of its own, and wrapped rows are hard to read there.
_PIPE_WIDTH = 180


def _quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    size, name = next((each for each in _UNITS[unit] if abs(value) >= each[0]), _UNITS[unit][-1])
    return f"{value / size:.4g} {name}"


def _ratio(value: float | None, row: Row, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}{' time' * (row.ratio_of == 'time')}"


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    if row.target.quantity == "value":
        return f"≤ {_quantity(row.target.bound, row.unit)}"
    return f"{'≥' if row.target.quantity == 'speed' else '≤'} {row.target.bound:.2f}"


def _standing(score: Score | None) -> tuple[str, str]:
    share, speed = (score.share_of_ceiling, score.speed_over_best_peer) if score else (None, None)
    return f"{share:.0%}" if share else "", f"{speed:.2f}" if speed else ""


def _table(title: str, rows: Sequence[Row]) -> Table:
    names = "ours", "GB/s", "ceiling", "vs best", "peer's", "ratio", "target"
    figures = [Column(name, justify="right") for name in names]
    # Each is shown once, on its work's first row.
    scores = {score.work: score for score in scores_of(rows)}
    table = Table(
        "work", *figures[:4], "peer", *figures[4:], "",
        title=Text(title, "bold"), title_justify="left",
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0),
    )  # fmt: skip
    for row in rows:
        table.add_row(
            Text(row.work),
            _quantity(row.value, row.unit),
            f"{row.bandwidth / 1e9:.4g}" if row.bandwidth else "",
            *_standing(scores.pop(row.work, None)),
            row.peer.name if row.peer else "",
            _quantity(row.peer.seconds, "s") if row.peer else "",
            _ratio(row.ratio, row, 3),
            _target(row),
            Text("WRONG" if row.wrong else "failed", "bold red") if row.problem else _VERDICTS[row.met],
        )
    return table


def _titles(devices: Sequence[Device]) -> dict[str, str]:
    return {str(device): f"{device}: {device.name}" for device in devices} | {"": "host"}


def show(rows: Sequence[Row], devices: Sequence[Device]) -> None:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for name, title in _titles(devices).items():
        if own := [row for row in rows if row.device == name]:
            console.print(_table(title, own), "")
    notes = [f"{row.work} on {row.device or 'the host'}: {row.problem}" for row in rows if row.problem]
    notes += (
        f"no time for {row.peer.name}: {row.peer.problem}" for row in rows if row.peer and row.peer.problem
    )
    for note in dict.fromkeys(notes):
        console.print(note)
    verdicts = [row.met for row in rows if row.target]
    summary = f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed"
    unjudged = f", {verdicts.count(None)} with no peer" if None in verdicts else ""
    console.print(f"{summary}{unjudged}. A ratio is our speed over the peer's, unless it says time.")


@functools.cache
def _versions() -> dict[str, str]:
    installed = {"fourfold": __version__}
    for name in ("numpy", "torch", "triton", "cupy-cuda13x", "wgpu", "pyopencl"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed[name] = importlib.metadata.version(name)
    return installed


def _record(row: Row) -> dict[str, Any]:
    derived = {"bandwidth": row.bandwidth, "ratio": row.ratio, "ratio_of": row.ratio_of, "met": row.met}
    return {"work": row.work, "device": row.device} | dataclasses.asdict(row) | derived


def save(
    rows: Sequence[Row], devices: Sequence[Device], json_path: Path | None, chart_path: Path | None
) -> None:
    scores = scores_of(rows)
    document = {
        "format": 1,
        "versions": _versions(),
        "devices": {str(device): {"name": device.name, "kind": device.kind} for device in devices},
        "rows": [_record(row) for row in rows],
        "scores": [dataclasses.asdict(score) for score in scores],
    }
    texts = {
        json_path: json.dumps(document, indent=1) + "\n",
        chart_path: chart.draw(scores, _titles(devices)),
    }
    replace_files({path: text.encode() for path, text in texts.items() if path is not None})
