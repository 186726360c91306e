"""What the parts of a lowering share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from .. import ir
from ..analysis.shapes import SCALAR, Shape
from ..build import TRUE, Names
from ..types import Type
from .grid import ZERO, Grid, Place, repeat, times
from .plan import Plan


@dataclass(frozen=True)
class Abilities:
    """What lowering may assume of a device."""

    max_shared_bytes: int = 16 * 1024
    # The number of threads that can shuffle, if it is known.
    subgroup_width: int = 0
    cpu: bool = False
    # The blocks that can all run at once, one to each multiprocessor.
    multiprocessors: int = 0


@dataclass(frozen=True)
class Position:
    """An element of a tile, at `starts` plus `lanes`.

    Along each axis it is one of a run of `runs` neighbours that are wanted together.
    It has `places` if this thread holds it.
    """

    starts: tuple[ir.Expr, ir.Expr]
    places: tuple[Place, Place] | None = None
    lanes: tuple[int, int] = (0, 0)
    runs: tuple[int, int] = (1, 1)

    def coordinate(self, axis: int) -> ir.Expr:
        return times(self.starts[axis], 1, self.lanes[axis])

    def transposed(self) -> Position:
        return Position(self.starts[::-1], None, self.lanes[::-1], self.runs[::-1])

    def in_lane(self, axis: int, lane: int) -> Position:
        lanes = (self.lanes[0], lane) if axis else (lane, self.lanes[1])
        if self.places is None or self.runs[axis] == 1:
            return replace(self, lanes=lanes)
        row, col = self.places
        return replace(self, lanes=lanes, places=(row, Place(col.group, times(ZERO, 1, lane))))

    def key(self, shape: Shape) -> tuple[object, ...]:
        """Equal for positions that are the same element of a tile of this shape."""
        return tuple(self.coordinate(axis) for axis in (0, 1) if shape[axis] > 1)


def guarded(condition: ir.Expr, body: Iterable[ir.Stmt]) -> ir.Block:
    return tuple(body) if condition == TRUE else (ir.If(condition, tuple(body)),)


class Context:
    def __init__(self, plan: Plan, grid: Grid, names: Names, abilities: Abilities) -> None:
        self.plan, self.grid, self.names, self.abilities = plan, grid, names, abilities
        self.arrays = dict(plan.arrays)
        self._holders: dict[ir.Var, str] = {}
        self._spares: dict[tuple[Type, int], str] = {}

    def declare(self, hint: str, element: Type, length: int, space: ir.Space) -> str:
        name = self.names.fresh(hint)
        self.arrays[name] = ir.ArrayDecl(name, element, (length,), space)
        return name

    def spare(self, element: Type, length: int) -> str:
        """Shared memory for one statement, which starts with a barrier."""
        if (element, length) not in self._spares:
            self._spares[element, length] = self.declare("~exchange", element, length, "shared")
        return self._spares[element, length]

    def holder(self, tile: ir.Var) -> str:
        """The local array of a held tile."""
        if tile not in self._holders:
            length = math.prod(axis.own for axis in self.grid.axes(self.plan.held[tile]))
            self._holders[tile] = self.declare(tile.name, tile.type, length, "local")
        return self._holders[tile]

    def read(self, tile: ir.Var, places: tuple[Place, Place]) -> ir.Expr:
        if (shape := self.plan.shapes.of(tile)) == SCALAR:
            return tile
        return ir.Load(self.holder(tile), (self.grid.slot(shape, places),), tile.type)

    def write(self, tile: ir.Var, places: tuple[Place, Place], value: ir.Expr) -> ir.Stmt:
        place = self.read(tile, places)
        return (
            ir.Store(place.array, place.args, value) if isinstance(place, ir.Load) else ir.Assign(tile, value)
        )

    def each_element(self, shape: Shape, body: Callable[[Position], Iterable[ir.Stmt]]) -> ir.Block:
        """Loops over this thread's elements."""
        rows, cols = self.grid.axes(shape)

        def in_row(row: Place) -> ir.Block:
            return cols.each(
                self.names,
                "~j",
                lambda col: body(Position((rows.coordinate(row), cols.coordinate(col)), (row, col))),
            )

        return rows.each(self.names, "~i", in_row)

    def each_run(self, shape: Shape, body: Callable[[list[Position]], Iterable[ir.Stmt]]) -> ir.Block:
        """Loops over this thread's runs of neighbours in a row."""
        rows, cols = self.grid.axes(shape)

        def in_group(row: Place, group: ir.Expr) -> Iterable[ir.Stmt]:
            starts = rows.coordinate(row), cols.coordinate(Place(group))
            first = Position(starts, (row, Place(group)), runs=(1, cols.width))
            return body([first.in_lane(1, lane) for lane in range(cols.width)])

        return rows.each(
            self.names, "~i", lambda row: repeat(self.names, "~j", cols.groups, lambda g: in_group(row, g))
        )
