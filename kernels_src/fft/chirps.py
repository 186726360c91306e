"""The chirp of Bluestein's method, which turns a transform of any length into a convolution."""

from __future__ import annotations

from fourfold import lang as ff
from fourfold.lang import Array, i32, u32

from .roots import conjugate, root


@ff.func
def square_modulo(k: u32, modulus: u32, high: u32, low: u32) -> u32:
    """k * k % modulus, for k < modulus <= 2^30. `high` and `low` are the words of (2^64 - 1) // modulus."""
    # The quotient is short by one at most, so the remainder fits a word, though the products wrap.
    quotient = ff.mulhi(k, k * high + ff.mulhi(k, low))
    rest = k * k - quotient * modulus
    return rest - modulus if rest >= modulus else rest


@ff.kernel
def fft_chirp(out: Array[ff.vec2], n: i32, high: u32, low: u32) -> None:
    """exp(i pi k^2 / n) for |k| < n, wrapped around `out`, and zeros between. Launch a thread for each.

    `high` and `low` are the words of (2^64 - 1) // 2n.
    """
    index = ff.global_id()
    k = min(index, len(out) - index)
    if k < n:
        out[index] = conjugate(root(i32(square_modulo(u32(k), u32(2 * n), high, low)), 2 * n))
    else:
        out[index] = ff.vec2(0.0)


def reciprocal_words(modulus: int) -> tuple[int, int]:
    return divmod((2**64 - 1) // modulus, 2**32)
