"""Which signed integer operations overflow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dsl import ops
from ...dsl.types import I32


def _lowest(values: Any) -> Any:
    return values == np.iinfo(values.dtype).min


def _product(a: Any, b: Any, result: Any) -> Any:
    # Wrapping moves a product by at least half of itself, and rounding by far less.
    near = a.astype(np.float64) * b
    return np.abs(near - result) > np.abs(near) / 4


def _sum(a: Any, b: Any, result: Any) -> Any:
    return (a ^ result) & (b ^ result) < 0


def _packed_dot(a: Any, b: Any, total: Any, result: Any) -> Any:
    return _sum(ops.evaluate("dot4_i8", (a, b, np.int32(0)), I32), total, result)


# Each operation's spelling, and a test that takes its operands and its wrapped result.
_TESTS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("{} + {}", _sum),
    "sub": ("{} - {}", lambda a, b, result: (a ^ b) & (a ^ result) < 0),
    "mul": ("{} * {}", _product),
    "floordiv": ("{} // {}", lambda a, b, result: _lowest(a) & (b == -1)),
    "neg": ("-({})", lambda a, result: _lowest(a)),
    "abs": ("abs({})", lambda a, result: _lowest(a)),
    "dot4_i8": ("dot4_i8({}, {}, {})", _packed_dot),
}


def overflows(op: str, operands: Sequence[Any], result: Any) -> Any:
    """Where `result` has wrapped, or None if this operation never does."""
    return _TESTS[op][1](*operands, result) if result.dtype.kind == "i" and op in _TESTS else None


def spell(op: str, operands: Sequence[Any]) -> str:
    return _TESTS[op][0].format(*operands)


def sum_overflows(rows: Any, totals: Any) -> Any:
    """Which rows' wrapped totals are wrong. A wrong one is off by a multiple of 2^bits."""
    return np.abs(rows.sum(axis=1, dtype=np.float64) - totals) > np.iinfo(rows.dtype).max
