"""Dropout. Element `i`, in row-major order, takes word `i % 4` of Philox's block `i // 4`."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, u32

from ..arguments import FLOATS, check_array, check_dtype
from ..random.calls import parameter, seed_words
from ..random.philox import philox4x32
from ..tokens.runs import load_run

__all__ = ["dropout", "dropout_backward"]

T = TypeVar("T")


@ff.kernel
def drop(
    x: Array[T],
    out: Array[T],
    key0: u32,
    key1: u32,
    least: u32,
    scale: T,
    RUN: Const[int],
    WHOLE: Const[bool],
) -> None:
    """Keeps and scales the elements whose word is at least `least`. Launch a thread for each `RUN`.

    `WHOLE` says that `RUN` divides the length.
    """
    first = ff.global_id() * RUN
    if WHOLE:
        values = load_run(x, (), first, RUN)
    for block in ff.unroll(range(RUN // 4)):
        words = philox4x32((u32(first // 4 + block), u32(0), u32(0), u32(0)), (key0, key1))
        for k in ff.unroll(range(4 * block, 4 * block + 4)):
            if WHOLE or first + k < len(x):
                scaled = (values[k] if WHOLE else x[first + k]) * scale
                out[first + k] = scaled if words[k % 4] >= least else 0.0


dropout_f32 = drop.specialize(T=f32, RUN=4, WHOLE=False)


def dropout(
    x: Any, p: float = 0.5, seed: int | None = None, training: bool = True, *, out: Any = None
) -> Any:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    A seed gives one mask on every device and for every type.
    """
    call = ff.Operands("dropout", x=x, out=out)
    check_dtype("dropout", "x", call.arrays[0], FLOATS)
    return _drop_first("dropout", call, p, seed, training)


def dropout_backward(
    dy: Any, x: Any, p: float = 0.5, seed: int | None = None, training: bool = True, *, out: Any = None
) -> Any:
    """`dy` under the same mask, so it needs the `seed` that `dropout` was given."""
    op = "dropout_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    check_dtype(op, "x", x, FLOATS)
    check_array(op, "dy", dy, x.dtype, x.shape)
    if seed is None and training and 0.0 < parameter(op, "p", p, -math.inf, math.inf) < 1.0:
        raise ValueError(
            f"{op}: the mask can't be drawn again without a 'seed'. Give dropout and this the same one"
        )
    return _drop_first(op, call, p, seed, training)


def _drop_first(op: str, call: ff.Operands, p: float, seed: Any, training: bool) -> Any:
    x = call.arrays[0]
    p = parameter(op, "p", p, -math.inf, math.inf)
    key = seed_words(op, "seed", seed, 2) if training else ()
    result = call.output(x.shape, x.dtype, in_place=True)
    if not training or p <= 0.0:
        result[...] = x
    elif p >= 1.0:
        result[...] = 0
    elif x.size:
        run = 8 if x.dtype.itemsize == 2 else 4
        least, scale = int(p * 2**32), 1.0 / (1.0 - p)
        flat = x.reshape(-1), result.reshape(-1)
        drop(*flat, *key, least, scale, run, x.size % run == 0, threads=-(-x.size // run))
    return call.finish()
