"""What the special functions share. All of it serves f32 and f64, and plain Python computes in f64."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeVar

from fourfold import lang as ff
from fourfold.lang import f32, f64, i32, u32

from .coefficients import SIN_PI

# An f32 or an f64. The annotation `float` would mean f32.
Real: TypeAlias = Any
# Arguments of this type meet in one type, as an operator's operands do.
T = TypeVar("T")


@ff.func
def by_width(x: Real, narrow: Any, wide: Any) -> Any:
    """One of two constants, for the type of x."""
    return narrow if type(x) is f32 else wide


@ff.func
def real(number: Any) -> Real:
    return by_width(float(number), f32, f64)(number)


@ff.func
def epsilon(x: Real) -> Any:
    return by_width(x, 2.0**-23, 2.0**-52)


@ff.func
def least_normal(x: Real) -> Any:
    return by_width(x, 2.0**-126, 2.0**-1022)


@ff.func
def entry(x: Real, table: Any) -> Any:
    """The part of a table of `coefficients` that is for the type of x."""
    return by_width(x, table[0], table[1])


@ff.func
def polynomial(t: Real, table: Any) -> Real:
    terms = entry(t, table)
    offset = t - terms[0] if terms[0] else t
    total = type(t)(terms[-1])
    for k in ff.unroll(range(len(terms) - 2, 0, -1)):
        total = total * offset + terms[k]
    return total


@ff.func
def is_whole(x: Real) -> Any:
    return x == ff.floor(x)


@ff.func
def is_pole(x: Real) -> Any:
    """Whether x is 0, -1, -2, ..."""
    return x <= 0.0 and is_whole(x)


@ff.func
def fenced(x: Real) -> Real:
    """A finite x, in a form through which a WGSL driver can't regroup a sum."""
    return ff.fmin(x, 3.4e38) if type(x) is f32 else x


@ff.func
def times_square(x: Real, root: Real) -> Real:
    """`x root²` for a root that is not negative. It may be in range where the square is not."""
    # The sign changes nothing, but keeps a WGSL driver from squaring `root` first.
    return ff.copysign(x * root, x) * root


@ff.func
def modulo_two(x: Real) -> Real:
    """From -1 to 1, and exact. The explicit fma keeps a product that gave x from being fused into it."""
    return ff.fma(-2.0, ff.round(0.5 * x), x)


@ff.func
def long_modulo_two(head: Real, tail: Real) -> Real:
    """head + tail, less an even number. `head` is at least 1/2, and `tail` has what its rounding lost."""
    if type(head) is f32:
        bits = ff.bitcast(head, u32)
        return f32(i32(_mantissa(bits) << ((bits >> 23) - 120))) * 2.0**-30 + fenced(modulo_two(tail))
    return modulo_two(head) + modulo_two(tail)


@long_modulo_two.derivative
def _long_modulo_slopes(head: Real, tail: Real) -> Any:
    return 1.0, 1.0


@ff.func
def sin_pi(x: Real) -> Real:
    whole = ff.round(x)
    rest = x - whole
    sine = rest * polynomial(rest * rest, SIN_PI)
    return sine if is_whole(0.5 * whole) else -sine


@ff.func
def cos_pi(x: Real) -> Real:
    return sin_pi(0.5 - abs(modulo_two(x)))


@ff.func
def product_excess(a: Real, b: Real, near: Real) -> Real:
    """a b - near, with no cancellation, where `near` is a b to a few ULP. All are from 2^-30 to 2^120."""
    if type(a) is f32:
        # In integers, as a WGSL driver may regroup floats, and need not fuse an fma.
        a_bits, b_bits, near_bits = ff.bitcast(a, u32), ff.bitcast(b, u32), ff.bitcast(near, u32)
        exponent = (a_bits >> 23) + (b_bits >> 23)
        product = _mantissa(a_bits) * _mantissa(b_bits)
        excess = i32(product - (_mantissa(near_bits) << (((near_bits >> 23) + 150 - exponent) & 31)))
        return f32(excess) * ff.bitcast((exponent - 173) << 23, f32)
    a_head, b_head = f64(f32(a)), f64(f32(b))
    a_tail, b_tail = a - a_head, b - b_head
    return ff.fma(a_head, b_head, -near) + a_head * b_tail + a_tail * b_head + a_tail * b_tail


@product_excess.derivative
def _excess_slopes(a: Real, b: Real, near: Real) -> Any:
    """A rounding error has none."""
    return None, None, None


@ff.func
def _mantissa(bits: u32) -> u32:
    return (bits & 0x7FFFFF) | 0x800000
