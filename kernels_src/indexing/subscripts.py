"""`x[key]` and `x[key] = value` for a device array, where the key has integer arrays or masks.

The key's other parts make a view. The axes that its arrays index are moved side by side and merged, so that
one gather or scatter along one axis does the rest.
"""

from __future__ import annotations

import math
import numbers
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from fourfold import lang as ff
from fourfold.lang import i32, u32

from ..sorting.compaction import argwhere, masked_select
from .gathering import gather_into
from .indices import MOST, listed, saturated, usable
from .replacing import masked_fill
from .scattering import scatter_into

Shape = tuple[int, ...]
_OP = "index"


@ff.elementwise
def with_coordinate(place: i32, index: Any, extent: i32) -> i32:
    """A row-major place among one axis more. After a bad index it is out of range, so nothing is written."""
    at = saturated(index)
    if at < 0:
        at += extent
    if place == MOST or u32(at) >= u32(extent):
        return MOST
    return place * extent + at


with_coordinate_i32 = with_coordinate.kernel(i32, i32, 1)


class _Selection(NamedTuple):
    """A view whose axes from `start` to `stop` are indexed by `indices`. A mask takes as many as it has."""

    view: ff.DeviceArray
    start: int
    stop: int
    indices: list[ff.DeviceArray]

    @property
    def sole_mask(self) -> ff.DeviceArray | None:
        return self.indices[0] if len(self.indices) == 1 and self.indices[0].dtype == bool else None

    def shape_with(self, *extents: int) -> Shape:
        return (*self.view.shape[: self.start], *extents, *self.view.shape[self.stop :])

    @property
    def merged_shape(self) -> Shape:
        return self.shape_with(math.prod(self.view.shape[self.start : self.stop]))


def _is_basic(part: Any) -> bool:
    return not isinstance(part, bool) and isinstance(part, slice | numbers.Integral | NoneType | EllipsisType)


def _as_index(part: Any, device: Any) -> Any:
    """A device array, or else a NumPy array, whose values can be checked at once."""
    if isinstance(part, ff.DeviceArray) or getattr(part, "is_cuda", False):
        part = ff.asarray(part)
        if part.device is not device:
            raise ff.DeviceError(f"can't index an array on {device} by one on {part.device}")
    else:
        part = np.asarray(listed(part))
    if part.dtype.kind not in "biu":
        raise IndexError(f"an index must be integers, bools, a slice, ... or None, not {part.dtype}")
    return part


def _placed(index: Any, extents: Shape, device: Any) -> ff.DeviceArray:
    """An index on the device, once it is known to suit the axes that it takes."""
    if index.dtype == bool:
        if index.shape != extents:
            raise IndexError(f"a mask of shape {index.shape} does not match axes of {extents}")
        return ff.asarray(index, device=device)
    if isinstance(index, ff.DeviceArray):
        return usable(_OP, "index", index)
    for value in (int(index.min()), int(index.max())) if index.size else ():
        if not -extents[0] <= value < extents[0]:
            raise IndexError(f"the index {value} is out of range for an axis of {extents[0]}")
    return ff.asarray(index, ff.i32, device)


def _select(x: ff.DeviceArray, key: tuple[Any, ...]) -> _Selection:
    parts = [part if _is_basic(part) else _as_index(part, x.device) for part in key]
    basic: list[Any] = []
    # Each index, and the places in `basic` of its axes.
    taken: list[tuple[Any, range]] = []
    for part in parts:
        if _is_basic(part):
            basic.append(part)
            continue
        # One bool adds an axis, and keeps its element or not.
        is_flag = part.dtype == bool and not part.ndim
        axes = [None] if is_flag else [slice(None)] * (part.ndim if part.dtype == bool else 1)
        taken.append((part[None] if is_flag else part, range(len(basic), len(basic) + len(axes))))
        basic += axes
    view = x[tuple(basic)]
    skipped = x.ndim - sum(part is not None and part is not ... for part in basic)
    widths = [skipped if part is ... else int(not isinstance(part, numbers.Integral)) for part in basic]
    axes_of = [[sum(widths[:place]) for place in places] for _, places in taken]
    indices = [
        _placed(index, tuple(view.shape[axis] for axis in axes), x.device)
        for (index, _), axes in zip(taken, axes_of, strict=True)
    ]
    indexed = [axis for axes in axes_of for axis in axes]
    # NumPy counts an integer among the arrays. If anything parts them, their axes come first in the result.
    places = [k for k, part in enumerate(parts) if not _is_basic(part) or isinstance(part, numbers.Integral)]
    start = indexed[0] if places[-1] - places[0] < len(places) else 0
    others = [axis for axis in range(view.ndim) if axis not in indexed]
    order = [*others[:start], *indexed, *others[start:]]
    return _Selection(view.transpose(order), start, start + len(indexed), indices)


def _positions(selection: _Selection) -> tuple[ff.DeviceArray, Shape]:
    """A vector of places on the merged axis, and the shape that it stands for."""
    if (mask := selection.sole_mask) is not None:
        flat = argwhere(mask.reshape(-1)).reshape(-1)
        return flat, flat.shape
    coordinates: list[ff.DeviceArray] = []
    for index in selection.indices:
        coordinates.extend(argwhere(index).T if index.dtype == bool else [index])
    shapes = [each.shape for each in coordinates]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            f"indices of shapes {', '.join(map(str, shapes))} don't broadcast together"
        ) from None
    if len(coordinates) == 1:
        return coordinates[0].reshape(-1), shape
    places: Any = 0
    for index, extent in zip(coordinates, selection.view.shape[selection.start :], strict=False):
        places = with_coordinate(places, index, extent)
    return places.reshape(-1), shape


def read_at(x: ff.DeviceArray, key: tuple[Any, ...]) -> Any:
    selection = _select(x, key)
    view, mask = selection.view, selection.sole_mask
    if mask is not None and mask.ndim == view.ndim:
        return masked_select(view, mask)
    flat, shape = _positions(selection)
    result = ff.empty(selection.shape_with(flat.size), x.dtype, x.device)
    gather_into(_OP, result, view.reshape(selection.merged_shape), selection.start, flat, wraps=True)
    return result.reshape(selection.shape_with(*shape))


def write_at(x: ff.DeviceArray, key: tuple[Any, ...], value: Any) -> None:
    """`value` is a NumPy array with no axes, or a device array. It has the type of `x`."""
    selection = _select(x, key)
    view, mask = selection.view, selection.sole_mask
    if isinstance(value, np.ndarray):
        if mask is not None:
            # This needs no count of the mask, so the host does not wait.
            masked_fill(view, mask[(..., *[None] * (view.ndim - selection.stop))], value.item(), out=view)
            return
        value = ff.asarray(value, device=x.device)
    flat, shape = _positions(selection)
    flat, value = (each.copy() if ff.views.overlaps(each, view) else each for each in (flat, value))
    source = ff.spread_over(value, selection.shape_with(*shape)).reshape(selection.shape_with(flat.size))
    target = view.reshape(selection.merged_shape)
    scatter_into(_OP, target, selection.start, flat, source, wraps=True)
    if not ff.views.overlaps(target, view):
        view[...] = target.reshape(view.shape)
