"""The constant tables of the quasi-random sequences, on a device."""

from __future__ import annotations

import functools
import math
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold import lang as ff

SOBOL_DIMENSIONS = 21201
SOBOL_BITS = 32


def _joe_kuo(count: int) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]]:
    """The primitive polynomials and initial numbers. scripts/pack_sobol_numbers.py has the format."""
    with (resources.files(__package__) / "joe_kuo.npz").open("rb") as file, np.load(file) as data:
        polynomials = np.cumsum(data["gaps"][:count], dtype=np.int64)
        planes = np.unpackbits(data["planes"], axis=1, count=count)
    initial: list[NDArray[np.int64]] = []
    first = 0
    while first < len(planes):
        bits = len(initial)
        initial.append(1 + (2 << np.arange(bits)) @ planes[first : first + bits])
        first += bits
    return polynomials, initial


@functools.cache
def _directions(device: Any, count: int) -> ff.DeviceArray:
    polynomials, initial = _joe_kuo(count)
    degrees, columns = np.frexp(polynomials)[1] - 1, np.arange(count)
    numbers = np.zeros((SOBOL_BITS, count), np.int64)
    numbers[: len(initial)] = initial
    for bit in range(SOBOL_BITS):
        # Sobol's recurrence, for the dimensions that have run out of initial numbers.
        following = numbers[bit - degrees, columns]
        for back in range(1, min(bit, len(initial)) + 1):
            coefficients = (polynomials << back >> degrees) & (back <= degrees)
            following ^= coefficients * (numbers[bit - back] << back)
        numbers[bit] = np.where(bit < degrees, numbers[bit], following)
    numbers[:, 0] = 1
    fractions = numbers << np.arange(SOBOL_BITS)[::-1, None]
    return ff.asarray(fractions.astype(np.uint32), device=device)


@functools.cache
def _primes(device: Any, count: int) -> ff.DeviceArray:
    # Rosser's bound on the last of them, which holds from the sixth on.
    limit = math.ceil(count * math.log(count * math.log(count)))
    is_prime = np.ones(limit, np.bool_)
    is_prime[:2] = False
    for factor in range(2, math.isqrt(limit) + 1):
        if is_prime[factor]:
            is_prime[factor * factor :: factor] = False
    return ff.asarray(np.flatnonzero(is_prime)[:count].astype(np.uint32), device=device)


def _rounded(count: int) -> int:
    """So that a device keeps few tables."""
    return max(64, 1 << (count - 1).bit_length())


def sobol_directions(device: Any, count: int) -> ff.DeviceArray:
    """32-bit fractions, with a row for each bit and a column for at least `count` dimensions."""
    return _directions(device, min(_rounded(count), SOBOL_DIMENSIONS))


def primes(device: Any, count: int) -> ff.DeviceArray:
    """At least the first `count`."""
    return _primes(device, _rounded(count))
