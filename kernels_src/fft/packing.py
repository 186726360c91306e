"""How a signal lies in an array: the ways to read and write one, and the packing of real ones.

A signal runs along axis 1. Its `place` is its row, or its row and its index on axis 2. A real signal of even
length is transformed as half as many complex numbers, whose spectrum is called packed.
"""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .roots import conjugate, root, times, turned


@ff.func
def read_plain(x: Any, place: Any, position: int) -> Any:
    if x.dtype is ff.vec2:
        return x[(place[0], position, *place[1:])]
    return ff.vec2(f32(x[(place[0], position, *place[1:])]), 0.0)


@ff.func
def read_pair(x: Any, place: Any, position: int) -> Any:
    even = f32(x[(place[0], 2 * position, *place[1:])])
    return ff.vec2(even, f32(x[(place[0], 2 * position + 1, *place[1:])]))


@ff.func
def read_mirrored(x: Any, place: Any, position: int) -> Any:
    """The whole spectrum of a real signal of odd length, from its first half."""
    bins = x.shape[1]
    value = read_plain(x, place, position if position < bins else 2 * bins - 1 - position)
    return ff.vec2(value.x, 0.0 if position == 0 else value.y if position < bins else -value.y)


@ff.func
def read_packed(x: Any, place: Any, position: int) -> Any:
    """Twice the packed spectrum of a real signal of even length, from the first half of its spectrum."""
    half = x.shape[1] - 1
    low, high = read_plain(x, place, position), read_plain(x, place, half - position)
    # The first and last bins of a real signal are real.
    low.y, high.y = 0.0 if position == 0 else low.y, 0.0 if position == 0 else -high.y
    return low + high - turned(times(low - high, conjugate(root(position, 2 * half))))


@ff.func
def write_plain(out: Any, place: Any, position: int, value: Any) -> None:
    out[(place[0], position, *place[1:])] = value if out.dtype is ff.vec2 else value.x


@ff.func
def write_pair(out: Any, place: Any, position: int, value: Any) -> None:
    out[(place[0], 2 * position, *place[1:])] = value.x
    out[(place[0], 2 * position + 1, *place[1:])] = value.y


@ff.func
def write_unpacked(out: Any, place: Any, k: int, half: int, low: Any, high: Any, scale: float) -> None:
    """Bins `k` and `half - k` of a real signal's spectrum, from those of its packed spectrum."""
    even = (low + conjugate(high)) * (0.5 * scale)
    odd = times(turned(low - conjugate(high)) * (0.5 * scale), root(k, 2 * half))
    write_plain(out, place, k, even + odd)
    if 2 * k != half:
        write_plain(out, place, half - k, conjugate(even - odd))


@ff.kernel
def unpack_spectrum(packed: Array[ff.vec2], out: Array[ff.vec2], scale: f32, COLUMNS: Const[bool]) -> None:
    """The bins of real signals, from their packed spectra of length n. Launch (rows, n // 2 + 1) threads."""
    half, k = packed.shape[1], ff.global_id(1)
    place: Any = (ff.global_id(0), ff.global_id(2)) if COLUMNS else (ff.global_id(0),)
    low, high = read_plain(packed, place, k), read_plain(packed, place, half - k if k else 0)
    write_unpacked(out, place, k, half, low, high, scale)


unpack_spectrum_rows = unpack_spectrum.specialize(COLUMNS=False)
