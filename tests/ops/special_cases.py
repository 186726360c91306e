"""Where each special function is tried, what judges it, and what its error counts against.

SciPy in f64 is the reference. It errs by more than our f64 bounds in places, so mpmath settles disputes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from scipy import special as sp
from scipy import stats


class Draws:
    """Seeded arguments. `reach` scales how large those are that make loops long."""

    def __init__(self, count, dtype, reach):
        self.rng, self.count, self.info, self.reach = np.random.default_rng(0), count, np.finfo(dtype), reach
        self.tiny, self.huge, self.eps = (
            4 * float(self.info.tiny),
            float(self.info.max) / 8,
            float(self.info.eps),
        )

    def flat(self, low, high):
        return self.rng.uniform(low, high, self.count)

    def log(self, low, high):
        return np.exp(self.flat(np.log(low), np.log(high)))

    def whole(self, low, high):
        return np.floor(self.flat(low, high + 1))

    def signed(self, x):
        return x * self.rng.choice([-1, 1], self.count)

    def mix(self, *parts):
        return np.choose(self.rng.integers(len(parts), size=self.count), parts)

    def positive(self, *ends):
        return self.mix(
            self.log(self.tiny, self.huge), self.log(1e-3, 1e7), *(self.flat(0, end) for end in ends)
        )

    def line(self, *ends):
        return self.signed(self.positive(*ends))

    def share(self):
        return self.mix(self.flat(0, 1), self.log(self.tiny, 1), self.log(1e-8, 1), 1 - self.log(self.eps, 1))

    def shape(self):
        return self.mix(self.log(1e-8, 1e7), self.log(0.01, 1000), self.flat(0, 3), self.whole(1, 40) / 2)

    def parameter(self):
        return self.mix(
            self.flat(-3, 5), self.whole(-6, 12) / 2, self.signed(self.log(0.01, 20 * self.reach))
        )


@dataclass(frozen=True)
class Case:
    """`scale` takes a function that evaluates this one, then its values, then the arguments."""

    draw: Callable
    reference: Callable
    exact: Callable
    scale: Callable = lambda evaluate, f, *args: abs(f)
    may_refuse: bool = False
    # Whether `exact` takes our result last, to correct it.
    corrects: bool = False


def logarithmic(f):
    """In long double, as it may overflow where f does not."""
    return np.where(f == 0, 0, abs(f).astype(np.longdouble) * (1 + abs(np.log(abs(f)))))


def near_poles(d):
    return (d.mix(d.line(4, 40, 180), d.whole(-40, 3) + d.signed(d.log(1e-7, 0.5))),)


def gamma_points(d):
    a = d.shape()
    return a, d.mix(a * d.log(0.1, 10), abs(a + np.sqrt(a) * d.flat(-9, 9)), d.positive(3, 90))


def beta_points(d):
    a, b = d.shape(), d.shape()
    odds = a / b * np.exp(np.clip(d.flat(-9, 9) * np.sqrt(1 / a + 1 / b), -30, 30))
    return a, b, d.mix(d.share(), odds / (1 + odds), (a + d.flat(0, 2)) / (a + b + 2))


def beta_arguments(d):
    return tuple(d.mix(d.shape(), d.log(1e-30, 1e30), d.flat(-30, 30)) for _ in "ab")


def degrees(d):
    n = np.floor(d.mix(d.flat(0, 12), d.log(1, 100 * d.reach)))
    return n, np.round(n * d.mix(d.flat(-1, 1), d.signed(d.log(0.001, 1))))


def cosines(d):
    return d.signed(d.mix(d.flat(0, 1), d.log(1e-9, 1), 1 - d.log(1e-7, 1)))


def exact_gamma_tails(a, x):
    with mp.workdps(360):
        if x > 2 * a + 800:
            return 1, 0
        lower = x**a * mp.exp(-x) / mp.gamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        return lower, 1 - lower


def exact_betainc(a, b, x):
    """By quadrature in the logarithm of the odds, as mpmath's own series stalls on large shapes."""
    start, log_beta = mp.log(x / (1 - x)), mp.log(mp.beta(a, b))
    slope, side = a - (a + b) * x, -1 if x < a / (a + b) else 1

    def log_density(u):
        return -a * mp.log1p(mp.exp(-u)) - b * mp.log1p(mp.exp(u)) - log_beta

    top, width = log_density(start), min(1 / (abs(slope) + mp.sqrt((a + b) * x * (1 - x))), 1)
    cuts = [0, width]
    while log_density(start + side * cuts[-1]) > top - 60:
        cuts.append(2 * cuts[-1])
    area = mp.quad(
        lambda t: mp.exp(log_density(start + side * t) - top), cuts, method="gauss-legendre", maxdegree=3
    )
    return area * mp.exp(top) if side < 0 else 1 - area * mp.exp(top)


def corrected_gamma_quantile(a, p, x):
    return x - (exact_gamma_tails(a, x)[0] - p) / (x ** (a - 1) * mp.exp(-x) / mp.gamma(a))


def corrected_beta_quantile(a, b, p, x):
    inside = min(max(x, mp.mpf(2) ** -1021), 1 - mp.mpf(2) ** -53)
    density = inside ** (a - 1) * (1 - inside) ** (b - 1) / mp.beta(a, b)
    return min(max(inside - (exact_betainc(a, b, inside) - p) / density, 0), 1)


def exact_lpmv(m, n, x):
    size = abs(m)
    value = mp.hyp2f1(size - n, size + n + 1, size + 1, (1 - abs(x)) / 2, zeroprec=2000) / mp.factorial(size)
    value *= (mp.sqrt(abs(1 - x * x)) / 2) ** size * (-1 if x < 0 else 1) ** (n - size)
    return value * (-1) ** m * mp.rf(n - m + 1, 2 * m) if m > 0 else value


def harmonic(n, m, theta, phi):
    polar = sp.sph_legendre_p(n.astype(int), abs(m).astype(int), theta)[0]
    return (
        polar
        * np.sqrt((2 - (m == 0)) * 4 * np.pi / (2 * n + 1))
        * np.where(m < 0, -np.sin(m * phi), np.cos(m * phi))
    )


def exact_harmonic(n, m, theta, phi):
    norm = mp.sqrt((2 - (m == 0)) / mp.rf(n - abs(m) + 1, 2 * abs(m)))
    return norm * exact_lpmv(abs(m), n, mp.cos(theta)) * (-mp.sin(m * phi) if m < 0 else mp.cos(m * phi))


def harmonic_scale(evaluate, f, n, m, theta, phi):
    here, next_up = (evaluate(degree, abs(m), theta, 0 * phi) for degree in (n, n + 1))
    return legendre_scale(n, np.cos(theta), here, np.sqrt((n + 1) ** 2 - m * m) * next_up)


def legendre_scale(n, x, f, next_term):
    """(n + 1) |f| + |(1 - x^2) f'|, the derivative coming from the next degree."""
    return (n + 1) * abs(f) + np.where(abs(x) < 1, abs((n + 1) * x * f - next_term), 0)


def bessel_wave(order, reference, exact):
    def scale(evaluate, f, x):
        return np.maximum(abs(f), np.minimum(abs(x) / 2, np.sqrt(2 / np.pi / abs(x))))

    def draw(d):
        x = d.positive(3, 30) if d.eps > 1e-10 else np.fmod(d.positive(3, 30), 2.0**20)
        return (d.signed(x) if reference is sp.jv else x,)

    def accurate_reference(x):
        # SciPy's j0 and its kin round the phase, and its jv gives up on a large one.
        p, q = 1, (4 * order - 1) / 8 / abs(x)
        wave = np.sqrt(2 / np.pi / abs(x)) * (p + 1j * q) * np.exp(1j * abs(x)) * (-1j) ** (order + 0.5)
        far = wave.real * np.sign(x) ** order if reference is sp.jv else wave.imag
        return np.where(abs(x) < 1e8, reference(order, x), far)

    return Case(draw, accurate_reference, functools.partial(exact, order), scale)


def airy(item, exact):
    def scale(evaluate, f, x):
        return (
            np.maximum(abs(f), np.where(x < 0, 0.5 * (1 + abs(x)) ** -0.25, 0))
            * np.fmax(-x / 2**16, 1) ** 1.5
        )

    def draw(d):
        return (d.mix(d.flat(-6, 6), d.flat(-30, 30), d.flat(0, 103), -d.log(1e-6, 1e6)),)

    return Case(draw, lambda x: sp.airy(x)[item], exact, scale)


def hyp1f1_points(d):
    return d.parameter(), d.parameter(), d.signed(d.mix(d.flat(0, 30), d.log(1e-3, 100 * d.reach**2)))


def hyp2f1_points(d):
    z = d.mix(d.flat(-1, 1), d.flat(-1, 1), 1 - d.log(1e-6 / d.reach, 1), -d.log(1e-3, 100 * d.reach))
    return d.parameter(), d.parameter(), d.parameter(), z


def hyp1f1_scale(evaluate, f, a, b, z):
    return abs(f) + np.minimum(abs(z), 1) * np.nan_to_num(abs(a / b * evaluate(a + 1, b + 1, z)), posinf=0)


def hyp2f1_scale(evaluate, f, a, b, c, z):
    slope = np.nan_to_num(abs(a * b / c * evaluate(a + 1, b + 1, c + 1, z)), posinf=0)
    return abs(f) + np.minimum(abs(z), 1 - z) * slope


def exact_hypergeometric(function):
    def exact(*args):
        try:
            # Below a negative parameter the terms can dip so far that mpmath would stop too soon.
            with mp.workdps(40 + int(max(-args[-2], 0))):
                return function(*args, zeroprec=2000)
        except ZeroDivisionError:
            return mp.inf

    return exact


def betainc_scale(evaluate, f, a, b, x):
    return logarithmic(f) + np.nan_to_num(np.minimum(x, 1 - x) * np.exp(stats.beta.logpdf(x, a, b)))


def betaincinv_scale(evaluate, x, a, b, p):
    sensitivity = logarithmic(np.minimum(p, 1 - p)) / np.exp(stats.beta.logpdf(x, a, b))
    return logarithmic(x) + np.nan_to_num(sensitivity, posinf=0)


def elliptic_points(d):
    return (d.mix(d.share(), d.flat(-3, 1), -d.positive()),)


CASES = {
    "erf": Case(lambda d: (d.line(1, 6),), sp.erf, mp.erf),
    "erfc": Case(lambda d: (d.line(1, 10, 28),), sp.erfc, mp.erfc),
    "erfinv": Case(lambda d: (d.signed(d.share()),), sp.erfinv, mp.erfinv),
    "fresnel_s": Case(lambda d: (d.line(2, 9),), lambda x: sp.fresnel(x)[0], mp.fresnels),
    "fresnel_c": Case(lambda d: (d.line(2, 9),), lambda x: sp.fresnel(x)[1], mp.fresnelc),
    "ellipk": Case(elliptic_points, sp.ellipk, mp.ellipk),
    "ellipe": Case(elliptic_points, sp.ellipe, mp.ellipe),
    "gamma": Case(near_poles, sp.gamma, mp.gamma),
    "gammaln": Case(
        near_poles,
        sp.gammaln,
        lambda x: mp.loggamma(x).real,
        lambda evaluate, f, x: abs(f) + np.where(x < -2, sp.gammaln(1 - x), 0),
    ),
    "digamma": Case(
        near_poles, sp.digamma, mp.digamma, lambda evaluate, f, x: np.fmax(abs(f), np.log(2 + abs(x)))
    ),
    "beta": Case(
        beta_arguments,
        sp.beta,
        lambda a, b: mp.workdps(120)(mp.beta)(a, b),
        lambda evaluate, f, a, b: logarithmic(f) / np.where(a + b < 0, abs(np.sin(np.pi * (a + b))), 1),
    ),
    "j0": bessel_wave(0, sp.jv, mp.besselj),
    "j1": bessel_wave(1, sp.jv, mp.besselj),
    "y0": bessel_wave(0, sp.yv, mp.bessely),
    "y1": bessel_wave(1, sp.yv, mp.bessely),
    "i0": Case(lambda d: (d.line(9, 93, 715),), sp.i0, lambda x: mp.besseli(0, x)),
    "i1": Case(lambda d: (d.line(9, 93, 715),), sp.i1, lambda x: mp.besseli(1, x)),
    "k0": Case(lambda d: (d.positive(2, 90, 710),), sp.k0, lambda x: mp.besselk(0, x)),
    "k1": Case(lambda d: (d.positive(2, 90, 710),), sp.k1, lambda x: mp.besselk(1, x)),
    "airy_ai": airy(0, mp.airyai),
    "airy_bi": airy(2, mp.airybi),
    "gammainc": Case(
        gamma_points, sp.gammainc, lambda a, x: exact_gamma_tails(a, x)[0], lambda _, f, a, x: logarithmic(f)
    ),
    "gammaincc": Case(
        gamma_points, sp.gammaincc, lambda a, x: exact_gamma_tails(a, x)[1], lambda _, f, a, x: logarithmic(f)
    ),
    "betainc": Case(beta_points, sp.betainc, exact_betainc, betainc_scale),
    "gammaincinv": Case(
        lambda d: (d.shape(), d.share()),
        sp.gammaincinv,
        corrected_gamma_quantile,
        lambda evaluate, x, a, p: np.where(x < 1, logarithmic(x), x),
        corrects=True,
    ),
    "betaincinv": Case(
        lambda d: (d.shape(), d.shape(), d.share()),
        sp.betaincinv,
        corrected_beta_quantile,
        betaincinv_scale,
        corrects=True,
    ),
    "eval_legendre": Case(
        lambda d: (degrees(d)[0], d.mix(cosines(d), cosines(d), d.flat(-2, 2))),
        lambda n, x: sp.eval_legendre(n.astype(int), x),
        lambda n, x: exact_lpmv(0, n, x),
        lambda evaluate, f, n, x: legendre_scale(n, x, f, (n + 1) * evaluate(n + 1, x)),
    ),
    "lpmv": Case(
        lambda d: (*degrees(d)[::-1], cosines(d)),
        sp.lpmv,
        exact_lpmv,
        lambda evaluate, f, m, n, x: legendre_scale(n, x, f, (n - m + 1) * evaluate(m, n + 1, x)),
    ),
    "sph_harm_real": Case(
        lambda d: (
            *degrees(d),
            d.mix(np.arccos(cosines(d)), d.log(1e-6, 3)),
            d.mix(d.flat(-7, 7), d.flat(0, 1000)),
        ),
        harmonic,
        exact_harmonic,
        harmonic_scale,
    ),
    "hyp1f1": Case(hyp1f1_points, sp.hyp1f1, exact_hypergeometric(mp.hyp1f1), hyp1f1_scale, may_refuse=True),
    "hyp2f1": Case(hyp2f1_points, sp.hyp2f1, exact_hypergeometric(mp.hyp2f1), hyp2f1_scale, may_refuse=True),
}
