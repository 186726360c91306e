"""Unsigned integers of 64 bits and more, as tuples of u32 with the lowest first. WGSL has nothing wider."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, u32

Wide = tuple[u32, u32]
Words4 = tuple[u32, u32, u32, u32]
Words8 = tuple[u32, u32, u32, u32, u32, u32, u32, u32]


def split(number: int, count: int) -> tuple[int, ...]:
    """The lowest `count` words of a Python integer."""
    return tuple([(number >> shift) & 0xFFFFFFFF for shift in range(0, 32 * count, 32)])


def constant(number: int, count: int) -> tuple[int, ...]:
    """As `split`, typed for a kernel's enclosing scope."""
    return tuple(map(u32, split(number, count)))


@ff.func
def add(a: Any, b: Any) -> Any:
    """The sum of two numbers of one length, which wraps."""
    total: Any = ()
    carry = u32(0)
    for k in ff.unroll(range(len(a))):
        partial = a[k] + b[k]
        word = partial + carry
        carry = u32((partial < a[k]) | (word < carry))
        total = (*total, word)
    return total


@ff.func
def advanced(counter: Any, count: u32) -> Any:
    """`counter + count`, which wraps."""
    total: Any = ()
    carry = count
    for word in counter:
        moved = word + carry
        carry = u32(moved < carry)
        total = (*total, moved)
    return total


@ff.func
def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, which wraps at the length of `c`."""
    total = c
    for i in ff.unroll(range(len(a))):
        row: Any = ()
        carry = u32(0)
        for k in ff.unroll(range(len(c))):
            word = total[k]
            if k >= i:
                word += carry
                carry = u32(word < carry)
                if k - i < len(b):
                    low = a[i] * b[k - i]
                    word += low
                    carry += ff.mulhi(a[i], b[k - i]) + u32(word < low)
            row = (*row, word)
        total = row
    return total


@ff.func
def xor(a: Wide, b: Wide) -> Wide:
    return a[0] ^ b[0], a[1] ^ b[1]


@ff.func
def rotate_left(x: Wide, count: Const[int]) -> Wide:
    low, high = (x[1], x[0]) if count >= 32 else x
    if count % 32 == 0:
        return low, high
    return (
        (low << count % 32) | (high >> (32 - count % 32)),
        (high << count % 32) | (low >> (32 - count % 32)),
    )


@ff.func
def below(bits: Words4, bound: u32) -> u32:
    """A uniform integer under `bound`, from 128 random bits. No probability is off by 2^-128."""
    return u32(multiply_add(bits, (bound,), (u32(0), u32(0), u32(0), u32(0), u32(0)))[4])
