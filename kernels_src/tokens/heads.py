"""Between packed rows, with every head side by side, and a matrix for each head."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, integer
from ..shapes.checks import required
from ..shapes.copying import copy_into

__all__ = ["merge_heads", "merge_heads_backward", "split_heads", "split_heads_backward"]

_Shape = tuple[int, ...]


def _sizes(op: str, batch: int, seq_len: int, num_heads: int) -> tuple[int, int, int]:
    return (
        integer(op, "batch", batch, 0),
        integer(op, "seq_len", seq_len, 0),
        integer(op, "num_heads", num_heads, 1),
    )


def _split_shapes(op: str, x: Any, batch: int, seq_len: int, num_heads: int) -> tuple[_Shape, _Shape]:
    """The shape of `x` as four axes, and that of the result."""
    x = required(op, "x", x)
    batch, length, heads = _sizes(op, batch, seq_len, num_heads)
    if x.ndim != 2 or x.shape[0] != batch * length or x.shape[1] % heads:
        raise ValueError(f"{op}: 'x' must have shape ({batch * length}, {heads} * size), not {x.shape}")
    size = x.shape[1] // heads
    return (batch, length, heads, size), (batch * heads, length, size)


def _merge_shapes(op: str, x: Any, batch: int, seq_len: int, num_heads: int) -> tuple[_Shape, _Shape]:
    x = required(op, "x", x)
    batch, length, heads = _sizes(op, batch, seq_len, num_heads)
    if x.shape[:-1] != (batch * heads, length):
        raise ValueError(f"{op}: 'x' must have shape ({batch * heads}, {length}, size), not {x.shape}")
    size = x.shape[2]
    return (batch, heads, length, size), (batch * length, heads * size)


def _swap(call: ff.Operands, axes: _Shape, shape: _Shape) -> Any:
    """The call's first array, seen as four `axes`, with the middle two swapped."""
    swapped = call.arrays[0].reshape(axes).transpose(0, 2, 1, 3)
    copy_into(call.output(shape, swapped.dtype).reshape(swapped.shape), swapped)
    return call.finish()


def _swap_back(op: str, call: ff.Operands, axes: _Shape, shape: _Shape) -> Any:
    dy, x = call.arrays
    check_dtype(op, "x", x, FLOATS)
    check_array(op, "dy", dy, x.dtype, shape)
    return _swap(call, (axes[0], axes[2], axes[1], axes[3]), x.shape)


def split_heads(x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None) -> Any:
    """From (batch * seq_len, num_heads * size) to (batch * num_heads, seq_len, size)."""
    call = ff.Operands("split_heads", x=x, out=out)
    return _swap(call, *_split_shapes("split_heads", call.arrays[0], batch, seq_len, num_heads))


def merge_heads(x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None) -> Any:
    """The inverse of `split_heads`."""
    call = ff.Operands("merge_heads", x=x, out=out)
    return _swap(call, *_merge_shapes("merge_heads", call.arrays[0], batch, seq_len, num_heads))


def split_heads_backward(
    dy: Any, x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None
) -> Any:
    """`merge_heads` of `dy`."""
    op = "split_heads_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    return _swap_back(op, call, *_split_shapes(op, call.arrays[1], batch, seq_len, num_heads))


def merge_heads_backward(
    dy: Any, x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None
) -> Any:
    """`split_heads` of `dy`."""
    op = "merge_heads_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    return _swap_back(op, call, *_merge_shapes(op, call.arrays[1], batch, seq_len, num_heads))
