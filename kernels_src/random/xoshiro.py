"""xoshiro256++ (Blackman and Vigna, 2021). Each thread jumps ahead to its own run of the one sequence."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from .calls import Size, begin, seed_words
from .variates import store_draws
from .words import Wide, Words8, add, constant, multiply_add, rotate_left, split, xor

T = TypeVar("T")
# Elements that a thread makes. A jump costs about as much as 256 do.
RUN = 256
# A run's number has this many bytes, and there is a jump for each value of each.
_BYTES = 3
# The step is linear over GF(2), with this characteristic polynomial.
_POLYNOMIAL = 0x1_0003C03C3F3ECB19_04B4EDCF26259F85_0280002BCEFD1A5E_9D116F2BB0F0F001
_GOLDEN, _ZERO = constant(0x9E3779B97F4A7C15, 2), constant(0, 2)
_MIXERS = ((30, constant(0xBF58476D1CE4E5B9, 2)), (27, constant(0x94D049BB133111EB, 2)))


@ff.func
def xor_shift_right(x: Wide, count: Const[int]) -> Wide:
    return xor(x, ((x[0] >> count) | (x[1] << (32 - count)), x[1] >> count))


@ff.func
def splitmix64(seed: Wide) -> Any:
    """The first four outputs of SplitMix64."""
    outputs: Any = ()
    for _ in ff.unroll(range(4)):
        seed = add(seed, _GOLDEN)
        mixed = seed
        for k in ff.unroll(range(2)):
            mixed = multiply_add(xor_shift_right(mixed, _MIXERS[k][0]), _MIXERS[k][1], _ZERO)
        outputs = (*outputs, xor_shift_right(mixed, 31))
    return outputs


@ff.func
def xoshiro_step(state: Any) -> Any:
    s0, s1, s2, s3 = state
    shifted = s1[0] << 17, (s1[1] << 17) | (s1[0] >> 15)
    s2, s3 = xor(s2, s0), xor(s3, s1)
    return xor(s0, s3), xor(s1, s2), xor(s2, shifted), rotate_left(s3, 45)


@ff.func
def xoshiro_quad(state: Any) -> Any:
    """Four outputs, and the state after them."""
    words: Any = ()
    for _ in ff.unroll(range(4)):
        words = (*words, add(rotate_left(add(state[0], state[3]), 23), state[0]))
        state = xoshiro_step(state)
    return words, state


@ff.func
def xoshiro_jump(state: Any, jumps: Array[u32], run: i32) -> Any:
    """The state at the start of a run. Each jump is a polynomial in the step, which is applied to it."""
    for place in range(_BYTES):
        digit = (run >> 8 * place) & 255
        if digit != 0:
            total: Any = (_ZERO, _ZERO, _ZERO, _ZERO)
            for power in range(256):
                if (jumps[place, digit, power // 32] >> u32(power % 32)) & 1 != 0:
                    a, b, c, d = total
                    total = xor(a, state[0]), xor(b, state[1]), xor(c, state[2]), xor(d, state[3])
                state = xoshiro_step(state)
            state = total
    return state


@ff.kernel
def xoshiro256_draws(
    out: Array[T], jumps: Array[u32], seed: Words8, is_state: bool, NORMAL: Const[bool]
) -> None:
    """Fills `out` with the sequence. Launch a thread for every 256 elements.

    `jumps[place, digit]` is x^(256^(place + 1) digit) modulo the step's characteristic polynomial.
    `seed` is the state, or else its first two words seed SplitMix64.
    """
    run = ff.global_id()
    state = (seed[0], seed[1]), (seed[2], seed[3]), (seed[4], seed[5]), (seed[6], seed[7])
    if not is_state:
        state = splitmix64(state[0])
    state = xoshiro_jump(state, jumps, run)
    for quad in range(run * (RUN // 4), min((run + 1) * (RUN // 4), (len(out) + 3) // 4)):
        words, state = xoshiro_quad(state)
        store_draws(out, quad, words, NORMAL)


xoshiro256_uniform_f32 = xoshiro256_draws.specialize(T=f32, NORMAL=False)


def _product(a: int, b: int) -> int:
    """Of two polynomials over GF(2), modulo the characteristic one."""
    total = 0
    for bit in f"{b:b}":
        total = (total << 1) ^ (_POLYNOMIAL if total >> 255 else 0) ^ (a if bit == "1" else 0)
    return total


@functools.cache
def jump_table(device: Any) -> ff.DeviceArray:
    rows, power = [], _product(1, 1 << RUN)
    for _ in range(_BYTES):
        unit, power = power, 1
        for _ in range(256):
            rows.append(split(power, 8))
            power = _product(power, unit)
    return ff.asarray(np.array(rows, np.uint32).reshape(_BYTES, 256, 8), device=device)


def _fill(op: str, normal: bool, shape: Size, seed: Any, dtype: Any, device: Any, out: Any) -> Any:
    is_state = bool(np.ndim(seed))
    words = seed_words(op, "seed", seed, 8, 4) if is_state else (*seed_words(op, "seed", seed, 2), *(0,) * 6)
    if is_state and not any(words):
        raise ValueError(f"{op}: 'seed' is a state of all zeros, which gives only zeros")
    call, result = begin(op, shape, dtype, device, out, name="shape")
    xoshiro256_draws(result, jump_table(call.device), words, is_state, normal, threads=-(-result.size // RUN))
    return call.finish()


def xoshiro256_uniform(
    shape: Size = None, seed: Any = None, *, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Uniforms in [0, 1), one from each output of xoshiro256++, in order.

    `seed` has 64 bits, from which SplitMix64 fills the state; or it is the state's four words.
    """
    return _fill("xoshiro256_uniform", False, shape, seed, dtype, device, out)


def xoshiro256_randn(
    shape: Size = None, seed: Any = None, *, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """Standard normals, by Box-Muller from each two draws of `xoshiro256_uniform`."""
    return _fill("xoshiro256_randn", True, shape, seed, dtype, device, out)
