"""Consecutive elements that one thread loads and stores together, which the compiler makes vectors."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

_VECTOR_BYTES = 16


def run_for(length: int, dtype: Any) -> int:
    """A vector's worth of elements, if that divides a row; or else one."""
    run: int = _VECTOR_BYTES // dtype.itemsize
    return 1 if length % run else run


@ff.func
def load_run(x: Any, row: Any, first: int, RUN: Const[int]) -> Any:
    """`row` has the indices of all axes but the last."""
    values: Any = ()
    for k in ff.unroll(range(RUN)):
        values = (*values, x[(*row, first + k)])
    return values


@ff.func
def store_run(out: Any, row: Any, first: int, values: Any) -> None:
    for k in ff.unroll(range(len(values))):
        out[(*row, first + k)] = values[k]
