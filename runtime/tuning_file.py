"""The results of searches, and the JSON file that holds them. docs/tuning.md describes the format."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ..dsl.types import as_type
from .files import replace_files

FORMAT, VERSION = "fourfold tuning", 1
_MAX_BYTES = 2**24
Label = bool | int | float | str
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Entry:
    """The best constants for one kernel, on one device, at one size."""

    kernel: str
    backend: str
    device: str
    # The kernel's types, and its constants that were not tuned.
    fixed: dict[str, Label]
    shapes: Shapes
    constants: dict[str, Label]

    @property
    def key(self) -> Hashable:
        """The same for entries of which the later replaces the earlier."""
        return json.dumps([self.kernel, self.backend, self.device, self.fixed, self.shapes], sort_keys=True)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def distance(self, shapes: Shapes) -> float:
        """The greatest ratio between one of these extents and the entry's."""
        if {name: len(shape) for name, shape in shapes.items()} != {
            n: len(s) for n, s in self.shapes.items()
        }:
            return math.inf
        pairs = (
            pair for name, shape in shapes.items() for pair in zip(shape, self.shapes[name], strict=True)
        )
        return max((max(*pair, 1) / max(min(pair), 1) for pair in pairs), default=1)


def label(value: Any) -> Label:
    """A constant as the file names it."""
    if isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, tuple):
        return f"({', '.join(str(label(item)) for item in value)})"
    name = getattr(getattr(value, "source", None), "function", value)
    return str(as_type(value) or getattr(name, "__qualname__", value))


def read_entries(path: str | os.PathLike[str]) -> list[Entry]:
    with open(path, "rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} is not a tuning file: it is larger than {_MAX_BYTES} bytes")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a tuning file: it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'{path} is not a tuning file: it lacks "format": "{FORMAT}"')
    version, entries = data.get("version"), data.get("entries")
    if type(version) is int and version > VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {VERSION}; upgrade fourfold")
    if type(version) is not int or version < 1 or not isinstance(entries, list):
        raise ValueError(f'{path} is damaged: it needs a "version" from 1, and a list of "entries"')
    return [_entry(each, f"{path} is damaged: entry {number}") for number, each in enumerate(entries, 1)]


def _entry(data: Any, where: str) -> Entry:
    names = [field.name for field in fields(Entry)]
    for name in names:
        if not isinstance(data, dict) or not _is_valid(name, data.get(name)):
            raise ValueError(f'{where} has no valid "{name}"')
    return Entry(*(data[name] for name in names))


def _is_valid(field: str, value: Any) -> bool:
    if field in ("kernel", "backend", "device"):
        return isinstance(value, str)
    if not isinstance(value, dict):
        return False
    if field == "shapes":
        return all(
            isinstance(shape, list) and all(type(n) is int and 0 <= n < 2**63 for n in shape)
            for shape in value.values()
        )
    return all(isinstance(item, Label) for item in value.values())


def write_entries(path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    """Add to what the file holds. One that can't be read is left alone."""
    earlier = read_entries(path) if os.path.exists(path) else []
    merged = {entry.key: asdict(entry) for entry in (*earlier, *entries)}
    lines = ",\n".join(f"  {json.dumps(merged[key])}" for key in sorted(merged, key=str))
    text = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{lines}\n]}}\n'
    replace_files({Path(path).resolve(): text.encode()})
