"""A user's kernel file through `fourfold compile`: its generated module is held to the library's targets."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from ..harness import Bench, Case
from ..processes import load_module, run_python
from ..results import Row
from . import inplace, normalization

_SOURCE = Path(__file__).parent.with_name("user_kernels.py")


@functools.cache
def _export() -> tuple[ModuleType, tempfile.TemporaryDirectory[str]]:
    """The generated module, and the folder that must last as long as it does."""
    folder = tempfile.TemporaryDirectory(prefix="fourfold-bench-")
    run_python("-m", "fourfold", "compile", str(_SOURCE), "--out", folder.name)
    return load_module(Path(folder.name, "python", _SOURCE.name)), folder


def _update(update: inplace.Update, bench: Bench) -> Iterator[Row]:
    kernel = getattr(_export()[0], update.name)
    yield next(inplace.measure(replace(update, launch=lambda a, b: kernel(a, b, threads=len(a))), bench))


def _softmax(bench: Bench) -> Iterator[Row]:
    kernel = _export()[0].softmax
    op = replace(normalization.SOFTMAX, launch=lambda x, out: kernel(x, out, blocks=len(x)))
    yield next(normalization.measure(op, normalization.MAIN_COLS, bench))


CASES = [
    *(Case(f"exported {u.name}", functools.partial(_update, u)) for u in (inplace.ADD, inplace.SILU_MUL)),
    Case(f"exported softmax {normalization.MAIN_COLS}", _softmax),
]
