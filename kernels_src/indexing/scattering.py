"""Writing elements, rows or slices by index.

Where indices repeat, the last one wins. A first launch finds it with an atomic maximum, and in the second it
alone writes. So no element is torn, whatever its size, and every device gives the same result.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from ..arguments import check_array, check_dtype
from ..shapes.checks import axis_of, element, is_number, required
from ..shapes.copying import copy_into, fill
from ..shapes.layouts import Shape, moved, position, specialized, with_extent
from .addressing import addressing, check_index_shape, check_vector, entry
from .indices import Index, check_now, listed, refuse_empty_axis, resolved, usable

__all__ = ["index_copy", "put", "scatter"]

T = TypeVar("T")
# With this many targets for each index, only the claims that will be used are cleared.
_SPARSE = 32


@ff.kernel
def claim_targets(
    index: Array[Index],
    claims: Array[i32],
    refusals: Array[i32],
    wraps: bool,
    clears: bool,
    RANK: Const[int],
    AXIS: Const[int],
) -> None:
    """Leaves in `claims`, which starts as zeros, the last place along `AXIS` that names each target."""
    place = position(RANK)
    at, is_valid = resolved(index[place], claims.shape[AXIS], wraps)
    if not is_valid:
        ff.atomic_exchange(refusals, 0, 1)
    elif clears:
        ff.atomic_exchange(claims, moved(place, AXIS, at), 0)
    else:
        ff.atomic_max(claims, moved(place, AXIS, at), place[AXIS])


@ff.kernel
def scatter_words(
    source: Array[T],
    index: Array[Index],
    claims: Array[i32],
    refusals: Array[i32],
    out: Array[T],
    wraps: bool,
    RANK: Const[int],
    AXIS: Const[int],
    SELECTS: Const[bool],
) -> None:
    """Launch a thread for each element of `source`. Nothing is written if any index was refused."""
    place = position(RANK)
    word = source[place]
    at, is_valid = resolved(entry(index, place, AXIS, SELECTS), out.shape[AXIS], wraps)
    target = moved(place, AXIS, at)
    if is_valid and refusals[0] == 0 and entry(claims, target, AXIS, SELECTS) == place[AXIS]:
        out[target] = word


claim_targets_i32 = claim_targets.specialize(Index=i32, RANK=1, AXIS=0)
put_u32 = scatter_words.specialize(T=u32, Index=i32, RANK=1, AXIS=0, SELECTS=True)
copy_rows_u32 = scatter_words.specialize(T=u32, Index=i32, RANK=2, AXIS=0, SELECTS=True)


def scatter_into(
    op: str,
    result: ff.DeviceArray,
    axis: int,
    index: ff.DeviceArray,
    source: ff.DeviceArray,
    wraps: bool = False,
) -> None:
    """`index` has the source's shape, or else is a vector that selects along `axis`."""
    refuse_empty_axis(op, result.shape[axis], index)
    if not source.size:
        check_now(op, index, result.shape[axis], wraps)
        return
    spec_of, through, selects = ff.views.spec_of, ff.views.through, index.ndim == 1
    plan = addressing(
        op, scatter_words, spec_of(result), spec_of(source), spec_of(index), axis, selects, True
    )
    index, along = through(index, plan.entries), 0 if selects else plan.axis
    targets = with_extent(index.shape, along, result.shape[axis])
    is_sparse = math.prod(targets) > _SPARSE * index.size
    claims = (ff.empty if is_sparse else ff.zeros)(targets, i32, result.device)
    refusals, claim = ff.zeros(1, i32, result.device), specialized(claim_targets, RANK=index.ndim, AXIS=along)
    for clears in (True, False) if is_sparse else (False,):
        claim(index, claims, refusals, wraps, clears, threads=index.shape)
    source, result = through(source, plan.walked), through(result, plan.indexed)
    plan.kernel(source, index, claims, refusals, result, wraps, threads=plan.threads)


def output_like_x(call: ff.Operands, out_is_x: bool) -> ff.DeviceArray:
    """The op's result, holding the values of its first argument. With `out=x`, it may be `x` itself."""
    x, *others = call.arrays
    in_place = out_is_x and not any(other is not None and ff.views.overlaps(x, other) for other in others)
    result = call.output(x.shape, x.dtype, in_place)
    if not (in_place and ff.views.overlaps(result, x)):
        copy_into(result, x)
    return result


def repeated(op: str, name: str, value: Any, like: ff.DeviceArray, shape: Shape) -> ff.DeviceArray:
    """A number as a broadcast array of the type of `like`."""
    single = ff.empty((), like.dtype, like.device)
    fill(single, element(op, name, value, like.dtype))
    return ff.broadcast_to(single, shape)


def scatter_operands(
    op: str, x: Any, axis: Any, index: Any, src: Any, out: Any
) -> tuple[ff.Operands, int, ff.DeviceArray, ff.DeviceArray]:
    """The call, the axis, the index, and the part of the source that it covers."""
    call = ff.Operands(op, x=x, index=listed(index), src=None if is_number(src) else src, out=out)
    x, index, source = required(op, "x", call.arrays[0]), usable(op, "index", call.arrays[1]), call.arrays[2]
    axis = axis_of(op, axis, x.ndim)
    check_index_shape(op, index, "x", x, axis)
    if is_number(src):
        return call, axis, index, repeated(op, "src", src, x, index.shape)
    check_dtype(op, "src", source, (x.dtype,))
    if source.shape != index.shape:
        check_index_shape(op, index, "src", source)
        source = source[tuple(map(slice, index.shape))]
    return call, axis, index, source


def scatter(x: Any, axis: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """A copy of `x`. With three axes and `axis=1`, result[i, index[i, j, k], k] = src[i, j, k]."""
    call, axis, index, source = scatter_operands("scatter", x, axis, index, src, out)
    scatter_into("scatter", output_like_x(call, out is x), axis, index, source)
    return call.finish()


def index_copy(x: Any, axis: int, index: Any, src: Any, *, out: Any = None) -> Any:
    """A copy of `x`, with the slices of `src` along `axis` at the places that a vector names."""
    call, out_is_x = ff.Operands("index_copy", x=x, index=listed(index), src=src, out=out), out is x
    x, index = required("index_copy", "x", call.arrays[0]), usable("index_copy", "index", call.arrays[1])
    axis, source = axis_of("index_copy", axis, x.ndim), call.arrays[2]
    check_vector("index_copy", "index", index)
    check_array("index_copy", "src", source, x.dtype, with_extent(x.shape, axis, index.size))
    scatter_into("index_copy", output_like_x(call, out_is_x), axis, index, source)
    return call.finish()


def put(x: Any, indices: Any, values: Any, *, out: Any = None) -> Any:
    """A copy of `x`, changed as by `np.put`: indices are flat, and values repeat if they are too few."""
    call = ff.Operands(
        "put", x=x, indices=listed(indices), values=None if is_number(values) else values, out=out
    )
    x, out_is_x = required("put", "x", call.arrays[0]), out is x
    index, source = usable("put", "indices", call.arrays[1]).reshape(-1), call.arrays[2]
    if is_number(values):
        source = repeated("put", "values", values, x, index.shape)
    check_dtype("put", "values", source, (x.dtype,))
    if index.size and not source.size:
        raise ValueError("put: 'values' is empty, but 'indices' is not")
    source = source.reshape(-1)
    if source.size < index.size:
        source = ff.broadcast_to(source, (-(-index.size // source.size), source.size)).reshape(-1)
    scatter_into("put", output_like_x(call, out_is_x).reshape(-1), 0, index, source[: index.size], wraps=True)
    return call.finish()
