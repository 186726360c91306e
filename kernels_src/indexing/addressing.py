"""How a gather or a scatter walks its three arrays.

One is `indexed` along an axis. Another is `walked` in order: a gather's result, or a scatter's source.
The index has either an entry for each walked element or, if it `selects`, one for each place along the axis.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Const

from ..shapes.layouts import (
    Shape,
    Spec,
    Unit,
    alignment,
    axes_of,
    check_rank,
    in_units,
    merged,
    specialized,
    view_of,
)


@ff.func
def entry(index: Any, place: Any, AXIS: Const[int], SELECTS: Const[bool]) -> Any:
    return index[place[AXIS]] if SELECTS else index[place]


class Addressing(NamedTuple):
    """Views for a launch with a thread for each walked unit."""

    kernel: ff.Kernel
    indexed: Spec
    walked: Spec
    entries: Spec
    threads: Shape
    axis: int


@functools.lru_cache(maxsize=1024)
def addressing(
    op: str,
    kernel: ff.Kernel,
    indexed: Spec,
    walked: Spec,
    index: Spec,
    axis: int,
    selects: bool,
    as_bits: bool,
) -> Addressing:
    """With `as_bits`, the kernel only moves data: it gets words, or vectors where the index selects rows."""
    axes = axes_of(walked.shape, indexed, walked, *(() if selects else (index,)))
    before, after = merged(axes[:axis]), merged(axes[axis + 1 :])
    size = walked.dtype.itemsize
    if as_bits and selects and after:
        widest = alignment([*before, axes[axis], *after], (indexed, walked))
        after, size = (in_units(after, size, widest), widest) if widest > size else (after, size)
    walk = [*before, axes[axis], *after]
    check_rank(op, walk)
    whole = [*before, axes[axis]._replace(extent=indexed.shape[axis]), *after]
    constants: dict[str, Any] = {"RANK": len(walk), "AXIS": len(before), "SELECTS": selects}
    if as_bits:
        unit = Unit.of(walked, size)
        views, constants["T"] = (unit.view(indexed, whole, 0), unit.view(walked, walk, 1)), unit.type
    else:
        views = view_of(indexed, indexed.dtype, whole, 0), view_of(walked, walked.dtype, walk, 1)
    entries = index if selects else view_of(index, index.dtype, walk, 2)
    threads = tuple(each.extent for each in walk)
    return Addressing(specialized(kernel, **constants), *views, entries, threads, len(before))


def check_index_shape(
    op: str, index: ff.DeviceArray, name: str, array: ff.DeviceArray, axis: int = -1
) -> None:
    """An index with an entry for each element covers a corner of the array, but for `axis`."""
    if index.ndim != array.ndim:
        raise ValueError(f"{op}: 'index' must have as many axes as '{name}', {array.ndim}, not {index.ndim}")
    for each, (extent, most) in enumerate(zip(index.shape, array.shape, strict=True)):
        if extent > most and each != axis:
            raise ValueError(
                f"{op}: 'index' {index.shape} is longer on axis {each} than '{name}' {array.shape}"
            )


def check_vector(op: str, name: str, array: ff.DeviceArray) -> None:
    if array.ndim != 1:
        raise ValueError(f"{op}: '{name}' must have one axis, not shape {array.shape}")
