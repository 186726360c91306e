"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), which all the distributions draw from."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32, u32

from .calls import Seed, Size, begin, seed_words
from .variates import store_draws
from .words import Wide, Words4, advanced

T = TypeVar("T")
# Each thread works out the round keys once, and a GPU starts blocks only so fast. So once there are
# enough threads to fill one, each takes more quads instead, up to a limit that keeps the last wave short.
FULL_GRID = 2**19
MAX_QUADS_PER_THREAD = 8


@ff.func
def philox4x32(counter: Words4, key: Wide) -> Words4:
    """The four random words for a counter and a key."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in ff.unroll(range(10)):
        c0, c1, c2, c3 = (
            ff.mulhi(c2, u32(0xCD9E8D57)) ^ c1 ^ k0,
            c2 * 0xCD9E8D57,
            ff.mulhi(c0, u32(0xD2511F53)) ^ c3 ^ k1,
            c0 * 0xD2511F53,
        )
        k0 += 0x9E3779B9
        k1 += 0xBB67AE85
    return c0, c1, c2, c3


@ff.func
def philox_quad(key: Wide, start: Words4, quad: i32, WIDE: Const[bool]) -> Any:
    """Four 64-bit words. Unless `WIDE`, one block gives their high halves, and the low ones are 0."""
    if WIDE:
        a, b, c, d = philox4x32(advanced(start, 2 * u32(quad)), key)
        e, f, g, h = philox4x32(advanced(start, 2 * u32(quad) + 1), key)
        return (a, b), (c, d), (e, f), (g, h)
    a, b, c, d = philox4x32(advanced(start, u32(quad)), key)
    return (u32(0), a), (u32(0), b), (u32(0), c), (u32(0), d)


@ff.func
def quad_for(key: Wide, index: i32, attempt: i32, stream: i32, WIDE: Const[bool]) -> Any:
    """Words that belong to one attempt at one result, whichever thread makes it."""
    return philox_quad(key, (u32(0), u32(attempt), u32(stream), u32(0)), index, WIDE)


@ff.kernel
def philox_draws(
    out: Array[T], key0: u32, key1: u32, c0: u32, c1: u32, c2: u32, c3: u32, NORMAL: Const[bool]
) -> None:
    """Fills `out`, from the block at counter `c` on. Any number of threads gives the same result."""
    for quad in range(ff.global_id(), (len(out) + 3) // 4, ff.grid_size()):
        store_draws(out, quad, philox_quad((key0, key1), (c0, c1, c2, c3), quad, out.dtype is f64), NORMAL)


philox_uniform_f32 = philox_draws.specialize(T=f32, NORMAL=False)
philox_randn_f32 = philox_draws.specialize(T=f32, NORMAL=True)


def threads_for_quads(result: ff.DeviceArray) -> int:
    quads = (result.size + 3) // 4
    if quads <= FULL_GRID or result.device.kind != "gpu":
        return quads
    return max(FULL_GRID, quads // (32 * MAX_QUADS_PER_THREAD) * 32)


def _fill(
    op: str, normal: bool, shape: Size, key: Any, counter: Any, dtype: Any, device: Any, out: Any
) -> Any:
    words = *seed_words(op, "key", key, 2, 2), *seed_words(op, "counter", counter, 4, 4)
    call, result = begin(op, shape, dtype, device, out, name="shape")
    philox_draws(result, *words, normal, threads=threads_for_quads(result))
    return call.finish()


def philox_uniform(
    shape: Size = None,
    key: Any = None,
    counter: Any = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Uniforms in [0, 1) from Philox4x32-10, with a 64-bit key. Block `counter + i` gives four."""
    return _fill("philox_uniform", False, shape, key, counter, dtype, device, out)


def philox_randn(
    shape: Size = None,
    key: Any = None,
    counter: Any = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Standard normals, by Box-Muller from each two draws of `philox_uniform`."""
    return _fill("philox_randn", True, shape, key, counter, dtype, device, out)


def _from_seed(
    op: str, normal: bool, size: Any, more: Any, seed: Seed, dtype: Any, device: Any, out: Any
) -> Any:
    key = seed_words(op, "seed", seed, 2)
    call, result = begin(op, (size, *more) if more else size, dtype, device, out)
    philox_draws(result, *key, 0, 0, 0, 0, normal, threads=threads_for_quads(result))
    return call.finish()


def rand(
    size: Size = None, *more: int, seed: Seed = None, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Uniforms in [0, 1). The size is a tuple, or an argument for each axis."""
    return _from_seed("rand", False, size, more, seed, dtype, device, out)


def randn(
    size: Size = None, *more: int, seed: Seed = None, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Standard normals. The size is a tuple, or an argument for each axis."""
    return _from_seed("randn", True, size, more, seed, dtype, device, out)
