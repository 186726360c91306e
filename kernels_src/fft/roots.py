"""Complex products, and roots of unity whose phases are reduced exactly, in integers."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import f32, i32, u32


@ff.func
def times(a: Any, b: Any) -> Any:
    return ff.vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


@ff.func
def conjugate(a: Any) -> Any:
    return ff.vec2(a.x, -a.y)


@ff.func
def turned(a: Any) -> Any:
    """`a` times -i."""
    return ff.vec2(a.y, -a.x)


@ff.func
def quarter_sine(r: f32) -> f32:
    """sin(r pi / 2), for r from -0.5 to 0.5. The slope is split, as f32 holds pi / 2 poorly."""
    z = r * r
    return ff.fma(r, 1.5, r * (0.07079631 + z * (-0.645963 + z * (0.07967661 + z * -0.004593811))))


@ff.func
def quarter_cosine(r: f32) -> f32:
    z = r * r
    return 1.0 + z * (-1.2337005 + z * (0.25366926 + z * (-0.020860355 + z * 0.00090415403)))


@ff.func
def root_near_one(phase: int, period: int) -> Any:
    """exp(-2 pi i phase / period), for a phase of at most an eighth of the period."""
    r = f32(phase) * (-4.0 * (1.0 / f32(period)))
    return ff.vec2(quarter_cosine(r), quarter_sine(r))


@ff.func
def root(phase: int, period: int) -> Any:
    """exp(-2 pi i phase / period), for a phase from 0 to the period."""
    step = 1.0 / f32(period)
    # Adding 2^23 rounds to an integer, and leaves it in the low bits.
    quadrant = ff.bitcast(f32(phase) * (4.0 * step) + 2.0**23, u32) & 7
    # Both products may wrap, but their difference fits.
    r = f32(i32(quadrant * u32(period) - 4 * u32(phase))) * step
    cosine, sine = quarter_cosine(r), quarter_sine(r)
    x, y = cosine if quadrant & 1 == 0 else sine, sine if quadrant & 1 == 0 else cosine
    return ff.vec2(x if quadrant & 2 == 0 else -x, y if (quadrant + 1) & 2 == 0 else -y)
