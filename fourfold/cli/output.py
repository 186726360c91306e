"""The output folder: how it differs from what a compile gives, and bringing it up to date."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..codegen.export import EXTENSIONS, MARK, path_of
from ..dsl.text.syntax import quote
from ..runtime.files import replace_files

_FIRST_LINE_BYTES = 4096


@dataclass
class Drift:
    """Paths in the output folder. `foreign` files are in the way, and fourfold did not write them."""

    missing: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)


def is_generated(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return MARK.encode() in stream.readline(_FIRST_LINE_BYTES)
    except OSError:
        return False


def find_drift(out: Path, files: Mapping[str, bytes], modules: Collection[str] | None) -> Drift:
    """Stale files are looked for among those of `modules`, or everywhere if that is None."""
    drift, recorded = Drift(), _recorded_files(out, modules)
    for name, content in files.items():
        path = out / name
        if not path.exists():
            drift.missing.append(name)
        elif not path.is_file():
            drift.foreign.append(name)
        # Git may check the files out with CRLF.
        elif path.read_bytes().replace(b"\r\n", b"\n") != content:
            (drift.changed if name in recorded or is_generated(path) else drift.foreign).append(name)
    for name in sorted(recorded - files.keys()):
        if (out / name).is_file() and (name.startswith("manifest/") or is_generated(out / name)):
            drift.stale.append(name)
    return drift


def _recorded_files(out: Path, modules: Collection[str] | None) -> set[str]:
    """The files of earlier compiles, by their manifests."""
    if modules is None:
        modules = {
            path.relative_to(out / folder).with_suffix("").as_posix()
            for folder in ("manifest", "python")
            for path in (out / folder).rglob(f"*.{EXTENSIONS[folder]}")
        }
    return {path_of(folder, module) for module in modules for folder in _recorded_folders(out, module)}


def _recorded_folders(out: Path, module: str) -> Collection[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((out / path_of("manifest", module)).read_bytes())
        if manifest["module"] == module and "format_version" in manifest:
            return {"manifest", *EXTENSIONS.keys() & manifest["files"]}
    # The manifest is lost, or damaged as by a merge. A copy of a generated module has another's name in it.
    python = out / path_of("python", module)
    if is_generated(python) and f"__file__, {quote(module)}".encode() in python.read_bytes():
        return {"manifest", *(f for f in EXTENSIONS if is_generated(out / path_of(f, module)))}
    return ()


def update(out: Path, files: Mapping[str, bytes], drift: Drift) -> None:
    replace_files({out / name: files[name] for name in (*drift.missing, *drift.changed)})
    # Where the file system ignores case, a stale `K.cu` is the new `k.cu`.
    current = {_identity(out / name) for name in files}
    # A manifest goes last, as it is how the others are found again.
    for name in sorted(drift.stale, key=lambda name: name.startswith("manifest/")):
        if _identity(out / name) not in current:
            (out / name).unlink()
        with contextlib.suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (out / folder).rmdir()


def _identity(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_dev, status.st_ino
