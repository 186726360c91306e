"""Rotary position embedding.

A float angle would lose a bit for each doubling of the position. So frequencies are fractions of a turn in 64
bits, whose product with a position drops the whole turns exactly.
"""

from __future__ import annotations

import decimal
import functools
import math
import numbers
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32, u32

from ..arguments import FLOATS, check_array, integer, real, row_length
from ..random.variates import polynomial
from .runs import load_run, run_for, store_run

__all__ = ["rope", "rope_backward"]

T = TypeVar("T")
_TAU = decimal.Decimal("6.283185307179586476925286766559005768394")
_RADIANS = math.tau / 2**32
# Taylor series in the angle's square, good to f32 within an eighth of a turn.
_SINE, _COSINE = (tuple((-1) ** k / math.factorial(2 * k + odd) for k in range(5)) for odd in (1, 0))
_LAST_POSITION = 2**31 - 1


@ff.func
def cosine_and_sine(position: i32, high: u32, low: u32, WIDE: Const[bool]) -> Any:
    """Of `position * (high + low / 2^32) / 2^32` turns."""
    phase = u32(position) * high + ff.mulhi(u32(position), low) - (low if position < 0 else 0)
    quarter = (phase + 2**29) >> 30
    rest = i32(phase << 2) >> 2
    if WIDE:
        angle = (f64(rest) + f64(u32(position) * low) * 2.0**-32) * _RADIANS
        cosine, sine = ff.cos(angle), ff.sin(angle)
    else:
        angle = f32(rest) * _RADIANS
        cosine, sine = polynomial(angle * angle, _COSINE), angle * polynomial(angle * angle, _SINE)
    is_odd, opposite = (quarter & 1) == 1, -sine
    sign = -1.0 if quarter >= 2 else 1.0
    return sign * (opposite if is_odd else cosine), sign * (cosine if is_odd else sine)


@ff.kernel
def rotate_pairs(
    x: Array[T],
    turns: Array[u32],
    out: Array[T],
    offset: i32,
    length: i32,
    direction: i32,
    HEADS: Const[int],
    RUN: Const[int],
) -> None:
    """Rotates (x[t, h, 0, i], x[t, h, 1, i]) by `direction * (t % length + offset)` times frequency `i`.

    That is `(turns[0, i] + turns[1, i] / 2^32) / 2^32` turns.
    Launch (rows, heads / HEADS, pairs / RUN) threads.
    """
    row, head, first = ff.global_id(0), ff.global_id(1) * HEADS, ff.global_id(2) * RUN
    halves: Any = ()
    for h in ff.unroll(range(2 * HEADS)):
        halves = (*halves, load_run(x, (row, head + h // 2, h % 2), first, RUN))
    high, low = load_run(turns, (0,), first, RUN), load_run(turns, (1,), first, RUN)
    position = direction * (i32(u32(row) % u32(length)) + offset)
    angles: Any = ()
    for k in ff.unroll(range(RUN)):
        angles = (*angles, cosine_and_sine(position, high[k], low[k], x.dtype is f64))
    for h in ff.unroll(range(HEADS)):
        u, v = halves[2 * h], halves[2 * h + 1]
        new_u: Any = ()
        new_v: Any = ()
        for k in ff.unroll(range(RUN)):
            cosine, sine = angles[k]
            new_u = (*new_u, u[k] * cosine - v[k] * sine)
            new_v = (*new_v, u[k] * sine + v[k] * cosine)
        store_run(out, (row, head + h, 0), first, new_u)
        store_run(out, (row, head + h, 1), first, new_v)


rope_f32 = rotate_pairs.specialize(T=f32, HEADS=1, RUN=1)


# Never evicted, as a PyTorch graph holds the address and not the array.
@functools.cache
def _turns(device: Any, pairs: int, theta_base: float) -> ff.DeviceArray:
    with decimal.localcontext(decimal.Context(prec=40)):
        ratio = decimal.Decimal(theta_base) ** (decimal.Decimal(-1) / pairs)
        fractions = [round(ratio**i / _TAU * 2**64) for i in range(pairs)]
    words = [[(each >> shift) % 2**32 for each in fractions] for shift in (32, 0)]
    with ff.recording(None):
        return ff.asarray(np.array(words, np.uint32), device=device)


def _rotate(
    op: str, name: str, call: ff.Operands, heads: int, head_dim: int, base: float, offset: Any, direction: int
) -> Any:
    x = call.arrays[0]
    heads, head_dim = integer(op, "num_heads", heads, 1), integer(op, "head_dim", head_dim, 2)
    if head_dim % 2:
        raise ValueError(f"{op}: 'head_dim' must be even, not {head_dim}")
    if row_length(op, name, x, FLOATS) != heads * head_dim or x.ndim < 2:
        raise ValueError(f"{op}: '{name}' must have shape (..., tokens, {heads * head_dim}), not {x.shape}")
    if isinstance(base, ff.Scalar) or not 0.0 < (base := real(op, "theta_base", base)) < math.inf:
        raise ValueError(f"{op}: 'theta_base' must be a finite number above 0, not {base!r}")
    length, pairs = x.shape[-2], head_dim // 2
    if not (isinstance(offset, ff.Scalar) and isinstance(offset, numbers.Integral)):
        offset = integer(op, "position_offset", offset, -_LAST_POSITION, _LAST_POSITION - max(length - 1, 0))
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        rows, run = x.size // (heads * head_dim), run_for(pairs, x.dtype)
        source, target = x.reshape(rows, heads, 2, pairs), result.reshape(rows, heads, 2, pairs)
        turns = _turns(call.device, pairs, base)
        # 16-bit pairs arrive about as fast as their sines can be worked out, so two heads share those.
        sharing = math.gcd(heads, 2) if x.dtype.itemsize == 2 else 1
        threads = rows, heads // sharing, pairs // run
        rotate_pairs(source, turns, target, offset, length, direction, sharing, run, threads=threads)
    return call.finish()


def rope(
    x: Any,
    num_heads: int,
    head_dim: int,
    theta_base: float = 10000.0,
    position_offset: int = 0,
    *,
    out: Any = None,
) -> Any:
    """Rotates elements `i` and `i + head_dim / 2` of each head of `x` (..., tokens, num_heads * head_dim).

    The angle is `(token + position_offset) * theta_base ** (-2 * i / head_dim)`.
    """
    call = ff.Operands("rope", x=x, out=out)
    return _rotate("rope", "x", call, num_heads, head_dim, theta_base, position_offset, 1)


def rope_backward(
    dy: Any,
    x: Any,
    num_heads: int,
    head_dim: int,
    theta_base: float = 10000.0,
    position_offset: int = 0,
    *,
    out: Any = None,
) -> Any:
    """`dy`, rotated back. `x` is not read, and may be None."""
    op = "rope_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    if x is not None:
        check_array(op, "dy", dy, x.dtype, x.shape)
    return _rotate(op, "dy", call, num_heads, head_dim, theta_base, position_offset, -1)
