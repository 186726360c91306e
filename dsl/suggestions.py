"""What to write in place of a name that is misspelt, or that another GPU library would know."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_INSTEAD = {
    "program_id blockIdx": "ff.block_id(axis)",
    "threadIdx": "ff.thread_id(axis)",
    "blockDim": "ff.block_size(axis)",
    "gridDim num_programs": "ff.grid_size(axis)",
    "grid tid get_global_id": "ff.global_id(axis)",
    "syncthreads workgroupBarrier": "ff.barrier()",
    "jit": "@ff.kernel, or @ff.func for a device function",
    "constexpr": "ff.Const[int]",
    "float32": "ff.f32",
    "int32": "ff.i32",
    "pi": "math.pi",
    "inf": "math.inf",
    "where select": "`a if condition else b`",
    "maximum": "max(a, b)",
    "minimum": "min(a, b)",
    "clip saturate": "ff.clamp(x, low, high)",
    "mix lerp": "`a + t * (b - a)`",
    "fract": "`x - ff.floor(x)`",
    "step": "`f32(x >= edge)`",
    "sigmoid": "`1.0 / (1.0 + ff.exp(-x))`",
    "norm": "ff.length(v)",
    "distance": "ff.length(a - b)",
    "power": "`a ** b`",
    "array tensor to_device": "ff.asarray(x)",
    "ones": "ff.ops.full(shape, 1.0)",
    "zeros_like": "ff.zeros(x.shape, x.dtype)",
    "empty_like": "ff.empty(x.shape, x.dtype)",
}
_BY_NAME = {name: instead for names, instead in _INSTEAD.items() for name in names.split()}


def equivalent(name: str) -> str:
    """A hint for a name from another library, or else nothing."""
    return f"use {_BY_NAME[name]}" if name in _BY_NAME else ""


def closest(name: str, known: Iterable[str]) -> str:
    """A hint for a misspelt name, or else nothing."""
    public = sorted(each for each in known if each != name and not each.startswith("_"))
    matches = difflib.get_close_matches(name, public, 1, 0.75)
    return f"did you mean '{matches[0]}'?" if matches else ""
