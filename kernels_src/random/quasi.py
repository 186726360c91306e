"""Points that fill the unit cube evenly."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, f64, i32, u32

from ..arguments import dtypes, integer
from .calls import Seed, begin, seed_words
from .philox import quad_for
from .shuffles import permute_rows
from .tables import SOBOL_DIMENSIONS, primes, sobol_directions
from .variates import uniform

T = TypeVar("T")
# For Sobol points, LANES threads take the points of a stretch in turn. Each takes PASSES of them.
LANES = 32
PASSES = 16
_TYPES = dtypes(f32, f64)
_SEQUENCE_LENGTH = 2**32
_HALTON_DIMENSIONS = 2**20
# f32 has this many evenly spaced values in [0, 1).
_GRID = 2**24


@ff.kernel
def sobol_points(out: Array[T], directions: Array[u32], skip: u32) -> None:
    """`directions[b, j]` is direction number b of dimension j. Launch `(32 ceil(n / 512), d)` threads."""
    first, j = ff.global_id(0) // LANES * (LANES * PASSES) + ff.global_id(0) % LANES, ff.global_id(1)
    x, code = u32(0), u32(0)
    for i in range(first, min(first + LANES * PASSES, out.shape[0]), LANES):
        # After a thread's first point, only two bits of the Gray code change.
        index = skip + u32(i)
        changed = code ^ index ^ (index >> 1)
        code ^= changed
        while changed != 0:
            x ^= directions[ff.ctz(changed), j]
            changed &= changed - 1
        out[i, j] = uniform((u32(0), x), out.dtype)


@ff.kernel
def halton_points(out: Array[T], bases: Array[u32], skip: u32) -> None:
    """Launch `out.shape` threads."""
    i, j = ff.global_id(0), ff.global_id(1)
    Real: Any = out.dtype
    # All digits but the last are reversed in integers. Those stay below the index, so they fit.
    rest, base, mirrored, scale = skip + u32(i), bases[j], u32(0), u32(1)
    while rest >= base:
        quotient = rest // base
        mirrored = mirrored * base + (rest - quotient * base)
        rest, scale = quotient, scale * base
    x = (Real(mirrored) + Real(rest) / Real(base)) / Real(scale)
    out[i, j] = x if Real is f64 else min(x, 1.0 - 1.0 / _GRID)


@ff.func
def first_on_grid(stratum: u32, n: u32) -> u32:
    """ceil(2^24 stratum / n), by long division."""
    quotient, rest = u32(0), stratum
    for _ in ff.unroll(range(3)):
        digit = (rest << 8) // n
        quotient, rest = (quotient << 8) + digit, (rest << 8) - digit * n
    return quotient + u32(rest != 0)


@ff.kernel
def hypercube_points(out: Array[T], strata: Array[i32], key0: u32, key1: u32) -> None:
    """A point at random in the stratum `strata[j, i]` of n. Launch `out.shape` threads."""
    i, j = ff.global_id(0), ff.global_id(1)
    n, stratum = u32(out.shape[0]), u32(strata[j, i])
    word = quad_for((key0, key1), i * out.shape[1] + j, 0, 0, out.dtype is f64)[0]
    # Points keep clear of the edges by enough that a rounded `n * x` stays in the stratum too.
    if out.dtype is f64:
        margin = f64(n) * 2.0**-50
        out[i, j] = (f64(stratum) + margin + (1.0 - 2.0 * margin) * uniform(word, f64)) / f64(n)
    else:
        first = first_on_grid(stratum, n)
        out[i, j] = f32(first + ff.mulhi(word[1], first_on_grid(stratum + 1, n) - first - 1)) * (1.0 / _GRID)


sobol_f32 = sobol_points.specialize(T=f32)
halton_f32 = halton_points.specialize(T=f32)
latin_hypercube_f32 = hypercube_points.specialize(T=f32)


def _stretch(op: str, n: Any, d: Any, skip: Any, dimensions: int) -> tuple[int, int, int]:
    n = integer(op, "n", n, 0, _SEQUENCE_LENGTH)
    return n, integer(op, "d", d, 0, dimensions), integer(op, "skip", skip, 0, _SEQUENCE_LENGTH - n)


def sobol(n: int, d: int, skip: int = 0, *, dtype: Any = None, device: Any = None, out: Any = None) -> Any:
    """`n` points of Sobol's sequence in `d` dimensions, after the first `skip`. They are not scrambled."""
    n, d, skip = _stretch("sobol", n, d, skip, SOBOL_DIMENSIONS)
    call, result = begin("sobol", (n, d), dtype, device, out, _TYPES)
    if result.size:
        threads = min(n, -(-n // (LANES * PASSES)) * LANES), d
        sobol_points(result.reshape(n, d), sobol_directions(call.device, d), skip, threads=threads)
    return call.finish()


def halton(n: int, d: int, skip: int = 0, *, dtype: Any = None, device: Any = None, out: Any = None) -> Any:
    """`n` points of Halton's sequence in `d` dimensions, after the first `skip`. They are not scrambled."""
    n, d, skip = _stretch("halton", n, d, skip, _HALTON_DIMENSIONS)
    call, result = begin("halton", (n, d), dtype, device, out, _TYPES)
    if result.size:
        halton_points(result.reshape(n, d), primes(call.device, d), skip, threads=(n, d))
    return call.finish()


def latin_hypercube(
    n: int, d: int, seed: Seed = None, *, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """`n` random points in `d` dimensions, with one in each of the `n` equal strata of every axis."""
    op = "latin_hypercube"
    n, d, key = integer(op, "n", n, 0), integer(op, "d", d, 0), seed_words(op, "seed", seed, 2)
    call, result = begin(op, (n, d), dtype, device, out, _TYPES)
    if result.dtype.itemsize == 4 and n > _GRID:
        raise ValueError(f"{op}: 'n' must be at most {_GRID} in f32, not {n}; f64 has room for more strata")
    if result.size:
        permute_rows(call, strata := call.empty((d, n), i32), key)
        hypercube_points(result.reshape(n, d), strata, *key, threads=(n, d))
    return call.finish()
