"""The gamma distribution, by Marsaglia and Tsang's method (2000), and those that are made from it."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32, u32

from ..special.numerics import times_square
from .calls import Seed, Size, begin, parameter, seed_words, typed
from .philox import quad_for
from .variates import on_circle, polynomial, standard_exponential
from .words import Wide

T = TypeVar("T")
R = TypeVar("R")
# With parameters within these, no step overflows in f32.
_LEAST, _MOST = 1e-30, 1e30
# At least 95% succeed, so all of them fail less often than once in 10^41.
_ATTEMPTS = 32
# (log(1 + t) - t + t^2/2 - t^3/3) / t^4
_LOG_TAIL = tuple((-1) ** (n + 1) / n for n in range(4, 11))


@ff.func
def standard_normal(first: Wide, second: Wide, T: Const[Any]) -> Any:
    return on_circle(standard_exponential(first, T), second, T)[0]


@ff.func
def gamma_parts(shape: Any, key: Wide, index: i32, stream: i32) -> Any:
    """d, v and e such that `d v exp(-e)` is a draw. As one number, small shapes would underflow."""
    Real = type(shape)
    d = shape + (2 / 3) if shape < 1.0 else shape - (1 / 3)
    c = ff.rsqrt(9.0 * d)
    for attempt in range(_ATTEMPTS):
        words = quad_for(key, index, attempt, stream, Real is f64)
        x = standard_normal(words[0], words[1], Real)
        t = c * x
        if t <= -1.0:
            continue
        # The test's usual form, x^2/2 + d (1 - v + log v), cancels to noise when d is large.
        if abs(t) < (2.0**-7 if Real is f64 else 2.0**-3):
            log_chance = x * x * t * t * (1 / 3) * polynomial(t, _LOG_TAIL)
        else:
            log_chance = 3.0 * d * (ff.log1p(t) - t * (1.0 - t * (0.5 - t * (1 / 3))))
        if -standard_exponential(words[2], Real) < log_chance:
            v = 1.0 + t * (3.0 + t * (3.0 + t)) if t > -0.25 else (1.0 + t) * (1.0 + t) * (1.0 + t)
            return d, v, standard_exponential(words[3], Real) / shape if shape < 1.0 else Real(0.0)
    return d, Real(1.0), Real(0.0)


@ff.func
def times_exp(x: Any, exponent: Any) -> Any:
    """`x exp(exponent)`, which may be in range where the second factor is not."""
    return times_square(x, ff.exp(min(0.5 * exponent, 709.0 if type(x) is f64 else 88.0)))


@ff.func
def gamma_over_mean(shape: Any, key: Wide, index: i32, stream: i32) -> Any:
    """v and e such that `v exp(-e)` is a gamma draw divided by its shape."""
    d, v, e = gamma_parts(shape, key, index, stream)
    return (v, e - ff.log(d / shape)) if shape < 1.0 else (v * (1.0 - (1 / 3) / shape), e)


@ff.kernel
def gamma_draws(out: Array[T], key0: u32, key1: u32, shape: R, scale: R) -> None:
    """Launch a thread for each element."""
    i = ff.global_id()
    d, v, e = gamma_parts(shape, (key0, key1), i, 0)
    out[i] = times_exp(d * v * scale, -e)


@ff.kernel
def beta_draws(out: Array[T], key0: u32, key1: u32, a: R, b: R) -> None:
    """Launch a thread for each element."""
    i = ff.global_id()
    dx, vx, ex = gamma_parts(a, (key0, key1), i, 0)
    dy, vy, ey = gamma_parts(b, (key0, key1), i, 1)
    x, y = dx * vx * ff.exp(min(ey - ex, 0.0)), dy * vy * ff.exp(min(ex - ey, 0.0))
    lesser = min(x, y) / (x + y)
    out[i] = lesser if x < y else 1.0 - lesser


@ff.kernel
def student_draws(out: Array[T], key0: u32, key1: u32, half_df: R) -> None:
    """Launch a thread for each element."""
    i = ff.global_id()
    v, e = gamma_over_mean(half_df, (key0, key1), i, 0)
    words = quad_for((key0, key1), i, 0, 1, out.dtype is f64)
    out[i] = times_exp(standard_normal(words[0], words[1], type(half_df)) * ff.rsqrt(v), 0.5 * e)


@ff.kernel
def f_draws(out: Array[T], key0: u32, key1: u32, half_dfnum: R, half_dfden: R) -> None:
    """Launch a thread for each element."""
    i = ff.global_id()
    vx, ex = gamma_over_mean(half_dfnum, (key0, key1), i, 0)
    vy, ey = gamma_over_mean(half_dfden, (key0, key1), i, 1)
    out[i] = times_exp(vx / vy, ey - ex)


gamma_f32 = gamma_draws.specialize(T=f32, R=f32)
beta_f32 = beta_draws.specialize(T=f32, R=f32)
standard_t_f32 = student_draws.specialize(T=f32, R=f32)
f_f32 = f_draws.specialize(T=f32, R=f32)


def _shape(op: str, name: str, value: Any) -> float:
    return parameter(op, name, value, _LEAST, _MOST)


def _draw(
    op: str,
    kernel: ff.Kernel,
    given: tuple[float, ...],
    size: Size,
    seed: Seed,
    dtype: Any,
    device: Any,
    out: Any,
) -> Any:
    key = seed_words(op, "seed", seed, 2)
    call, result = begin(op, size, dtype, device, out)
    kernel(result, *key, *[typed(result, value) for value in given], threads=result.size)
    return call.finish()


def gamma(
    shape: float,
    scale: float = 1.0,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Gamma draws, whose mean is `shape * scale`."""
    given = _shape("gamma", "shape", shape), parameter("gamma", "scale", scale, 0, _MOST)
    return _draw("gamma", gamma_draws, given, size, seed, dtype, device, out)


def chisquare(
    df: float, size: Size = None, seed: Seed = None, *, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Chi-square draws with `df` degrees of freedom."""
    given = _shape("chisquare", "df", df) / 2, 2.0
    return _draw("chisquare", gamma_draws, given, size, seed, dtype, device, out)


def beta(
    a: float,
    b: float,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Beta draws in [0, 1], whose mean is `a / (a + b)`."""
    given = _shape("beta", "a", a), _shape("beta", "b", b)
    return _draw("beta", beta_draws, given, size, seed, dtype, device, out)


def standard_t(
    df: float, size: Size = None, seed: Seed = None, *, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Draws from Student's t with `df` degrees of freedom."""
    given = (_shape("standard_t", "df", df) / 2,)
    return _draw("standard_t", student_draws, given, size, seed, dtype, device, out)


def f(
    dfnum: float,
    dfden: float,
    size: Size = None,
    seed: Seed = None,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Draws from the F distribution: the ratio of two chi-squares, each over its degrees of freedom."""
    given = _shape("f", "dfnum", dfnum) / 2, _shape("f", "dfden", dfden) / 2
    return _draw("f", f_draws, given, size, seed, dtype, device, out)
