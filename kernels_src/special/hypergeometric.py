"""The hypergeometric functions. Each tries methods in turn, and gives NaN if none is accurate enough."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from .estimates import (
    Estimate,
    Sum,
    continuation,
    difference,
    exactly,
    failure,
    plus,
    recurrence,
    series,
    terminates,
)
from .gamma import gammaln
from .numerics import Real, T, by_width, cos_pi, epsilon, is_pole, real, sin_pi, times_square

# The estimated error that is accepted in f32 and f64. The documented bounds leave a margin over these.
_TOLERANCES = 1e-4, 1e-12
# A logarithm past this is far out of range.
_OUT_OF_RANGE = 200.0, 900.0
_ASYMPTOTIC, _MAX_ASYMPTOTIC_TERMS = 64.0, 64
# Past this, a series that does not end converges too slowly.
_SERIES_RADIUS = 0.9


@ff.func
def _is_accurate(found: Estimate, reach: Real) -> Any:
    """Near a zero, the error counts against the change in F over a distance of `reach` times z."""
    if not (ff.isfinite(found.value) and ff.isfinite(found.slope) and ff.isfinite(found.error)):
        return False
    error = found.error * epsilon(reach)
    if abs(found.log_scale) > by_width(reach, *_OUT_OF_RANGE) and error < 0.1 * abs(found.value):
        return True
    return error <= by_width(reach, *_TOLERANCES) * (
        abs(found.value) + ff.fmin(reach, 1.0) * abs(found.slope)
    )


@ff.func
def _result(found: Estimate, reach: Real) -> Real:
    if not _is_accurate(found, reach):
        return math.nan
    return times_square(found.value, ff.exp(0.5 * found.log_scale))


@ff.func
def _times_exp(found: Estimate, log: Real, log_error: Real, log_slope: Real) -> Estimate:
    """The product with exp(log). `log_slope` is z times the derivative of `log`."""
    total = found.log_scale + log
    is_beyond = abs(total) > by_width(log, *_OUT_OF_RANGE) + 4.0 * epsilon(log) * log_error
    error = found.error + (0.0 if is_beyond else (log_error + 0.5 * abs(total)) * abs(found.value))
    return Estimate(found.value, found.slope + log_slope * found.value, error, total)


@ff.func
def _reciprocal_gamma(a: Sum) -> tuple[Real, Real]:
    """A factor of at most 1 and a logarithm: 1 / gamma(a) = factor exp(logarithm)."""
    rounded = a.large + a.small
    whole = ff.round(rounded)
    log = gammaln(rounded if whole > 0.0 else 1.0 - rounded)
    if whole > 0.0:
        return type(log)(1.0), -log
    return sin_pi(plus(a, -whole)) * cos_pi(whole) * (1 / math.pi), log


@ff.func
def _asymptotic(a: Sum, rest: Sum, b: Real, z: Real) -> Estimate:
    """F(a; b; z) for large z, or exp(z) F(a; b; -z) for large -z, where rest = b - a."""
    x, first, second = abs(z), a.large + a.small, rest.large + rest.small
    if x < _ASYMPTOTIC or (abs(first) + 1.0) * (abs(second) + 1.0) > 8.0 * x or terminates(a):
        return failure(z)
    term, total, size = type(z)(1.0), type(z)(1.0), type(z)(1.0)
    for step in range(_MAX_ASYMPTOTIC_TERMS):
        n = type(z)(step)
        term *= plus(rest, n) * -plus(a, -1.0 - n) / (n + 1.0) / x
        total, size = total + term, size + abs(term)
        if abs(term) < 0.25 * epsilon(z):
            break
    (factor, log), (b_factor, b_log), log_x = _reciprocal_gamma(a), _reciprocal_gamma(exactly(b)), ff.log(x)
    # The other solution is smaller by exp(-x), unless a is very near a pole.
    neglected = _reciprocal_gamma(rest)[1] - log + (second - first) * log_x - x - ff.log(abs(factor))
    error = 4.0 * size + (abs(term) + ff.exp(neglected + 8.0)) / epsilon(z)
    ratio = factor / b_factor
    found = Estimate(total * ratio, type(z)(0.0), error * abs(ratio), ff.fmax(z, 0.0))
    log_error = 2.0 * (abs(log) + abs(b_log) + abs(second * log_x)) + abs(first)
    return _times_exp(found, log - b_log - second * log_x, log_error, type(z)(0.0))


@ff.func
def _confluent(a: Real, b: Real, z: Real) -> Real:
    """For finite numbers, where z is not 0."""
    is_polynomial, reach = is_pole(a), 1.0 / abs(z)
    # Kummer's transformation gives the later terms one sign, which is no help if they fall from the first.
    is_turned = z < 0.0 and not is_polynomial and -z * ff.fmax(abs(a), 1.0) > b
    first, rest = (difference(b, a), exactly(a)) if is_turned else (exactly(a), difference(b, a))
    found = _asymptotic(first, rest, b, z) if is_turned or z > 0.0 else failure(z)
    if not _is_accurate(found, reach):
        shift = z if is_turned else 0.0
        found = _times_exp(series(first, None, b, -z if is_turned else z), shift, type(z)(0.0), shift)
    if is_polynomial and not _is_accurate(found, reach):
        found = recurrence(a, None, b, z)
    if not (_is_accurate(found, reach) or is_pole(b)):
        found = continuation(a, None, b, z)
    return _result(found, reach)


@ff.func
def _meets_pole(a: Real, c: Real) -> Any:
    """Whether c ends the series with a division by zero before a ends it."""
    return is_pole(c) and not (is_pole(a) and a >= c)


@ff.func
def _kummer(a: Real, b: Real, z: Real) -> Real:
    if not (ff.isfinite(a) and ff.isfinite(b)) or ff.isnan(z):
        return math.nan
    if _meets_pole(a, b) or (is_pole(b) and a == 0.0):
        return math.inf
    if z == 0.0 or a == 0.0:
        return 1.0
    result = _confluent(a, b, z if ff.isfinite(z) else ff.copysign(2.0**20, z))
    if ff.isfinite(z) or ff.isnan(result):
        return result
    decays = z < 0.0 and not is_pole(a) and (a > 0.0 or terminates(difference(b, a)))
    return 0.0 if decays else ff.copysign(math.inf, result)


@ff.elementwise
def hyp1f1(a: T, b: T, z: T) -> Any:
    """Kummer's confluent hypergeometric function."""
    return _kummer(real(a), real(b), real(z))


@ff.func
def _at_one(a: Real, b: Real, c: Real) -> Estimate:
    """Gauss's sum, for c above a + b."""
    excess, zero = c - a - b, type(c)(0.0)
    (first, first_log), (second, second_log) = (
        _reciprocal_gamma(difference(c, a)),
        _reciprocal_gamma(difference(c, b)),
    )
    (third, third_log), fourth_log = _reciprocal_gamma(exactly(c)), gammaln(excess)
    value = first * second / third
    error = 2.0 * (abs(first_log) + abs(second_log) + abs(third_log) + abs(fourth_log))
    error += 8.0 + abs(c - a) * (1.0 / excess + abs(ff.log(excess)))
    return _times_exp(
        Estimate(value, zero, zero, zero), first_log + second_log - third_log + fourth_log, error, zero
    )


@ff.func
def _transformed(a: Real, b: Real, c: Real, z: Real, turns_a: Any, turns_b: Any) -> Estimate:
    """A series in which c - a or c - b may take the place of a or b: Pfaff's for one, Euler's for both."""
    first, second = difference(c, a) if turns_a else exactly(a), difference(c, b) if turns_b else exactly(b)
    is_pfaff, is_plain = turns_a != turns_b, not (turns_a or turns_b)
    point = z / (z - 1.0) if is_pfaff else z
    if abs(point) > _SERIES_RADIUS and not (terminates(first) or terminates(second)):
        return failure(z)
    found = series(first, second, c, point)
    if is_plain:
        return found
    power, log = c - a - b if not is_pfaff else -b if turns_a else -a, ff.log1p(-z)
    found = found._replace(slope=found.slope / (1.0 - z) if is_pfaff else found.slope)
    log_error = (2.0 * abs(power) + (0.0 if is_pfaff else 0.5 * abs(c - a))) * abs(log)
    return _times_exp(found, power * log, log_error, power * z / (z - 1.0))


@ff.func
def _gauss(a: Real, b: Real, c: Real, z: Real) -> Real:
    if not (ff.isfinite(a) and ff.isfinite(b) and ff.isfinite(c) and ff.isfinite(z)):
        return math.nan
    if is_pole(b) and not (is_pole(a) and a > b):
        a, b = b, a
    if z == 0.0 or a == 0.0:
        return 1.0
    is_polynomial = is_pole(a)
    if _meets_pole(a, c) or (not is_polynomial and z == 1.0 and c - a - b <= 0.0):
        return math.inf
    if z > 1.0 and not is_polynomial:
        return math.nan if terminates(difference(c, a)) or terminates(difference(c, b)) else math.inf
    is_regular, reach = z < 1.0 and not is_pole(c), abs((1.0 - z) / z)
    found = _at_one(a, b, c) if z == 1.0 and not is_pole(c) and c - a - b > 0.0 else failure(z)
    for attempt in range(4):
        # The plain series alternates for negative z, so there Pfaff's goes first.
        form = attempt ^ (1 if z < -0.25 else 0)
        if (form == 0 or is_regular) and not _is_accurate(found, reach):
            found = _transformed(a, b, c, z, form & 2 != 0, form & 1 != 0)
    if is_polynomial and not _is_accurate(found, reach):
        found = recurrence(a, b, c, z)
    if is_regular and not _is_accurate(found, reach):
        found = continuation(a, b, c, z)
    return _result(found, reach)


@ff.elementwise
def hyp2f1(a: T, b: T, c: T, z: T) -> Any:
    """Gauss's hypergeometric function."""
    return _gauss(real(a), real(b), real(c), real(z))


# A series that has ended need not have done so in its slope along a parameter, so those slopes are NaN.
@hyp1f1.derivative
def _hyp1f1_slopes(a: T, b: T, z: T) -> Any:
    return math.nan, math.nan, 0.0 if a == 0 else real(a) / b * hyp1f1(real(a) + 1, real(b) + 1, z)


@hyp2f1.derivative
def _hyp2f1_slopes(a: T, b: T, c: T, z: T) -> Any:
    slope = 0.0 if a == 0 or b == 0 else real(a) * b / c * hyp2f1(real(a) + 1, real(b) + 1, real(c) + 1, z)
    return math.nan, math.nan, math.nan, slope
