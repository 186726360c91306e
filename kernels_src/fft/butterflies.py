"""Short transforms in a thread's registers. Each works in place, on row `turn` of a local array."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

from .roots import root, root_near_one, times, turned

# Each radix as two factors that `prime_butterfly` takes.
FACTORS = {radix: (radix, 1) for radix in (1, 2, 3, 4, 5, 7, 11, 13)}
FACTORS |= {6: (2, 3), 8: (4, 2), 9: (3, 3), 10: (2, 5), 12: (4, 3), 14: (2, 7), 15: (3, 5), 16: (4, 4)}


@ff.func
def prime_butterfly(v: Any, turn: int, FIRST: Const[int], STEP: Const[int], SIZE: Const[int]) -> None:
    """The transform of `SIZE` values that are `STEP` apart. `SIZE` is odd, 2 or 4."""
    if SIZE == 2:
        a, b = v[turn, FIRST], v[turn, FIRST + STEP]
        v[turn, FIRST] = a + b
        v[turn, FIRST + STEP] = a - b
    elif SIZE == 4:
        even_sum = v[turn, FIRST] + v[turn, FIRST + 2 * STEP]
        even_gap = v[turn, FIRST] - v[turn, FIRST + 2 * STEP]
        odd_sum = v[turn, FIRST + STEP] + v[turn, FIRST + 3 * STEP]
        odd_gap = v[turn, FIRST + STEP] - v[turn, FIRST + 3 * STEP]
        v[turn, FIRST] = even_sum + odd_sum
        v[turn, FIRST + STEP] = ff.vec2(even_gap.x + odd_gap.y, even_gap.y - odd_gap.x)
        v[turn, FIRST + 2 * STEP] = even_sum - odd_sum
        v[turn, FIRST + 3 * STEP] = ff.vec2(even_gap.x - odd_gap.y, even_gap.y + odd_gap.x)
    elif SIZE > 1:
        odd_butterfly(v, turn, FIRST, STEP, SIZE)


@ff.func
def odd_butterfly(v: Any, turn: int, FIRST: Const[int], STEP: Const[int], SIZE: Const[int]) -> None:
    """Values at m and -m meet the same cosines and opposite sines, which halves the products twice."""
    zeroth = v[turn, FIRST]
    sums: Any = ()
    gaps: Any = ()
    for m in ff.unroll(range(1, SIZE // 2 + 1)):
        a, b = v[turn, FIRST + m * STEP], v[turn, FIRST + (SIZE - m) * STEP]
        sums, gaps = (*sums, a + b), (*gaps, a - b)
    v[turn, FIRST] = zeroth + sum(sums)
    for q in ff.unroll(range(1, SIZE // 2 + 1)):
        even = zeroth + sums[0] * math.cos(math.tau * q / SIZE)
        odd = gaps[0] * math.sin(math.tau * q / SIZE)
        for m in ff.unroll(range(2, SIZE // 2 + 1)):
            even += sums[m - 1] * math.cos(math.tau * q * m / SIZE)
            odd += gaps[m - 1] * math.sin(math.tau * q * m / SIZE)
        v[turn, FIRST + q * STEP] = ff.vec2(even.x + odd.y, even.y - odd.x)
        v[turn, FIRST + (SIZE - q) * STEP] = ff.vec2(even.x - odd.y, even.y + odd.x)


@ff.func
def rotated(a: Any, PHASE: Const[int], PERIOD: Const[int]) -> Any:
    """`a` times exp(-2 pi i PHASE / PERIOD)."""
    if 4 * PHASE == PERIOD:
        return turned(a)
    if 2 * PHASE == PERIOD:
        return -a
    cosine, sine = math.cos(math.tau * PHASE / PERIOD), math.sin(math.tau * PHASE / PERIOD)
    return ff.vec2(a.x * cosine + a.y * sine, a.y * cosine - a.x * sine)


@ff.func
def butterfly(v: Any, turn: int, RADIX: Const[int]) -> None:
    """The transform of `RADIX` values. `result` finds each frequency afterwards."""
    outer, inner = FACTORS[RADIX][0], FACTORS[RADIX][1]
    for b in ff.unroll(range(inner)):
        prime_butterfly(v, turn, b, inner, outer)
        for p in ff.unroll(range(1, outer if b else 0)):
            v[turn, p * inner + b] = rotated(v[turn, p * inner + b], p * b, RADIX)
    for p in ff.unroll(range(outer)):
        prime_butterfly(v, turn, p * inner, 1, inner)


@ff.func
def result(v: Any, turn: int, frequency: int, RADIX: Const[int]) -> Any:
    return v[turn, frequency % FACTORS[RADIX][0] * FACTORS[RADIX][1] + frequency // FACTORS[RADIX][0]]


@ff.func
def twiddle(v: Any, turn: int, phase: int, period: int, RADIX: Const[int]) -> None:
    """Multiply value m by exp(-2 pi i m phase / period), where `phase` is below `period / RADIX`.

    Only powers of two are evaluated, and the rest are their products. Squaring would double the error.
    """
    powers = ff.local(ff.vec2, RADIX)
    for m in ff.unroll(range(1, RADIX)):
        if m & (m - 1):
            powers[m] = times(powers[m & (m - 1)], powers[m & -m])
        elif 8 * m <= RADIX:
            powers[m] = root_near_one(m * phase, period)
        else:
            powers[m] = root(m * phase, period)
        v[turn, m] = times(v[turn, m], powers[m])
