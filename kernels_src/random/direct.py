"""Distributions that turn each random word straight into a result."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32, u32, u64

from ..arguments import integer
from .calls import F32_MAX, INTEGERS, NUMBERS, Seed, Size, begin, parameter, seed_words, typed
from .philox import philox4x32, quad_for, threads_for_quads
from .variates import standard_exponential, store_quad
from .words import Wide, multiply_add, split

T = TypeVar("T")
R = TypeVar("R")


@ff.func
def exponentials(words: Any, loc: Any, scale: Any, SIGNED: Const[bool]) -> Any:
    values: Any = ()
    for low, high in words:
        factor = -scale if SIGNED and high >> 31 != 0 else scale
        rest = (low << 1, (high << 1) | (low >> 31)) if SIGNED else (low, high)
        values = (*values, loc + factor * standard_exponential(rest, type(scale)))
    return values


@ff.func
def trials(words: Any, p: Wide, is_certain: bool) -> Any:
    values: Any = ()
    for low, high in words:
        values = (*values, is_certain | (high < p[1]) | ((high == p[1]) & (low < p[0])))
    return values


@ff.kernel
def exponential_draws(out: Array[T], key0: u32, key1: u32, loc: R, scale: R, SIGNED: Const[bool]) -> None:
    """Exponential draws, or with a random sign Laplace's. Any number of threads gives the same result."""
    for quad in range(ff.global_id(), (len(out) + 3) // 4, ff.grid_size()):
        words = quad_for((key0, key1), quad, 0, 0, out.dtype is f64)
        store_quad(out, quad, exponentials(words, loc, scale, SIGNED))


@ff.kernel
def bernoulli_draws(out: Array[T], key0: u32, key1: u32, p0: u32, p1: u32, is_certain: bool) -> None:
    """1 with probability (p0 + 2^32 p1) / 2^64. Any number of threads gives the same result."""
    for quad in range(ff.global_id(), (len(out) + 3) // 4, ff.grid_size()):
        store_quad(out, quad, trials(quad_for((key0, key1), quad, 0, 0, True), (p0, p1), is_certain))


@ff.kernel
def randint_draws(
    out: Array[T], key0: u32, key1: u32, low0: u32, low1: u32, span0: u32, span1: u32, WIDE: Const[bool]
) -> None:
    """Integers from `low` to `low + span` inclusive. Launch a thread for each."""
    i = ff.global_id()
    bits = philox4x32((u32(i), u32(0), u32(0), u32(0)), (key0, key1))
    # low + floor((span + 1) bits / 2^128). With so many bits there is nothing worth rejecting.
    if WIDE:
        scaled = multiply_add(bits, (span0, span1), (*bits, low0, low1))
        out[i] = out.dtype(u64(scaled[4]) | (u64(scaled[5]) << 32))
    else:
        out[i] = out.dtype(multiply_add(bits, (span0,), (*bits, low0))[4])


exponential_f32 = exponential_draws.specialize(T=f32, R=f32, SIGNED=False)
laplace_f32 = exponential_draws.specialize(T=f32, R=f32, SIGNED=True)
bernoulli_f32 = bernoulli_draws.specialize(T=f32)
randint_i32 = randint_draws.specialize(T=i32, WIDE=False)


def _exponential(
    op: str, loc: Any, scale: Any, size: Size, seed: Seed, dtype: Any, device: Any, out: Any
) -> Any:
    loc, scale = parameter(op, "loc", loc, -F32_MAX, F32_MAX), parameter(op, "scale", scale, 0, F32_MAX)
    key = seed_words(op, "seed", seed, 2)
    call, result = begin(op, size, dtype, device, out)
    loc, scale = typed(result, loc), typed(result, scale)
    exponential_draws(result, *key, loc, scale, op == "laplace", threads=threads_for_quads(result))
    return call.finish()


def exponential(
    scale: float = 1.0,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Exponential draws whose mean is `scale`."""
    return _exponential("exponential", 0.0, scale, size, seed, dtype, device, out)


def laplace(
    loc: float = 0.0,
    scale: float = 1.0,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Draws whose density is proportional to `exp(-abs(x - loc) / scale)`."""
    return _exponential("laplace", loc, scale, size, seed, dtype, device, out)


def bernoulli(
    p: float = 0.5,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """1 with probability `p`, or else 0: as f32, unless `dtype` is another float, an integer or bool."""
    op = "bernoulli"
    p, key = parameter(op, "p", p, 0, 1), seed_words(op, "seed", seed, 2)
    call, result = begin(op, size, dtype, device, out, NUMBERS)
    threshold = split(int(math.ldexp(p, 64)), 2)
    bernoulli_draws(result, *key, *threshold, p == 1, threads=threads_for_quads(result))
    return call.finish()


def randint(
    low: int,
    high: int | None = None,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Uniform integers in [low, high), or with one bound in [0, low). They are i32 by default."""
    op = "randint"
    key = seed_words(op, "seed", seed, 2)
    call, result = begin(op, size, dtype, device, out, INTEGERS)
    limits = np.iinfo(result.dtype)
    if high is None:
        low, high = 0, integer(op, "low", low, 1, limits.max + 1)
    else:
        low = integer(op, "low", low, limits.min, limits.max)
        high = integer(op, "high", high, low + 1, limits.max + 1)
    bounds = *split(low, 2), *split(high - low - 1, 2)
    randint_draws(result, *key, *bounds, limits.bits == 64, threads=result.size)
    return call.finish()
