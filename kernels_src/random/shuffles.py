"""Random orders: a sort by random keys, and then a shuffle of whatever ties."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from ..arguments import integer
from ..sorting.sort import sort
from .calls import INDICES, Seed, begin, seed_words
from .philox import philox4x32, threads_for_quads
from .variates import store_quad
from .words import below

# The key of a category that must not be drawn.
NEVER = 0xFFFFFFFF
# A word of the counter keeps the draws of these steps apart, and from those of their callers.
_KEY_STREAM, _TIE_STREAM = 1, 2


@ff.kernel
def shuffle_keys(keys: Array[u32], key0: u32, key1: u32) -> None:
    """Random words. Any number of threads gives the same result."""
    for quad in range(ff.global_id(), (len(keys) + 3) // 4, ff.grid_size()):
        store_quad(keys, quad, philox4x32((u32(quad), u32(0), u32(_KEY_STREAM), u32(0)), (key0, key1)))


@ff.kernel
def shuffle_ties(
    keys: Array[u32], order: Array[i32], out: Array[i32], key0: u32, key1: u32, WEIGHTED: Const[bool]
) -> None:
    """Each row of `order`, shuffled where its sorted `keys` tie. Launch `out.shape` threads."""
    row, first = ff.global_id(0), ff.global_id(1)
    key = keys[row, first]
    if WEIGHTED and key == NEVER:
        ff.fail(ValueError, "categorical: without replacement, 'probs' needs at least 'n' weights above 0")
        out[row, first] = order[row, first]
    elif first == 0 or keys[row, first - 1] != key:
        out[row, first] = order[row, first]
        # Fisher and Yates's shuffle, inside out, so that what it would put past the end is never needed.
        last = first + 1
        while last < keys.shape[1] and keys[row, last] == key:
            bits = philox4x32((u32(last), u32(row), u32(_TIE_STREAM), u32(0)), (key0, key1))
            place = first + i32(below(bits, u32(last - first + 1)))
            if place < last < out.shape[1]:
                out[row, last] = out[row, place]
            if place < out.shape[1]:
                out[row, place] = order[row, last]
            last += 1


shuffle_ties_i32 = shuffle_ties.specialize(WEIGHTED=False)


def order_by(keys: ff.DeviceArray, out: ff.DeviceArray, key: tuple[Any, ...], weighted: bool) -> None:
    """Each row's first indices in the order of its keys. A stable sort alone would favour low ones."""
    shuffle_ties(*sort(keys, return_indices=True), out, *key, weighted, threads=out.shape)


def permute_rows(call: ff.Operands, out: ff.DeviceArray, key: tuple[Any, ...]) -> None:
    """Fill each row with a permutation of its own."""
    keys = call.empty((out.size,), u32)
    shuffle_keys(keys, *key, threads=threads_for_quads(keys))
    order_by(keys.reshape(out.shape), out, key, False)


def permutation(n: int, seed: Seed = None, *, device: Any = None, out: Any = None) -> Any:
    """The numbers below `n` in a random order, as i32."""
    op = "permutation"
    n, key = integer(op, "n", n, 0), seed_words(op, "seed", seed, 2)
    call, result = begin(op, n, None, device, out, INDICES)
    if n:
        permute_rows(call, result[None], key)
    return call.finish()
