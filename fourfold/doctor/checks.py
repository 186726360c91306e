"""Small kernels that drivers are known to get wrong, each with what NumPy makes of the same input."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import lang as ff
from ..lang import Array, f16, f32, i32, u8, u32

# What was computed, the device's results, NumPy's, and the relative error allowed.
Comparison = tuple[str, NDArray[Any], ArrayLike, float]
Check = Callable[[], Iterator[Comparison]]

_BLOCK, _BLOCKS = 128, 5
# Some drivers end a loop after 65,535.
_PASSES = 70_000
_MULTIPLIER = 1664525


def _pairs(values: ArrayLike, dtype: type) -> tuple[NDArray[Any], NDArray[Any]]:
    listed: NDArray[Any] = np.array(values, dtype)
    return np.repeat(listed, len(listed)), np.tile(listed, len(listed))


def _random(count: int) -> NDArray[np.int32]:
    return np.random.default_rng(0).integers(-1000, 1000, count, np.int32)


@ff.kernel
def _integers(x: Array[i32], y: Array[i32], out: Array[i32]) -> None:
    i = ff.global_id()
    a, b = x[i], y[i]
    out[0, i], out[1, i], out[2, i], out[3, i] = a // b, a % b, a << b, a >> b
    out[4, i], out[5, i], out[6, i] = i32(u32(a) * u32(b)), ff.mulhi(a, b), a % 7


def integers() -> Iterator[Comparison]:
    x, y = _pairs([0, 1, -1, 4, -2, 7, -9, 31, 32, 33, 65536, 2**31 - 1, 1 - 2**31], np.int32)
    out = np.zeros((7, len(x)), np.int32)
    _integers(x, y, out, threads=len(x))
    expected = {"//": x // y, "%": x % y, "<<": x << y, ">>": x >> y, "wrapping *": x * y}
    expected |= {"mulhi": x.astype(np.int64) * y >> 32, "% 7": x % 7}
    for got, (name, right) in zip(out, expected.items(), strict=True):
        yield name, got, right, 0


@ff.kernel
def _narrow(x: Array[i32], order: Array[i32], small: Array[u8], halves: Array[f16]) -> None:
    i = ff.global_id()
    small[order[i]], halves[order[i]] = x[i], f32(x[i] * 7)


def narrow_stores() -> Iterator[Comparison]:
    x = _random(4001)
    # Neighbours in memory are written from different blocks.
    order = np.random.default_rng(1).permutation(len(x)).astype(np.int32)
    small, halves = np.full(len(x), 0xFF, np.uint8), np.full(len(x), -1, np.float16)
    _narrow(x, order, small, halves, threads=len(x))
    yield "u8", small[order], x.astype(np.uint8), 0
    yield "f16", halves[order], (x * 7).astype(np.float16), 0


@ff.kernel(block=_BLOCK)
def _barriers(x: Array[i32], rounds: i32) -> None:
    row, t = ff.block_id(), ff.thread_id()
    common = ff.shared(i32, _BLOCK)
    for _ in range(rounds):
        common[t] = x[row, _BLOCK - 1 - t]
        ff.barrier()
        x[row, t] += common[(t + 37) % _BLOCK]
        ff.barrier()


def barriers() -> Iterator[Comparison]:
    x = expected = _random(_BLOCKS * _BLOCK).reshape(_BLOCKS, _BLOCK)
    for _ in range(5):
        expected = expected + np.roll(expected[:, ::-1], -37, axis=1)
    _barriers(x, 5, blocks=_BLOCKS)
    yield "an exchange through shared and global memory", x, expected, 0


@ff.kernel(block=_BLOCK)
def _collectives(x: Array[i32], out: Array[i32]) -> None:
    i = ff.block_id() * _BLOCK + ff.thread_id()
    out[0, i], out[1, i], out[2, i] = ff.block_sum(x[i]), ff.block_max(x[i]), ff.block_scan(x[i])
    out[3, i], out[4, i] = ff.subgroup_sum(x[i]), ff.subgroup_shuffle(x[i], ff.subgroup_lane() + 1)
    out[5, i] = ff.subgroup_size()


def collectives() -> Iterator[Comparison]:
    x, out = _random(_BLOCKS * _BLOCK), np.zeros((6, _BLOCKS * _BLOCK), np.int32)
    _collectives(x, out, blocks=_BLOCKS)
    size = math.gcd(int(out[5, 0]), 32)
    blocks, subgroups = x.reshape(-1, _BLOCK), x.reshape(-1, size)
    yield "subgroup_size", out[5], size, 0
    yield "block_sum", out[0], blocks.sum(1).repeat(_BLOCK), 0
    yield "block_max", out[1], blocks.max(1).repeat(_BLOCK), 0
    yield "block_scan", out[2], blocks.cumsum(1).ravel(), 0
    yield "subgroup_sum", out[3], subgroups.sum(1).repeat(size), 0
    yield "subgroup_shuffle", out[4], np.roll(subgroups, -1, axis=1).ravel(), 0


@ff.kernel
def _atomics(x: Array[i32], totals: Array[i32], sums: Array[f32], tickets: Array[i32]) -> None:
    i = ff.global_id()
    tickets[i] = ff.atomic_add(totals, 0, 1)
    ff.atomic_min(totals, 1, x[i])
    ff.atomic_xor(totals, 2, x[i])
    ff.atomic_add(sums, i % 16, f32(x[i]))


def atomics() -> Iterator[Comparison]:
    x = _random(4096)
    totals, sums, tickets = np.zeros(3, np.int32), np.zeros(16, np.float32), np.zeros_like(x)
    _atomics(x, totals, sums, tickets, threads=len(x))
    yield "add, min and xor", totals, [len(x), x.min(), np.bitwise_xor.reduce(x)], 0
    yield "the old values", np.sort(tickets), np.arange(len(x)), 0
    yield "add on f32", sums, x.reshape(-1, 16).sum(0), 0


@ff.kernel
def _specials(x: Array[f32], y: Array[f32], out: Array[f32], whole: Array[i32]) -> None:
    i = ff.global_id()
    a, b = x[i], y[i]
    out[0, i], out[1, i], out[2, i], out[3, i] = max(a, b), ff.fmin(a, b), a + b, ff.round(a)
    out[4, i], out[5, i], out[6, i] = f32(ff.isnan(a)), f32(a != b), f32(a < b)
    whole[i] = i32(a)


def nan_handling() -> Iterator[Comparison]:
    x, y = _pairs([0, 2.5, -3.5, 5e9, -5e9, math.inf, -math.inf, math.nan], np.float32)
    out, whole = np.zeros((7, len(x)), np.float32), np.zeros(len(x), np.int32)
    _specials(x, y, out, whole, threads=len(x))
    expected = {"max": np.maximum(x, y), "fmin": np.fmin(x, y), "+": x + y, "round": np.rint(x)}
    expected |= {"isnan": np.isnan(x), "!=": x != y, "<": x < y}
    for got, (name, right) in zip(out, expected.items(), strict=True):
        yield name, got, right, 0
    yield "i32()", whole, np.trunc(np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1)), 0


@ff.kernel
def _maths(x: Array[f32], out: Array[f32]) -> None:
    i = ff.global_id()
    out[0, i], out[1, i] = ff.exp(x[i]), ff.tanh(x[i] * 4)
    out[2, i], out[3, i] = ff.sin(x[i] * 8192), ff.log(ff.abs(x[i]))


def maths() -> Iterator[Comparison]:
    x, out = np.linspace(-80, 80, 1000, dtype=np.float32), np.zeros((4, 1000), np.float32)
    _maths(x, out, threads=len(x))
    wide, ulp = x.astype(np.float64), 2.0**-23
    yield "exp", out[0], np.exp(wide), 4 * ulp
    yield "tanh", out[1], np.tanh(wide * 4), 6 * ulp
    yield "sin", out[2], np.sin(wide * 8192), 4 * ulp
    yield "log", out[3], np.log(np.abs(wide)), 4 * ulp


@ff.kernel
def _long_loop(out: Array[u32], passes: i32) -> None:
    state = u32(1)
    for _ in range(passes):
        state *= _MULTIPLIER
    out[0] = state


def long_loops() -> Iterator[Comparison]:
    out = np.zeros(1, np.uint32)
    _long_loop(out, _PASSES, threads=1)
    yield f"a loop of {_PASSES:,} passes", out, pow(_MULTIPLIER, _PASSES, 2**32), 0


CHECKS: dict[str, Check] = {
    "integers": integers,
    "narrow stores": narrow_stores,
    "barriers": barriers,
    "collectives": collectives,
    "atomics": atomics,
    "NaN handling": nan_handling,
    "maths": maths,
    "long loops": long_loops,
}


def first_difference(check: Check) -> str | None:
    """Run a check on the current device, and say where it first departs from NumPy."""
    with np.errstate(all="ignore"):
        for name, got, expected, tolerance in check():
            right = np.broadcast_to(expected, got.shape).ravel()
            wrong = ~np.isclose(got.ravel().astype(np.float64), right, tolerance, 0, equal_nan=True)
            if wrong.any():
                at = wrong.argmax()
                return f"{name} gave {got.flat[at]}, not {right[at]} ({wrong.sum()} of {got.size} are wrong)"
    return None
