#!/usr/bin/env python
"""Fit the special functions' polynomials and write kernels_src/special/coefficients.py. Needs mpmath."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).resolve().parent.parent / "kernels_src" / "special" / "coefficients.py"
HEADER = '''"""Written by scripts/fit_special.py. Each table has an entry for f32, then one for f64.

A polynomial's entry is a centre, then the coefficients of the powers of (t - centre), the constant first.
"""

# fmt: off
'''
NODES = 48
# What truncating a series may cost in f32 and in f64: a quarter of an epsilon.
TOLERANCES = (2.0**-25, 2.0**-54)
UNIFORM_TERMS = (14, 30)
GAUSS_POINTS = (12, 26)
mp.mp.dps = 50


@dataclass(frozen=True)
class Fit:
    """P(t) = `exact(t)` on an interval. Errors count relative to `scale`, or else to the least value."""

    name: str
    formula: str
    interval: tuple[float, float]
    exact: Callable[[Any], Any]
    centre: float | None = None
    scale: float | None = None
    # Where f32 needs less of the interval.
    narrow_end: float | None = None


def of_root(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda t: function(mp.sqrt(t))


def of_inverse(function: Callable[[Any], Any], power: float = 1) -> Callable[[Any], Any]:
    return lambda t: function(t ** (-1 / mp.mpf(power)))


def stirling_rest(x: Any) -> Any:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def erfinv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def hankel(order: Any, x: Any) -> Any:
    """P + iQ, where J + iY = sqrt(2 / (pi x)) (P + iQ) exp(i (x - order pi / 2 - pi / 4))."""
    return (-2j * x) ** (order + 0.5) * mp.hyperu(order + 0.5, 2 * order + 1, -2j * x)


def waves(name: str, order: Any, start: float) -> tuple[Fit, Fit]:
    def part(take: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
        return of_inverse(lambda x: take(hankel(order, x), x))

    interval, what = (0, 1 / start), f"of Hankel's expansion at order {mp.nstr(order, 3)}"
    return (
        Fit(f"{name}_IN_PHASE", f"P(1 / x) is the P {what}", interval, part(lambda h, x: h.real)),
        Fit(
            f"{name}_QUADRATURE",
            f"P(1 / x) / x is the Q {what}",
            interval,
            part(lambda h, x: h.imag * x),
            scale=start,
        ),
    )


def fresnel_rest(x: Any) -> Any:
    """g + if, where C + iS = (1 + i) / 2 - (g + if) exp(i pi x^2 / 2)."""
    return (0.5 + 0.5j) * mp.erfc(mp.sqrt(mp.pi) * (0.5 - 0.5j) * x) * mp.expjpi(-x * x / 2)


def airy_scaled(function: Callable[[Any], Any], sign: int) -> Callable[[Any], Any]:
    return lambda x: function(x) * x**0.25 * mp.exp(sign * 2 * x**1.5 / 3)


PSI_ROOT = mp.findroot(mp.digamma, 1.5)
THIRD = mp.mpf(1) / 3
J, Y, I, K = mp.besselj, mp.bessely, mp.besseli, mp.besselk  # noqa: E741
FITS = (
    Fit("SIN_PI", "sin(pi x) = x P(x^2)", (0, 0.25), of_root(lambda x: mp.sinpi(x) / x), 0),
    Fit("ATANH", "atanh(x) = x + x^3 P(x^2)", (0, 0.25), of_root(lambda x: (mp.atanh(x) - x) / x**3), 0, 1),
    Fit("LOG_GAMMA_1", "log(gamma(1 + t)) = t P(t)", (-0.5, 0.5), lambda t: mp.loggamma(1 + t) / t),
    Fit("LOG_GAMMA_2", "log(gamma(2 + t)) = t P(t)", (-0.5, 2), lambda t: mp.loggamma(2 + t) / t),
    Fit(
        "STIRLING",
        "log(gamma(x)) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
        (0, 1 / 9),
        of_inverse(lambda x: x * stirling_rest(x), 2),
        centre=0,
        scale=1,
    ),
    Fit(
        "DIGAMMA",
        "digamma(x) = (x - DIGAMMA_ROOT) P(x) / x",
        (1, 4),
        lambda x: x * mp.digamma(x) / (x - PSI_ROOT),
    ),
    Fit(
        "DIGAMMA_FAR",
        "digamma(x) = log(x) - 1 / (2 x) - P(1 / x^2) / x^2",
        (0, 1 / 16),
        of_inverse(lambda x: (mp.log(x) - 0.5 / x - mp.digamma(x)) * x * x, 2),
        centre=0,
        scale=16,
    ),
    Fit("ERFINV", "erfinv(x) = x P(-log(1 - x^2))", (0, 5), erfinv_ratio),
    Fit(
        "ERFINV_FAR",
        "erfinv(x) = x P(1 / r) r, where r^2 = -log(1 - x^2)",
        (5**-0.5, 1 / 6.01),
        of_inverse(lambda r: erfinv_ratio(r * r) / r),
        narrow_end=1 / 4,
    ),
    Fit("FRESNEL_S", "S(x) = x^3 P(x^4)", (0, 1.5**4), lambda t: mp.fresnels(t**0.25) / t**0.75),
    Fit("FRESNEL_C", "C(x) = x P(x^4)", (0, 1.5**4), lambda t: mp.fresnelc(t**0.25) / t**0.25),
    Fit(
        "FRESNEL_F",
        "f(x) = P(1 / x) / x",
        (0, 1 / 1.5),
        of_inverse(lambda x: fresnel_rest(x).imag * x),
        None,
        1,
    ),
    Fit(
        "FRESNEL_G",
        "g(x) = P(1 / x) / x",
        (0, 1 / 1.5),
        of_inverse(lambda x: fresnel_rest(x).real * x),
        None,
        1,
    ),
    Fit("J0", "j0(x) = 1 + x^2 P(x^2)", (0, 9), of_root(lambda x: (J(0, x) - 1) / x**2), 0, 0.05),
    Fit("J1", "j1(x) = x / 2 + x^3 P(x^2)", (0, 9), of_root(lambda x: (J(1, x) - x / 2) / x**3), 0, 0.02),
    Fit(
        "Y0",
        "y0(x) = 2 / pi log(x) j0(x) + P(x^2)",
        (0, 9),
        of_root(lambda x: Y(0, x) - 2 / mp.pi * mp.log(x) * J(0, x)),
        scale=0.4,
    ),
    Fit(
        "Y1",
        "y1(x) = 2 / pi (log(x) j1(x) - 1 / x) + x P(x^2)",
        (0, 9),
        of_root(lambda x: (Y(1, x) - 2 / mp.pi * (mp.log(x) * J(1, x) - 1 / x)) / x),
        scale=0.15,
    ),
    *waves("ORDER_0", mp.mpf(0), 3),
    *waves("ORDER_1", mp.mpf(1), 3),
    Fit("I0", "i0(x) = 1 + x^2 P(x^2)", (0, 64), of_root(lambda x: (I(0, x) - 1) / x**2), 0),
    Fit("I1", "i1(x) = x / 2 + x^3 P(x^2)", (0, 64), of_root(lambda x: (I(1, x) - x / 2) / x**3), 0),
    *(
        Fit(
            f"I{n}_FAR",
            f"i{n}(x) = exp(x) P(1 / x) / sqrt(x)",
            (0, 1 / 8),
            of_inverse(lambda x, n=n: I(n, x) * mp.exp(-x) * mp.sqrt(x)),
        )
        for n in (0, 1)
    ),
    Fit("K0", "k0(x) = P(x^2) - log(x) i0(x)", (0, 1), of_root(lambda x: K(0, x) + mp.log(x) * I(0, x)), 0),
    Fit(
        "K1",
        "k1(x) = 1 / x + log(x) i1(x) + x P(x^2)",
        (0, 1),
        of_root(lambda x: (K(1, x) - 1 / x - mp.log(x) * I(1, x)) / x),
        centre=0,
    ),
    *(
        Fit(
            f"K{n}_FAR",
            f"k{n}(x) = exp(-x) P(1 / sqrt(x)) / sqrt(x)",
            (0, 1),
            of_inverse(
                lambda x, n=n: (
                    mp.sqrt(mp.pi / 2) * (2 * x) ** (n + 0.5) * mp.hyperu(n + 0.5, 2 * n + 1, 2 * x)
                ),
                0.5,
            ),
        )
        for n in (0, 1)
    ),
    Fit("AI", "Ai(x) = P(x)", (-2.5, 1), mp.airyai, scale=0.135),
    Fit("BI", "Bi(x) = P(x)", (-2.5, 1), mp.airybi, scale=0.45),
    Fit(
        "BI_FIRST",
        "Bi(x) = P(x^3) + x BI_SECOND",
        (0, 125),
        lambda t: mp.airybi(0) * mp.hyp0f1(2 * THIRD, t / 9),
        0,
    ),
    Fit(
        "BI_SECOND",
        "Bi(x) = BI_FIRST + x P(x^3)",
        (0, 125),
        lambda t: mp.airybi(0, 1) * mp.hyp0f1(4 * THIRD, t / 9),
        0,
    ),
    Fit(
        "AI_FAR",
        "Ai(x) = exp(-2/3 x^(3/2)) P(1 / sqrt(x)) / x^(1/4)",
        (0, 1),
        of_inverse(airy_scaled(mp.airyai, 1), 0.5),
    ),
    Fit(
        "BI_FAR",
        "Bi(x) = exp(2/3 x^(3/2)) P(x^(-3/2)) / x^(1/4)",
        (0, 5**-1.5),
        of_inverse(airy_scaled(mp.airybi, -1), 1.5),
    ),
    *waves("AIRY", THIRD, 2.6),
)


def chebyshev_series(fit: Fit, low: float, high: float) -> tuple[list[Any], Any]:
    """The Chebyshev coefficients of the polynomial through NODES points, and the least value at those."""
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [fit.exact((mp.mpf(low) + high + (mp.mpf(high) - low) * mp.cos(angle)) / 2) for angle in angles]
    series = [mp.fdot(values, [mp.cos(n * angle) for angle in angles]) * 2 / NODES for n in range(NODES)]
    return [series[0] / 2, *series[1:]], min(map(abs, values))


def as_powers(series: list[Any], low: float, high: float, centre: float) -> list[Any]:
    """The same polynomial in powers of (t - centre). NumPy's routines keep the precision of objects."""
    width = mp.mpf(high) - low
    variable = np.array([(2 * mp.mpf(centre) - low - high) / width, 2 / width])
    *rest, last = np.polynomial.chebyshev.cheb2poly(np.array(series))
    powers = np.array([last])
    for coefficient in reversed(rest):
        powers = np.polynomial.polynomial.polyadd(np.convolve(powers, variable), [coefficient])
    return list(powers)


def polynomials(fit: Fit) -> list[list[Any]]:
    low, end = fit.interval
    ends, entries = (fit.narrow_end or end, end), []
    expansions = {high: chebyshev_series(fit, low, high) for high in set(ends)}
    for high, tolerance in zip(ends, TOLERANCES, strict=True):
        series, least = expansions[high]
        allowed = tolerance * (fit.scale or least)
        terms = next(n for n in range(1, NODES - 4) if mp.fsum(series[n:], absolute=True) < allowed)
        # A short centre is exact in f32.
        centre = round((low + high) * 128) / 256 if fit.centre is None else fit.centre
        entries.append([centre, *as_powers(series[:terms], low, high, centre)])
    return entries


def uniform_series(terms: int) -> list[Any]:
    """The Taylor series of t / v, where t^2 / 2 = v - log(1 + v), so that v v' = t (1 + v)."""
    v = [Fraction(0), Fraction(1)]
    for n in range(2, terms + 1):
        v.append(v[n - 1] / (n + 1) - sum(v[k] * v[n + 1 - k] for k in range(2, n)) / Fraction(2))
    ratio = [Fraction(1)]
    for n in range(1, terms):
        ratio.append(-sum(v[k + 1] * ratio[n - k] for k in range(1, n + 1)))
    return ratio


def gauss_rule(points: int) -> tuple[list[Any], list[Any]]:
    """Nodes and weights on [0, 1]."""
    starts = np.polynomial.legendre.leggauss(points)[0]
    roots = [mp.findroot(lambda x: mp.legendre(points, x), (x, x + 1e-12)) for x in starts.tolist()]
    weights = [(1 - x * x) / (points * mp.legendre(points - 1, x)) ** 2 for x in roots]
    return [(1 + x) / 2 for x in roots], weights


def head_and_tail(value: Any) -> list[list[Any]]:
    return [[head, value - head] for head in (float(np.float32(value)), float(value))]


def table(comment: str, name: str, entries: list[list[Any]]) -> str:
    narrow, wide = ([float(number) for number in entry] for entry in entries)
    rows = [float(str(np.float32(number))) for number in narrow], wide
    lines = (
        textwrap.fill(f"{tuple(row)},", 110, initial_indent=" " * 4, subsequent_indent=" " * 5)
        for row in rows
    )
    return "\n".join(["", f"# {comment}", f"{name} = (", *lines, ")", ""])


def main() -> None:
    text = HEADER
    for fit in FITS:
        low, high = sorted(fit.interval)
        text += table(f"{fit.formula}, for t in [{low:.3g}, {high:.3g}]", fit.name, polynomials(fit))
    nodes, weights = zip(*map(gauss_rule, GAUSS_POINTS), strict=True)
    text += table("Gauss-Legendre nodes on [0, 1]", "GAUSS_NODES", list(nodes))
    text += table("Their weights", "GAUSS_WEIGHTS", list(weights))
    series = [uniform_series(terms) for terms in UNIFORM_TERMS]
    text += table("The Taylor series of t / v, where t^2 / 2 = v - log(1 + v)", "UNIFORM", series)
    text += table(
        "The positive root of digamma, as a head and a tail", "DIGAMMA_ROOT", head_and_tail(PSI_ROOT)
    )
    text += table("2 / 3, likewise", "TWO_THIRDS", head_and_tail(2 * THIRD))
    text += table("2 / (3 pi), likewise", "TWO_THIRDS_OVER_PI", head_and_tail(2 * THIRD / mp.pi))
    OUTPUT.write_text(text)


if __name__ == "__main__":
    main()
