"""PCG64 (O'Neill, 2014): a 128-bit linear congruential generator with the XSL-RR output."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from .calls import Seed, Size, begin, seed_words
from .variates import store_draws
from .words import Wide, Words4, add, advanced, constant, multiply_add

T = TypeVar("T")
# So that stores coalesce, LANES threads take the quads of a stretch in turn. Each takes PASSES of them.
LANES = 32
PASSES = 64

_M = 0x2360ED051FC65DA44385DF649FCCF645
_MULTIPLIER, _ZERO = constant(_M, 4), constant(0, 4)
# From a quad's last state to the first of the thread's next: state * _LEAP + increment * _LEAP_SUM.
_LEAP_STEPS = 4 * LANES - 3
_LEAP, _LEAP_SUM = constant(_M**_LEAP_STEPS, 4), constant((_M**_LEAP_STEPS - 1) // (_M - 1), 4)


@ff.func
def pcg64_jump(state: Words4, increment: Words4, steps: i32) -> Any:
    """The state that many steps later, by repeated squaring of the step."""
    factor: Any = _MULTIPLIER
    while steps > 0:
        if steps & 1 != 0:
            state = multiply_add(state, factor, increment)
        increment = multiply_add(increment, factor, increment)
        factor = multiply_add(factor, factor, _ZERO)
        steps >>= 1
    return state


@ff.func
def pcg64_output(state: Words4) -> Wide:
    low, high = state[0] ^ state[2], state[1] ^ state[3]
    if state[3] >> 31 != 0:
        low, high = high, low
    turn = (state[3] >> 26) & 31
    # Two shifts, so that neither is by the whole width.
    return (low >> turn) | (high << 1 << (31 - turn)), (high >> turn) | (low << 1 << (31 - turn))


@ff.kernel
def pcg64_draws(out: Array[T], seed: Words4, stream: Words4, NORMAL: Const[bool]) -> None:
    """Fills `out` with the sequence. Launch 32 threads for every 8,192 elements."""
    first = ff.global_id() // LANES * (LANES * PASSES) + ff.global_id() % LANES
    increment = advanced(add(stream, stream), u32(1))
    leap_increment = multiply_add(increment, _LEAP_SUM, _ZERO)
    # Seeding takes a step, and so does each output before it is made.
    state = pcg64_jump(add(seed, increment), increment, 4 * first + 2)
    for quad in range(first, min(first + LANES * PASSES, (len(out) + 3) // 4), LANES):
        second = multiply_add(state, _MULTIPLIER, increment)
        third = multiply_add(second, _MULTIPLIER, increment)
        fourth = multiply_add(third, _MULTIPLIER, increment)
        words = pcg64_output(state), pcg64_output(second), pcg64_output(third), pcg64_output(fourth)
        store_draws(out, quad, words, NORMAL)
        state = multiply_add(fourth, _LEAP, leap_increment)


pcg64_uniform_f32 = pcg64_draws.specialize(T=f32, NORMAL=False)


def _fill(
    op: str, normal: bool, shape: Size, seed: Seed, stream: Any, dtype: Any, device: Any, out: Any
) -> Any:
    words = seed_words(op, "seed", seed, 4), seed_words(op, "stream", stream, 4)
    call, result = begin(op, shape, dtype, device, out, name="shape")
    pcg64_draws(result, *words, normal, threads=-(-result.size // (4 * LANES * PASSES)) * LANES)
    return call.finish()


def pcg64_uniform(
    shape: Size = None,
    seed: Seed = None,
    stream: Seed = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Uniforms in [0, 1), one from each output of PCG64, in order. `seed` and `stream` have 128 bits."""
    return _fill("pcg64_uniform", False, shape, seed, stream, dtype, device, out)


def pcg64_randn(
    shape: Size = None,
    seed: Seed = None,
    stream: Seed = 0,
    *,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    """Standard normals, by Box-Muller from each two draws of `pcg64_uniform`."""
    return _fill("pcg64_randn", True, shape, seed, stream, dtype, device, out)
