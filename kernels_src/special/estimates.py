"""Ways to evaluate a hypergeometric function, each of which estimates its own rounding error.

Each serves F(a, b; c; z), and with `None` as b, the confluent F(a; c; z).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fourfold import lang as ff

from .numerics import Real, by_width, epsilon, fenced, least_normal

# For f32 and f64. More would gather too much error to be accepted.
_MAX_TERMS = 1024, 4096
_MAX_STEPS = 512, 4096
_MAX_TAYLOR_TERMS = 48
_MAX_RETREATS = 12
# Past this, or its reciprocal, a size moves into the logarithm. The squares of errors must fit too.
_LARGE = 2.0**20


class Estimate(NamedTuple):
    """F, z F' and the error of F in epsilons, all over exp(log_scale). A failure's error is infinite."""

    value: Real
    slope: Real
    error: Real
    log_scale: Real


class Sum(NamedTuple):
    """A parameter as two terms. One that is nearly an integer must not be rounded to it."""

    large: Real
    small: Real


class _Track(NamedTuple):
    """Two numbers that follow a linear recurrence, and the covariance of their errors, in epsilons."""

    first: Real
    second: Real
    first_variance: Real
    covariance: Real
    second_variance: Real
    log_scale: Real


@ff.func
def exactly(a: Real) -> Sum:
    return Sum(a, type(a)(0.0))


@ff.func
def difference(a: Real, b: Real) -> Sum:
    return Sum(a, -b) if abs(a) > abs(b) else Sum(-b, a)


@ff.func
def plus(a: Sum, n: Real) -> Real:
    """For a whole n. Where the result is small, it is exact."""
    return fenced(a.large + n) + a.small


@ff.func
def terminates(a: Sum) -> Any:
    """Whether a is 0, -1, -2, ..."""
    whole = ff.round(a.large + a.small)
    return whole <= 0.0 and plus(a, -whole) == 0.0


@ff.func
def failure(z: Real) -> Estimate:
    zero = type(z)(0.0)
    return Estimate(zero, zero, type(z)(math.inf), zero)


@ff.func
def _ratio_bound(a: Real, b: Real, c: Real, n: Real) -> Real:
    """A bound on |a b / (c n)| that holds when the same is added to each, for positive c and n."""
    if b is None:
        return ff.fmin(ff.fmax(abs(a) / c, 1.0) / n, ff.fmax(abs(a) / n, 1.0) / c)
    one_way = ff.fmax(abs(a) / c, 1.0) * ff.fmax(abs(b) / n, 1.0)
    return ff.fmin(one_way, ff.fmax(abs(b) / c, 1.0) * ff.fmax(abs(a) / n, 1.0))


@ff.func
def series(a: Sum, b: Any, c: Real, z: Real) -> Estimate:
    """The defining series. Before n passes -c, its terms may shrink to nothing and then grow again."""
    term, total, size = type(z)(1.0), type(z)(1.0), type(z)(1.0)
    slope, log_scale, flushed, is_done = type(z)(0.0), type(z)(0.0), type(z)(0.0), False
    for step in range(by_width(z, *_MAX_TERMS)):
        n = type(z)(step)
        first, second = plus(a, n), 1.0 if b is None else plus(b, n)
        is_done = first == 0.0 or second == 0.0
        if c + n > 0.0 and abs(term) < epsilon(z) * size:
            bound = abs(z) * _ratio_bound(first, None if b is None else second, c + n, n + 1.0)
            is_done = is_done or (abs(term) + flushed) * bound < 0.25 * epsilon(z) * size * (1.0 - bound)
        if is_done:
            break
        ratio = first / (c + n) * (second / (n + 1.0)) * z
        term *= ratio
        flushed = flushed * abs(ratio) + least_normal(z)
        total += term
        slope += (n + 1.0) * term
        size += abs(term) + flushed / epsilon(z)
        if size > _LARGE:
            shift = ff.floor(ff.log(size))
            shrink = ff.exp(-shift)
            term, total, slope, size = term * shrink, total * shrink, slope * shrink, size * shrink
            flushed, log_scale = flushed * shrink, log_scale + shift
    # Roundings of a + n lean one way, so they act as a change in z.
    return Estimate(total, slope, 3.0 * size + abs(slope) if is_done else math.inf, log_scale)


@ff.func
def _advance(track: _Track, matrix: Any, first_error: Real, second_error: Real) -> _Track:
    """One step by a matrix, which is given by rows, and which adds these errors."""
    p, q, r, s = matrix
    first, second = p * track.first + q * track.second, r * track.first + s * track.second
    size, shift, shrink = abs(first) + abs(second), type(first)(0.0), type(first)(1.0)
    if size > _LARGE or 0.0 < size < 1 / _LARGE:
        shift = ff.round(ff.log(size))
        shrink = ff.exp(-shift)
    p, q, r, s = p * shrink, q * shrink, r * shrink, s * shrink
    left, right = (
        p * track.first_variance + q * track.covariance,
        p * track.covariance + q * track.second_variance,
    )
    own = r * r * track.first_variance + s * s * track.second_variance
    return _Track(
        first * shrink,
        second * shrink,
        abs(p * left + q * right) + (first_error * shrink) ** 2,
        r * left + s * right,
        abs(own + 2.0 * r * s * track.covariance) + (second_error * shrink) ** 2,
        track.log_scale + shift,
    )


@ff.func
def _error_after(track: _Track, steps: Real) -> Real:
    """The errors of successive steps are neither independent nor all alike."""
    return ff.sqrt(track.first_variance * ff.sqrt(steps))


@ff.func
def recurrence(a: Real, b: Any, c: Real, z: Real) -> Estimate:
    """For a polynomial, by Gauss's relation among F at a + 1, a and a - 1."""
    if -a > by_width(z, *_MAX_TERMS):
        return failure(z)
    zero, one = type(z)(0.0), type(z)(1.0)
    track = _Track(one, zero, zero, zero, zero, zero)
    for step in range(int(-a)):
        n = type(z)(step)
        # The second number is the last change in F.
        pull = (z if b is None else b * z) / (c + n)
        carry = (n if b is None else n * (1.0 - z)) / (c + n)
        change_error = 2.0 * (abs(pull * track.first) + abs(carry * track.second))
        matrix = 1.0 - pull, carry, -pull, carry
        track = _advance(track, matrix, abs(track.first) + change_error, change_error)
    return Estimate(track.first, -a * track.second, _error_after(track, -a), track.log_scale)


@ff.func
def _taylor_step(track: _Track, a: Real, b: Any, drift: Real, h: Real, unit: Real, at: Any) -> _Track:
    """From F and unit F' to F and h F', a distance h on, by the Taylor series of two solutions.

    The equation is p F'' + q F' = a b F. `at` has p, p' and q, and `drift` bounds q's terms.
    """
    p, p_slope, q = at
    reach, zero, one = h / p, type(h)(0.0), type(h)(1.0)
    even, next_even, odd, next_odd = one, zero, zero, h / unit
    matrix = one, next_odd, zero, next_odd
    value_error, slope_error = abs(track.first), abs(next_odd * track.second) * (1.0 + abs(reach) * drift)
    last = zero
    for step in range(_MAX_TAYLOR_TERMS):
        n = type(h)(step)
        pull = (a + n if b is None else (a + n) * (b + n)) * reach * h / ((n + 1.0) * (n + 2.0))
        drag = (p_slope * n + q) * reach / (n + 2.0)
        even, next_even = next_even, pull * even - drag * next_even
        odd, next_odd = next_odd, pull * odd - drag * next_odd
        matrix = (
            matrix[0] + next_even,
            matrix[1] + next_odd,
            matrix[2] + (n + 2.0) * next_even,
            matrix[3] + (n + 2.0) * next_odd,
        )
        size = abs(next_even * track.first) + abs(next_odd * track.second)
        value_error, slope_error = value_error + size, slope_error + (n + 2.0) * size
        last = size + abs(even * track.first) + abs(odd * track.second)
        if step > 1 and (n + 2.0) * last <= epsilon(h) * slope_error:
            break
    value_error = 2.0 * (value_error + abs(h / unit * track.second)) + last / epsilon(h)
    return _advance(track, matrix, value_error, 2.0 * slope_error)


@ff.func
def continuation(a: Real, b: Any, c: Real, z: Real) -> Estimate:
    """Follows the differential equation to z, from a point so near zero that the series is accurate."""
    # Further out, the equation's z (1 - z) overflows.
    if abs(z) > by_width(z, 2.0**60, 2.0**500):
        return failure(z)
    here = ff.copysign(ff.fmin(abs(z), 256.0 if b is None else 2.0), z)
    start = failure(z)
    for _ in range(_MAX_RETREATS):
        here *= 0.25
        start = series(exactly(a), None if b is None else exactly(b), c, here)
        if start.error < 16.0 * (abs(start.value) + abs(start.slope)):
            break
    if not ff.isfinite(start.error):
        return start
    variance = start.error * start.error
    track = _Track(start.value, start.slope, variance, type(z)(0.0), variance, start.log_scale)
    # Near the singular point 1, the distance to it is what has to be exact.
    unit, gap, rate = here, 1.0 - here, 1.0 if b is None else a + b + 1.0
    for step in range(by_width(z, *_MAX_STEPS)):
        p, q = here if b is None else here * gap, c - rate * here
        stiffness = abs(a) + 1.0 if b is None else (abs(a) + 1.0) * (abs(b) + 1.0)
        room = abs(here) if b is None else ff.fmin(abs(here), gap)
        length = ff.fmin(room / 3.0, 2.0 / (abs(q / p) + ff.sqrt(stiffness / abs(p))))
        at, drift = (p, 1.0 if b is None else gap - here, q), 0.25 * (abs(c) + abs(rate * here))
        if b is not None and here > 0.5:
            next_gap = ff.fmax(gap - length, 1.0 - z)
            h, here, gap, is_there = gap - next_gap, 1.0 - next_gap, next_gap, next_gap == 1.0 - z
        else:
            there = ff.copysign(ff.fmin(abs(here) + length, abs(z)), z)
            h, here, gap, is_there = there - here, there, 1.0 - there, there == z
        track, unit = _taylor_step(track, a, b, drift, h, unit, at), h
        if is_there:
            error = _error_after(track, type(z)(step + 1))
            return Estimate(track.first, track.second * (z / unit), error, track.log_scale)
    return failure(z)
