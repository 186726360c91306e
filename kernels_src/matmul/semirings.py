"""Other ways to add and multiply. Each step takes the total so far, and an element of each operand."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff


@ff.func
def min_plus(total: Any, a: Any, b: Any) -> Any:
    return min(total, a + b)


@ff.func
def max_plus(total: Any, a: Any, b: Any) -> Any:
    return max(total, a + b)


@ff.func
def max_min(total: Any, a: Any, b: Any) -> Any:
    return max(total, min(a, b))


@ff.func
def min_max(total: Any, a: Any, b: Any) -> Any:
    return min(total, max(a, b))


@ff.func
def or_and(total: Any, a: Any, b: Any) -> Any:
    return 1.0 if a != 0.0 and b != 0.0 else total


@ff.func
def plus_max(total: Any, a: Any, b: Any) -> Any:
    return total + max(a, b)


# Each step, and the empty total. A step on two of those changes nothing, so they also pad ragged tiles.
SEMIRINGS = {
    "min_plus": (min_plus, math.inf),
    "max_plus": (max_plus, -math.inf),
    "max_min": (max_min, -math.inf),
    "min_max": (min_max, math.inf),
    "or_and": (or_and, 0.0),
    "plus_max": (plus_max, 0.0),
}
