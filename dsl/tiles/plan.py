"""Which tiles are virtual and which are held, and what each dot multiplies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from .. import ir
from ..analysis.shapes import SCALAR, Shape, Shapes, coordinate
from ..analysis.usage import (
    LOOPS,
    assignment_counts,
    changing_arrays,
    exits_of,
    read_arrays,
    read_counts,
    variables_in,
    written_arrays,
)
from ..analysis.values import Linear, Values
from ..build import literal
from ..limits import VECTOR_BYTES
from ..traverse import blocks, contains, expressions, statements
from ..types import TYPES, Type
from .prepare import rounded_from

_EFFECTS = (ir.Store, ir.Atomic, ir.Print, ir.TileStore)


@dataclass(frozen=True, eq=False)
class Operand:
    """One side of a dot: `span` rows of the first or columns of the second, each `depth` long."""

    tile: ir.Var
    # The axis of `tile` that is summed over, and the one along which its source lies in memory.
    depth_axis: int
    inner_axis: int
    span: int
    depth: int
    # A type that holds each element exactly, or that the tile is to be rounded to.
    element: Type

    @property
    def depth_is_inner(self) -> bool:
        return self.depth_axis == self.inner_axis


def is_dot(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.TileOp) and stmt.op.startswith("dot")


class Plan:
    """With `rounds_operands`, a cast of a dot's operand is left for the engine to do."""

    def __init__(self, kernel: ir.Kernel, rounds_operands: bool) -> None:
        self.kernel, self.arrays = kernel, kernel.arrays
        self.shapes, self.values = Shapes(kernel), Values.of(kernel)
        self.units = list(self.shapes.units(kernel.body))
        self.changing = changing_arrays(kernel) | {array.name for array in kernel.scratch}
        self._assigners: defaultdict[ir.Var, list[ir.Stmt]] = defaultdict(list)
        for unit in self.units:
            for var in assignment_counts((unit,)):
                self._assigners[var].append(unit)
        self.virtual: dict[ir.Var, ir.Stmt] = {}
        for unit in filter(self._is_virtual, self.units):
            self.virtual.update(dict.fromkeys(assignment_counts((unit,)), unit))
        self.dots = [unit for unit in self.units if isinstance(unit, ir.TileOp) and is_dot(unit)]
        self.operands = {
            id(dot): (self._operand(dot, 0, rounds_operands), self._operand(dot, 1, rounds_operands))
            for dot in self.dots
        }
        # The units that are run where they stand, by identity, and the tiles that they keep.
        self.running: set[int] = set()
        self.held: dict[ir.Var, Shape] = {}
        self._find_held()

    def inputs(self, unit: ir.Stmt) -> list[ir.Var]:
        """The tiles that a unit reads."""
        found = (expr for expr in expressions((unit,)) if isinstance(expr, ir.Var))
        return [var for var in dict.fromkeys(found) if self.shapes.of(var) != SCALAR]

    def definition(self, var: ir.Expr) -> ir.Stmt | None:
        """The unit that gives a tile its only value."""
        units = self._assigners.get(var, []) if isinstance(var, ir.Var) else []
        return units[0] if len(units) == 1 else None

    def recipe(self, tile: ir.Var) -> list[ir.Stmt]:
        """All the units that a virtual tile is computed by."""
        found: dict[int, ir.Stmt] = {}
        pending = [tile]
        while pending:
            if id(unit := self.virtual[pending.pop()]) not in found:
                found[id(unit)] = unit
                pending += self.inputs(unit)
        return list(found.values())

    def numbers_in(self, tile: ir.Var) -> set[ir.Var]:
        """The plain variables that a virtual tile depends on."""
        return {var for var in variables_in(*expressions(self.recipe(tile))) if self.shapes.of(var) == SCALAR}

    def _is_virtual(self, unit: ir.Stmt) -> bool:
        own = assignment_counts((unit,))
        return (
            self.shapes.of_unit(unit) != SCALAR
            and not (isinstance(unit, ir.TileOp) and unit.op not in ("transpose", "spread"))
            and not contains((unit,), *_EFFECTS)
            and all(self.definition(var) is unit for var in own)
            and all(var in self.virtual or var in own for var in self.inputs(unit))
            and self.changing.isdisjoint(read_arrays((unit,)))
        )

    def _operand(self, dot: ir.TileOp, side: int, rounds: bool) -> Operand:
        tile, depth_axis, element = dot.args[side], 1 - side, dot.args[side].type
        while True:
            unit = self.definition(tile)
            if isinstance(unit, ir.Assign) and self.definition(unit.value):
                tile = unit.value
            elif isinstance(unit, ir.TileOp) and unit.op == "transpose":
                tile, depth_axis = unit.args[0], 1 - depth_axis
            elif (
                rounds
                and element is tile.type
                and isinstance(unit, ir.Assign)
                and (cast := rounded_from(unit.value))
            ):
                element, tile = TYPES[cast[0]], cast[1]
            else:
                break
        assert isinstance(tile, ir.Var)
        inner_axis = 1
        if isinstance(unit, ir.TileLoad):
            inner_axis = 0 if self.steps_along(unit, 0) else 1
            stored = self.arrays[unit.array].element
            if rounds and element is tile.type and unit.other == literal(0, tile.type):
                element = stored
        shape = self.shapes.of(tile)
        return Operand(tile, depth_axis, inner_axis, shape[1 - depth_axis], shape[depth_axis], element)

    def _find_held(self) -> None:
        pending = [
            u for u in self.units if contains((u,), *_EFFECTS, ir.Fail) or self.shapes.of_unit(u) == SCALAR
        ]
        seen: set[ir.Var] = set()
        while pending:
            unit = pending.pop()
            own = assignment_counts((unit,))
            is_virtual = bool(own) and all(var in self.virtual for var in own)
            # Arithmetic on positions is cheaper to repeat than to keep.
            is_flip = isinstance(unit, ir.TileOp) and unit.op == "transpose"
            if not is_virtual or is_flip or read_arrays((unit,)) or contains((unit,), ir.Fail):
                self.running.add(id(unit))
                self.held.update({var: shape for var in own if (shape := self.shapes.of(var)) != SCALAR})
            for var in () if is_virtual and is_flip else self._read_in_place(unit):
                if var not in seen:
                    seen.add(var)
                    pending += self._assigners[var]

    def _read_in_place(self, unit: ir.Stmt) -> Iterator[ir.Var]:
        if isinstance(unit, ir.TileOp) and is_dot(unit):
            yield from (each.tile for each in self.operands[id(unit)] if each.tile not in self.virtual)
            yield from variables_in(unit.args[2])
        else:
            yield from self.inputs(unit)

    def extents(self, axis: int) -> set[int]:
        """Those that the grid of threads has to divide."""
        running = [unit for unit in self.units if id(unit) in self.running]
        shapes = [*self.held.values(), *map(self.shapes.of_unit, running)]
        shapes += (
            self.shapes.of(unit.args[0])
            for unit in running
            if is_reduction(unit) and isinstance(unit, ir.TileOp)
        )
        return {shape[axis] for shape in shapes} - {1}

    def only_accumulates(self, dot: ir.TileOp, loop: ir.Stmt) -> bool:
        """Whether every pass of a loop adds to a dot's result, and nothing else in the loop touches that."""
        (body,) = blocks(loop)
        return (
            any(stmt is dot for stmt in body)
            and dot.args[2] == dot.var
            and assignment_counts((loop,))[dot.var] == read_counts((loop,))[dot.var] == 1
            and not exits_of(body)
        )

    def is_stored_again(self, store: ir.TileStore) -> bool:
        """Whether another statement, or another pass of a loop, writes to the same array."""
        others = (
            s
            for s in statements(self.kernel.body)
            if s is not store and (isinstance(s, LOOPS) or not s.BLOCKS)
        )
        return store.array in written_arrays(others)

    def steps_along(self, access: ir.TileLoad | ir.TileStore, axis: int) -> Linear | None:
        """If neighbours along a tile's axis are neighbours in the array: the rest of the last index."""
        form = self.values.linear(access.indices[-1])
        own = (coordinate(axis, self.shapes.of(*access.indices)[axis]), 1)
        rest = form._replace(terms=form.terms - {own})
        others = (*access.indices[:-1], *(term for term, _ in rest.terms))
        return rest if own in form.terms and self.shapes.of(*others)[axis] == 1 else None

    def run_length(self, access: ir.TileLoad | ir.TileStore, axis: int, most: int) -> int:
        """How many neighbours make an aligned run that is wholly in bounds or wholly out."""
        array, rest = self.arrays[access.array], self.steps_along(access, axis)
        if (
            rest is None
            or array.space != "global"
            or not array.layout.aligned
            or array.layout.order == "strided"
        ):
            return 1
        length = min(most, VECTOR_BYTES // array.element.size, array.layout.row_multiple)
        length = min(length, self.values.terms_multiple(rest), rest.constant & -rest.constant or length)
        return length if length * array.element.size >= 4 else 1


def is_reduction(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.TileOp) and stmt.op in ("sum", "min", "max")
