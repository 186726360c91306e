"""Reading elements, rows or slices by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from ..shapes.checks import axis_of, required
from ..shapes.layouts import moved, position, with_extent
from .addressing import addressing, check_index_shape, check_vector, entry
from .indices import Index, check_now, flat_positions, listed, refuse_empty_axis, resolved, usable

__all__ = ["gather", "gather_2d", "gather_nd", "index_select", "take"]

T = TypeVar("T")


@ff.kernel
def gather_words(
    x: Array[T],
    index: Array[Index],
    out: Array[T],
    wraps: bool,
    RANK: Const[int],
    AXIS: Const[int],
    SELECTS: Const[bool],
) -> None:
    """Launch a thread for each element of `out`. With `wraps`, a negative index counts from the end."""
    place = position(RANK)
    at, _ = resolved(entry(index, place, AXIS, SELECTS), x.shape[AXIS], wraps)
    out[place] = x[moved(place, AXIS, at)]


take_u32 = gather_words.specialize(T=u32, Index=i32, RANK=1, AXIS=0, SELECTS=True)
select_rows_u32 = gather_words.specialize(T=u32, Index=i32, RANK=2, AXIS=0, SELECTS=True)
gather_u32 = gather_words.specialize(T=u32, Index=i32, RANK=3, AXIS=1, SELECTS=False)


def gather_into(
    op: str, result: ff.DeviceArray, x: ff.DeviceArray, axis: int, index: ff.DeviceArray, wraps: bool = False
) -> None:
    """`index` has the result's shape, or else is a vector that selects along `axis`."""
    refuse_empty_axis(op, x.shape[axis], index)
    if result.size:
        spec_of, through = ff.views.spec_of, ff.views.through
        plan = addressing(
            op, gather_words, spec_of(x), spec_of(result), spec_of(index), axis, index.ndim == 1, True
        )
        arrays = through(x, plan.indexed), through(index, plan.entries), through(result, plan.walked)
        plan.kernel(*arrays, wraps, threads=plan.threads)
    else:
        check_now(op, index, x.shape[axis], wraps)


def gather(x: Any, axis: int, index: Any, *, out: Any = None) -> Any:
    """With three axes and `axis=1`, result[i, j, k] = x[i, index[i, j, k], k]."""
    call = ff.Operands("gather", x=x, index=listed(index), out=out)
    x, index = required("gather", "x", call.arrays[0]), usable("gather", "index", call.arrays[1])
    axis = axis_of("gather", axis, x.ndim)
    check_index_shape("gather", index, "x", x, axis)
    gather_into("gather", call.output(index.shape, x.dtype), x, axis, index)
    return call.finish()


def index_select(x: Any, axis: int, index: Any, *, out: Any = None) -> Any:
    """The slices of `x` along `axis` that a vector names."""
    call = ff.Operands("index_select", x=x, index=listed(index), out=out)
    x, index = required("index_select", "x", call.arrays[0]), usable("index_select", "index", call.arrays[1])
    axis = axis_of("index_select", axis, x.ndim)
    check_vector("index_select", "index", index)
    gather_into("index_select", call.output(with_extent(x.shape, axis, index.size), x.dtype), x, axis, index)
    return call.finish()


def take(x: Any, indices: Any, axis: int | None = None, *, out: Any = None) -> Any:
    """As `np.take`: indices of any shape, along `axis` or into the flattened array."""
    call = ff.Operands("take", x=x, indices=listed(indices), out=out)
    x, index = required("take", "x", call.arrays[0]), usable("take", "indices", call.arrays[1])
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_of("take", axis, x.ndim))
    result = call.output(with_extent(x.shape, axis, *index.shape), x.dtype)
    if index.ndim != 1:
        result, index = result.reshape(with_extent(x.shape, axis, index.size)), index.reshape(-1)
    gather_into("take", result, x, axis, index, wraps=True)
    return call.finish()


def gather_nd(x: Any, index: Any, *, out: Any = None) -> Any:
    """The last axis of `index` holds coordinates on the leading axes of `x`."""
    call = ff.Operands("gather_nd", x=x, index=listed(index), out=out)
    x, index = required("gather_nd", "x", call.arrays[0]), usable("gather_nd", "index", call.arrays[1])
    if not index.ndim or not 1 <= (depth := index.shape[-1]) <= x.ndim:
        raise ValueError(
            f"gather_nd: 'index' must end in an axis of 1 to {x.ndim} coordinates, not be {index.shape}"
        )
    result, points = call.output(index.shape[:-1] + x.shape[depth:], x.dtype), index.reshape(-1, depth)
    _gather_points("gather_nd", result, x, [points[:, axis] for axis in range(depth)], wraps=True)
    return call.finish()


def gather_2d(x: Any, rows: Any, cols: Any, *, out: Any = None) -> Any:
    """result[i] = x[rows[i], cols[i]], for `rows` and `cols` of one shape."""
    call = ff.Operands("gather_2d", x=x, rows=listed(rows), cols=listed(cols), out=out)
    x = required("gather_2d", "x", call.arrays[0])
    rows, cols = usable("gather_2d", "rows", call.arrays[1]), usable("gather_2d", "cols", call.arrays[2])
    if x.ndim != 2:
        raise ValueError(f"gather_2d: 'x' must have 2 axes, not shape {x.shape}")
    if cols.shape != rows.shape:
        raise ValueError(f"gather_2d: 'cols' must have shape {rows.shape}, not {cols.shape}")
    result = call.output(rows.shape, x.dtype)
    _gather_points("gather_2d", result, x, [rows.reshape(-1), cols.reshape(-1)], wraps=False)
    return call.finish()


def _gather_points(
    op: str, result: ff.DeviceArray, x: ff.DeviceArray, coordinates: Sequence[ff.DeviceArray], wraps: bool
) -> None:
    leading, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    flat = flat_positions(op, coordinates, leading, wraps) if len(leading) > 1 else coordinates[0]
    gather_into(op, result.reshape(len(flat), *rest), x.reshape(math.prod(leading), *rest), 0, flat, wraps)
