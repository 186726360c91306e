"""The grid of threads that held tiles lie on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir
from ..analysis.shapes import Shape
from ..build import TRUE, Names, all_of, counted_loop, literal, op
from .plan import Plan, is_reduction

THREAD = ir.Query("flat_thread_id")
ZERO = literal(0)
_WARP_COLS, _WARP_ROWS = 8, 4


def times(value: ir.Expr, factor: int, plus: ir.Expr | int = 0) -> ir.Expr:
    """`value * factor + plus`, without the parts that do nothing."""
    scaled = value if factor == 1 else op("mul", value, factor)
    if scaled == ZERO:
        return literal(plus) if isinstance(plus, int) else plus
    return scaled if plus in (0, ZERO) else op("add", scaled, plus)


def repeat(names: Names, hint: str, count: int, body: Callable[[ir.Expr], Iterable[ir.Stmt]]) -> ir.Block:
    """A loop to be unrolled, or its body if it makes one pass."""
    if count == 1:
        return tuple(body(ZERO))
    counter = names.var(hint)
    return (counted_loop(counter, count, body(counter), unroll=True),)


class Place(NamedTuple):
    """One of a thread's own rows or columns."""

    group: ir.Expr = ZERO
    lane: ir.Expr = ZERO


@dataclass(frozen=True)
class Axis:
    """A thread has `groups` groups, `pitch` apart, each of `width` elements `spacing` apart."""

    groups: int = 1
    width: int = 1
    first: ir.Expr = ZERO
    pitch: int = 0
    spacing: int = 1

    @property
    def own(self) -> int:
        return self.groups * self.width

    def coordinate(self, place: Place) -> ir.Expr:
        return times(place.lane, self.spacing, times(place.group, self.pitch, self.first))

    def number(self, place: Place) -> ir.Expr:
        return times(place.group, self.width, place.lane)

    def each(self, names: Names, hint: str, body: Callable[[Place], Iterable[ir.Stmt]]) -> ir.Block:
        def group_body(group: ir.Expr) -> ir.Block:
            return repeat(names, f"{hint}{hint[-1]}", self.width, lambda lane: body(Place(group, lane)))

        return repeat(names, hint, self.groups, group_body)


class Grid:
    """Threads past the grid repeat the work of those on it, and store nothing."""

    def __init__(self, plan: Plan, names: Names) -> None:
        self._plan, self.threads = plan, math.prod(plan.kernel.block)
        self.counts = self.choose_counts()
        # A thread's row and column on the grid.
        self.ids = names.var("~thread_row"), names.var("~thread_col")

    def choose_counts(self) -> Shape:
        """As many threads as the tiles allow, then as square a share of the dots as can be."""
        plan = self._plan
        rows, cols = (math.gcd(*plan.extents(axis)) or 1 for axis in (0, 1))
        results = [plan.shapes.of(dot.var) for dot in plan.dots] or [(0, 1)]

        def merit(counts: Shape) -> tuple[float, ...]:
            loads = sum(shape[0] / counts[0] + shape[1] / counts[1] for shape in results)
            return math.prod(counts), -loads, counts[1]

        return max(
            ((r, c) for r in _divisors(rows) for c in _divisors(cols) if r * c <= self.threads), key=merit
        )

    @property
    def is_in_row_order(self) -> bool:
        """If not, each 32 threads cover a patch of 4 by 8, so that they read few different operands."""
        rows, cols = self.counts
        is_patchable = cols > _WARP_COLS and cols % _WARP_COLS == 0 and rows % _WARP_ROWS == 0
        return not (is_patchable and self._plan.dots and not any(map(is_reduction, self._plan.units)))

    def setup(self) -> ir.Block:
        rows, cols = self.counts
        thread = op("mod", THREAD, rows * cols) if rows * cols < self.threads else THREAD
        row, col = op("floordiv", thread, cols), op("mod", thread, cols)
        if not self.is_in_row_order:
            patch, across = op("floordiv", thread, _WARP_COLS * _WARP_ROWS), cols // _WARP_COLS
            row = times(
                op("floordiv", patch, across),
                _WARP_ROWS,
                op("mod", op("floordiv", thread, _WARP_COLS), _WARP_ROWS),
            )
            col = times(op("mod", patch, across), _WARP_COLS, op("mod", thread, _WARP_COLS))
        return tuple(map(ir.Assign, self.ids, (row, col)))

    @property
    def is_on_grid(self) -> ir.Expr:
        return op("lt", THREAD, math.prod(self.counts)) if math.prod(self.counts) < self.threads else TRUE

    def owns(self, shape: Shape) -> ir.Expr:
        """Whether this is the one, of the threads that hold the same elements, that stores them."""
        firsts = [op("eq", self.ids[axis], 0) for axis in (0, 1) if shape[axis] == 1 < self.counts[axis]]
        return all_of(test for test in (self.is_on_grid, *firsts) if test != TRUE)

    def axis(self, axis: int, extent: int) -> Axis:
        if extent == 1:
            return Axis()
        own = extent // self.counts[axis]
        # Neighbouring threads must read neighbouring lines of an operand whose depth is contiguous.
        sides = [pair[axis] for pair in self._plan.operands.values() if pair[axis].span == extent]
        wants_runs = any(not side.depth_is_inner for side in sides) if sides else axis == 1
        width = math.gcd(own, 4) if wants_runs else 1
        return Axis(own // width, width, times(self.ids[axis], width), self.counts[axis] * width)

    def axes(self, shape: Shape) -> tuple[Axis, Axis]:
        return self.axis(0, shape[0]), self.axis(1, shape[1])

    def slot(self, shape: Shape, places: tuple[Place, Place]) -> ir.Expr:
        """Where an element is in its thread's array."""
        rows, cols = self.axes(shape)
        row, col = (place if extent > 1 else Place() for place, extent in zip(places, shape, strict=True))
        return times(rows.number(row), cols.own, cols.number(col))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
