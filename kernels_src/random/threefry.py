"""Threefry4x64-20 (Salmon, Moraes, Dror and Shaw, 2011)."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, u32

from .calls import Size, begin, seed_words
from .variates import store_draws
from .words import Words8, add, advanced, constant, rotate_left, xor

T = TypeVar("T")
_PARITY = constant(0x1BD11BDAA9FC1A22, 2)
_ROTATIONS = ((14, 16), (52, 57), (23, 40), (5, 37), (25, 33), (46, 12), (58, 22), (32, 32))


@ff.func
def threefry4x64(counter: Words8, key: Words8) -> Any:
    """The four random 64-bit words for a counter and a key."""
    keys: Any = ((key[0], key[1]), (key[2], key[3]), (key[4], key[5]), (key[6], key[7]))
    keys = (*keys, xor(xor(xor(keys[0], keys[1]), xor(keys[2], keys[3])), (_PARITY[0], _PARITY[1])))
    x0, x1 = add((counter[0], counter[1]), keys[0]), add((counter[2], counter[3]), keys[1])
    x2, x3 = add((counter[4], counter[5]), keys[2]), add((counter[6], counter[7]), keys[3])
    for s in ff.unroll(range(1, 6)):
        for r in ff.unroll(range(4 * s - 4, 4 * s)):
            x0, x2 = add(x0, x1), add(x2, x3)
            x3, x1 = (
                xor(rotate_left(x1, _ROTATIONS[r % 8][0]), x0),
                xor(rotate_left(x3, _ROTATIONS[r % 8][1]), x2),
            )
        x0, x1, x2 = add(x0, keys[s % 5]), add(x1, keys[(s + 1) % 5]), add(x2, keys[(s + 2) % 5])
        x3 = add(x3, advanced(keys[(s + 3) % 5], u32(s)))
    return x0, x1, x2, x3


@ff.kernel
def threefry_draws(out: Array[T], key: Words8, counter: Words8, NORMAL: Const[bool]) -> None:
    """Fills `out`, from the block at `counter` on. Launch a thread for every 4 elements."""
    quad = ff.global_id()
    store_draws(out, quad, threefry4x64(advanced(counter, u32(quad)), key), NORMAL)


threefry_uniform_f32 = threefry_draws.specialize(T=f32, NORMAL=False)


def _fill(
    op: str, normal: bool, shape: Size, key: Any, counter: Any, dtype: Any, device: Any, out: Any
) -> Any:
    key, counter = seed_words(op, "key", key, 8, 4), seed_words(op, "counter", counter, 8, 4)
    call, result = begin(op, shape, dtype, device, out, name="shape")
    threefry_draws(result, key, counter, normal, threads=(result.size + 3) // 4)
    return call.finish()


def threefry_uniform(
    shape: Size = None,
    key: Any = None,
    counter: Any = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Uniforms in [0, 1) from Threefry4x64-20, with a 256-bit key. Block `counter + i` gives four."""
    return _fill("threefry_uniform", False, shape, key, counter, dtype, device, out)


def threefry_randn(
    shape: Size = None,
    key: Any = None,
    counter: Any = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Standard normals, by Box-Muller from each two draws of `threefry_uniform`."""
    return _fill("threefry_randn", True, shape, key, counter, dtype, device, out)
