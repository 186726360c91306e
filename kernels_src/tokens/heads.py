"""Between packed rows, with every head side by side, and a matrix for each head."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import integer
from ..shapes.checks import required
from ..shapes.copying import copy_into

__all__ = ["merge_heads", "split_heads"]


def _sizes(op: str, batch: int, seq_len: int, num_heads: int) -> tuple[int, int, int]:
    return (
        integer(op, "batch", batch, 0),
        integer(op, "seq_len", seq_len, 0),
        integer(op, "num_heads", num_heads, 1),
    )


def split_heads(x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None) -> Any:
    """From (batch * seq_len, num_heads * size) to (batch * num_heads, seq_len, size)."""
    op = "split_heads"
    call = ff.Operands(op, x=x, out=out)
    x = required(op, "x", call.arrays[0])
    batch, length, heads = _sizes(op, batch, seq_len, num_heads)
    if x.ndim != 2 or x.shape[0] != batch * length or x.shape[1] % heads:
        raise ValueError(f"{op}: 'x' must have shape ({batch * length}, {heads} * size), not {x.shape}")
    size = x.shape[1] // heads
    result = call.output((batch * heads, length, size), x.dtype)
    by_head = x.reshape(batch, length, heads, size).transpose(0, 2, 1, 3)
    copy_into(result.reshape(by_head.shape), by_head)
    return call.finish()


def merge_heads(x: Any, batch: int, seq_len: int, num_heads: int, *, out: Any = None) -> Any:
    """The inverse of `split_heads`. Each is the other's gradient."""
    op = "merge_heads"
    call = ff.Operands(op, x=x, out=out)
    x = required(op, "x", call.arrays[0])
    batch, length, heads = _sizes(op, batch, seq_len, num_heads)
    if x.shape[:-1] != (batch * heads, length):
        raise ValueError(f"{op}: 'x' must have shape ({batch * heads}, {length}, size), not {x.shape}")
    size = x.shape[2]
    result = call.output((batch * length, heads * size), x.dtype)
    by_token = x.reshape(batch, heads, length, size).transpose(0, 2, 1, 3)
    copy_into(result.reshape(by_token.shape), by_token)
    return call.finish()
