"""Joining arrays along an axis, and cutting one up."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fourfold import lang as ff

from ..arguments import check_array, check_dtype, integer
from . import copying
from .checks import axis_of, integers, required
from .interleaving import interleave
from .layouts import part, with_extent

__all__ = ["chunk", "concatenate", "split", "stack"]


def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, out: Any = None) -> Any:
    """Arrays of one type, end to end along `axis`. With None, they are flattened first."""
    call, pieces = _pieces("concatenate", arrays, out)
    if axis is None:
        pieces, axis = [piece.reshape(-1) for piece in pieces], 0
    shape = pieces[0].shape
    axis = axis_of("concatenate", axis, len(shape))
    for number, piece in enumerate(pieces):
        found = piece.shape
        if len(found) != len(shape) or with_extent(found, axis) != with_extent(shape, axis):
            raise ValueError(
                f"concatenate: 'arrays[{number}]' has shape {found}, not {shape} apart from axis {axis}"
            )
    return _join(call, pieces, axis)


def stack(arrays: Iterable[Any], axis: int = 0, *, out: Any = None) -> Any:
    """Arrays of one type and shape, along a new axis."""
    call, pieces = _pieces("stack", arrays, out)
    first = pieces[0]
    axis = axis_of("stack", axis, first.ndim + 1)
    for number, piece in enumerate(pieces):
        check_array("stack", f"arrays[{number}]", piece, first.dtype, first.shape)
    return _join(
        call, [piece.reshape((*first.shape[:axis], 1, *first.shape[axis:])) for piece in pieces], axis
    )


def _pieces(op: str, arrays: Any, out: Any) -> tuple[ff.Operands, list[ff.DeviceArray]]:
    if not isinstance(arrays, Iterable):
        raise TypeError(f"{op}: 'arrays' must be a sequence of arrays, not {type(arrays).__name__}")
    named = {f"arrays[{number}]": array for number, array in enumerate(arrays)}
    if not named:
        raise ValueError(f"{op}: 'arrays' must hold at least one array")
    call = ff.Operands(op, out=out, **named)
    allowed = (required(op, "arrays[0]", call.arrays[0]).dtype,)
    for name, piece in zip(named, call.arrays, strict=True):
        check_dtype(op, name, piece, allowed)
    return call, call.arrays


def _join(call: ff.Operands, pieces: Sequence[ff.DeviceArray], axis: int) -> Any:
    ends = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    result = call.output(with_extent(pieces[0].shape, axis, ends[-1]), pieces[0].dtype)
    if result.size <= copying.SMALL or not interleave(result, [each for each in pieces if each.size], axis):
        for piece, (start, stop) in zip(pieces, itertools.pairwise(ends), strict=True):
            copying.copy_into(part(result, axis, start, stop), piece)
    return call.finish()


def split(x: Any, size: int | Sequence[int], axis: int = 0) -> tuple[Any, ...]:
    """Views of `size` along `axis`, of which the last may be shorter; or a view for each of several sizes."""
    axis, extent = _axis_and_extent("split", x, axis)
    if isinstance(size, Iterable):
        sizes = integers("split", "size", size, 0)
        if sum(sizes) != extent:
            raise ValueError(f"split: the sizes must add up to {extent}, not {sum(sizes)}")
        return _cut(x, axis, sizes)
    step = integer("split", "size", size, 1 if extent else 0)
    return _cut(x, axis, [step] * -(-extent // step) if extent else [0])


def chunk(x: Any, count: int, axis: int = 0) -> tuple[Any, ...]:
    """`count` views along `axis`. Their lengths differ by one at most, and the longer ones come first."""
    axis, extent = _axis_and_extent("chunk", x, axis)
    size, longer = divmod(extent, count := integer("chunk", "count", count, 1))
    return _cut(x, axis, [size + 1] * longer + [size] * (count - longer))


def _axis_and_extent(op: str, x: Any, axis: Any) -> tuple[int, int]:
    if not hasattr(x, "shape"):
        raise TypeError(
            f"{op}: 'x' must be a device array, NumPy array or PyTorch tensor, not {type(x).__name__}"
        )
    axis = axis_of(op, axis, len(x.shape))
    return axis, x.shape[axis]


def _cut(x: Any, axis: int, sizes: Sequence[int]) -> tuple[Any, ...]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in ends)
