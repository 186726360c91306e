"""Poisson and binomial draws. The first is the second with no limit on the trials, so they share a sampler.

A mean is kept as a whole number and a fraction, and all float arithmetic is on distances from it. So f32
serves for means up to 2^31.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from ..arguments import integer
from .calls import INDICES, Seed, Size, begin, parameter, seed_words
from .philox import quad_for
from .variates import open_uniform, polynomial, standard_exponential
from .words import Wide

MAX_TRIALS = 2**31 - 1
_MAX_RATE = 2e9
# Below this mean, events are counted one by one.
_FEW = 10
# Counting gets to four times this less often than once in 10^29.
_COUNTING_BLOCKS = 16
# Over two thirds succeed, so all of them fail less often than once in 10^30.
_ATTEMPTS = 64
# Over 200 standard deviations. It keeps a candidate within i32.
_FARTHEST = 1e7
# log(k!) less Stirling's formula: its series in 1/k^2, after a factor of 1/k, and its values at 1 and 2.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_STIRLING_1, _STIRLING_2 = (
    math.lgamma(k + 1) - (k + 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2 for k in (1, 2)
)
# (atanh(v) - v) / v^3, in v^2
_ATANH_TAIL = tuple(1 / n for n in range(3, 15, 2))


class Law(NamedTuple):
    """Up to `trials` events, each with a chance `p` of at most a half. Their mean is `whole + fraction`."""

    trials: i32
    p: f32
    whole: i32
    fraction: f32


@ff.func
def log_poisson(k: i32, mean: f32, excess: f32) -> f32:
    """The log of a Poisson probability, in Loader's saddle-point form (2000). `excess` is `k - mean`."""
    if k == 0:
        return -mean
    count = f32(k)
    v = excess / (count + mean)
    if abs(v) < 0.25:
        deviance = excess * v + 2.0 * count * v * v * v * polynomial(v * v, _ATANH_TAIL)
    else:
        deviance = count * ff.log(count / mean) - excess
    inverse = 1.0 / count
    series = inverse * f32(polynomial(inverse * inverse, _STIRLING))
    stirling = _STIRLING_1 if k == 1 else _STIRLING_2 if k == 2 else series
    return -(f32(deviance) + stirling + 0.5 * ff.log(2.0 * math.pi * count))


@ff.func
def log_probability(law: Law, k: i32, POISSON: Const[bool]) -> f32:
    excess = f32(k - law.whole) - law.fraction
    total = log_poisson(k, f32(law.whole) + law.fraction, excess)
    if not POISSON:
        # Successes and failures are two Poisson counts, given their sum.
        total += log_poisson(law.trials - k, f32(law.trials - law.whole) - law.fraction, -excess)
        total -= log_poisson(law.trials, f32(law.trials), 0.0)
    return total


@ff.func
def propose(law: Law, position: u32, dither: u32) -> tuple[i32, f32]:
    """A candidate, or -1, and a bound on its probability: the hat of Hörmann's BTRS (1993).

    In a wide distribution, f32 can't give neighbouring integers fair shares of `position`. So that picks a
    cell of under 1/256 of a deviation, and `dither` an integer in it. The hat is raised to cover whole cells.
    """
    deviation = ff.sqrt((f32(law.whole) + law.fraction) * (1.0 - law.p))
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b - 0.0873 + 0.01 * law.p
    edge = open_uniform((u32(0), position & 0x7FFFFFFF), f32)
    distance = min((2.0 * a / edge + b) * (0.5 - edge), _FARTHEST)
    offset = (-distance if position >> 31 != 0 else distance) + (law.fraction + 0.5)
    cell_bits = max(0, 23 - ff.clz(i32(deviation)))
    k = law.whole + (
        (math.floor(offset / f32(1 << cell_bits)) << cell_bits) | i32(dither >> u32(32 - cell_bits))
    )
    return k if k <= law.trials else -1, (1.16 + 2.1 / b) / (a / (edge * edge) + b)


@ff.func
def count_events(law: Law, key: Wide, index: i32, stream: i32, POISSON: Const[bool]) -> i32:
    """Adds up waiting times. A binomial's grow as its trials are used up."""
    left = f32(law.whole) + law.fraction if POISSON else -ff.log1p(-law.p)
    count = 0
    for block in range(_COUNTING_BLOCKS):
        for word in quad_for(key, index, block, stream, False):
            wait = standard_exponential(word, f32)
            left -= wait if POISSON else wait / f32(max(law.trials - count, 1))
            count += i32(left > 0.0 and count < law.trials)
        if left <= 0.0:
            break
    return count


@ff.func
def draw_count(law: Law, key: Wide, index: i32, stream: i32, POISSON: Const[bool]) -> i32:
    if law.whole < _FEW:
        return count_events(law, key, index, stream, POISSON)
    for attempt in range(_ATTEMPTS):
        words = quad_for(key, index, attempt, stream, False)
        k, bound = propose(law, words[0][1], words[1][1])
        if k >= 0 and ff.log(bound * open_uniform(words[2], f32)) <= log_probability(law, k, POISSON):
            return k
    return law.whole


@ff.kernel
def poisson_i32(out: Array[i32], key0: u32, key1: u32, whole: i32, fraction: f32) -> None:
    """The mean is `whole + fraction`. Launch a thread for each element."""
    i = ff.global_id()
    out[i] = draw_count(Law(MAX_TRIALS, 0.0, whole, fraction), (key0, key1), i, 0, True)


@ff.kernel
def binomial_i32(
    out: Array[i32], key0: u32, key1: u32, trials: i32, p: f32, whole: i32, fraction: f32, failures: bool
) -> None:
    """`p` is at most a half, and `trials * p` is `whole + fraction`. Launch a thread for each element."""
    i = ff.global_id()
    count = draw_count(Law(trials, p, whole, fraction), (key0, key1), i, 0, False)
    out[i] = trials - count if failures else count


def poisson(
    lam: float = 1.0, size: Size = None, seed: Seed = None, *, device: Any = None, out: Any = None
) -> Any:
    """Poisson counts with mean `lam`, as i32."""
    op = "poisson"
    lam, key = parameter(op, "lam", lam, 0, _MAX_RATE), seed_words(op, "seed", seed, 2)
    call, result = begin(op, size, None, device, out, INDICES)
    poisson_i32(result, *key, int(lam), lam % 1, threads=result.size)
    return call.finish()


def binomial(
    n: int, p: float, size: Size = None, seed: Seed = None, *, device: Any = None, out: Any = None
) -> Any:
    """The successes in `n` trials that each have the chance `p`, as i32."""
    op = "binomial"
    n, p = integer(op, "n", n, 0, MAX_TRIALS), parameter(op, "p", p, 0, 1)
    key, rarer = seed_words(op, "seed", seed, 2), min(p, 1 - p)
    call, result = begin(op, size, None, device, out, INDICES)
    binomial_i32(result, *key, n, rarer, int(n * rarer), n * rarer % 1, p > 0.5, threads=result.size)
    return call.finish()
