"""Uniform, exponential and normal numbers from random 64-bit words, in the type `T` that they are stored as.

Only f64 uses a word's low half. The f32 logarithm, root, sine and cosine are written out, as on these known
ranges they take a third of the builtins' instructions.
"""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32, f64, i32, u32

from .words import Wide

# Minimax fits. (log(1 + t) - t) / t^2, for 1 + t from sqrt(1/2) to sqrt(2), to a relative 3e-8 of the log:
_LOG = (-0.4999999, 0.3333395, -0.25001755, 0.19962068, -0.16570495, 0.14918002, -0.14307643, 0.087349124)
# sin(pi x / 2) / x and cos(pi x / 2), in x^2 up to 1, to 6e-9 and 6e-8:
_SINE = (1.5707964, -0.6459637, 0.07968968, -0.004673766, 0.00015148487)
_COSINE = (1.0, -1.2336988, 0.2536532, -0.020813964, 0.00085968815)
_LN2 = math.log(2)
# The bits of two floats: sqrt(1/2) and 2^-100.
_ROOT_HALF = 0x3F3504F3
_TINY = 27 << 23


@ff.func
def polynomial(x: Any, coefficients: Const[Any]) -> Any:
    """The constant term comes first."""
    total = type(x)(coefficients[-1])
    for k in ff.unroll(range(len(coefficients) - 2, -1, -1)):
        total = total * x + coefficients[k]
    return total


@ff.func
def uniform(word: Wide, T: Const[Any]) -> Any:
    """In [0, 1): as many of the top bits as `T` holds, so it is exact and can't round up to 1."""
    if T is f64:
        return (f64(word[1]) * 2.0**21 + f64(word[0] >> 11)) * 2.0**-53
    bits = 11 if T is f16 else 8 if T is bf16 else 24
    return f32(i32(word[1] >> (32 - bits))) * 2.0**-bits


@ff.func
def open_uniform(word: Wide, T: Const[Any]) -> Any:
    """The middle of the word's share of (0, 1), rounded. Small values keep all their bits."""
    if T is f64:
        return (f64(word[1]) + (f64(word[0]) + 0.5) * 2.0**-32) * 2.0**-32
    return (f32(word[1]) + 0.5) * 2.0**-32


@ff.func
def split_log(x: f32) -> tuple[i32, f32]:
    """n * 2^23 and t such that x = 2^n (1 + t), with 1 + t from sqrt(1/2) to sqrt(2)."""
    exponent = (ff.bitcast(x, i32) - _ROOT_HALF) & -(2**23)
    return exponent, ff.bitcast(ff.bitcast(x, i32) - exponent, f32) - 1.0


@ff.func
def minus_log(exponent: i32, t: f32) -> f32:
    """Of what `split_log` gave."""
    return f32(exponent) * (-_LN2 * 2.0**-23) - (t + t * t * f32(polynomial(t, _LOG)))


@ff.func
def standard_exponential(word: Wide, T: Const[Any]) -> Any:
    """-log(1 - u), from all of the word at both ends. It is never 0 or infinite."""
    u, complement = open_uniform(word, T), open_uniform((~word[0], ~word[1]), T)
    if T is f64:
        return -ff.log1p(-u) if u < 0.5 else -ff.log(complement)
    exponent, t = split_log(complement)
    return minus_log(exponent, -u if exponent == 0 else t)


@ff.func
def on_circle(half_square: Any, word: Wide, T: Const[Any]) -> Any:
    """The point at the angle `2 pi uniform(word)`, whose distance from 0 is `sqrt(2 half_square)`."""
    square = 2.0 * half_square
    if T is f64:
        angle = 2.0 * math.pi * uniform(word, T)
        return ff.sqrt(square) * ff.cos(angle), ff.sqrt(square) * ff.sin(angle)
    radius = square * ff.rsqrt(ff.bitcast(max(ff.bitcast(square, i32), _TINY), f32))
    # In quarter turns from the nearer end of the x axis. At the far end, the radius changes its sign.
    doubled = word[1] << 1
    x = f32(i32(doubled & 0xFFFFFE00)) * 2.0**-31
    radius = ff.bitcast(ff.bitcast(radius, u32) ^ ((word[1] ^ doubled) & 0x80000000), f32)
    return radius * polynomial(x * x, _COSINE), radius * x * polynomial(x * x, _SINE)


@ff.func
def box_muller(first: Wide, second: Wide, T: Const[Any]) -> Any:
    """Two standard normals."""
    if T is f64:
        return on_circle(-ff.log(1.0 - uniform(first, T)), second, T)
    exponent, t = split_log(1.0 - uniform(first, f32))
    return on_circle(minus_log(exponent, t), second, f32)


@ff.func
def store_quad(out: Array[Any], quad: i32, values: Any) -> None:
    """Elements `4 quad` to `4 quad + 3`, as one vector if all of them exist."""
    if 4 * quad + 3 < len(out):
        for k in ff.unroll(range(4)):
            out[4 * quad + k] = values[k]
    else:
        for k in ff.unroll(range(3)):
            if 4 * quad + k < len(out):
                out[4 * quad + k] = values[k]


@ff.func
def store_draws(out: Array[Any], quad: i32, words: Any, NORMAL: Const[bool]) -> None:
    """Four words as standard normals, or else as uniforms."""
    a, b, c, d = words
    T = out.dtype
    if NORMAL:
        store_quad(out, quad, (*box_muller(a, b, T), *box_muller(c, d, T)))
    else:
        store_quad(out, quad, (uniform(a, T), uniform(b, T), uniform(c, T), uniform(d, T)))
