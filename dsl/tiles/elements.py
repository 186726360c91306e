"""Computing elements of tiles, in straight-line code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .. import ir
from ..analysis.shapes import SCALAR
from ..analysis.usage import assignment_counts
from ..build import all_of, extent_of, is_inside
from ..passes.flatten import offset_of
from ..traverse import expressions, subexpressions, substitute, substitute_block
from .context import Context, Position


class Elements:
    """Gathers statements in `code`. An element of a virtual tile is computed once, however often it is used.

    `renames` replaces plain variables, so that a tile can be computed for another pass of its loop.
    """

    def __init__(self, context: Context, renames: Mapping[ir.Expr, ir.Expr] | None = None) -> None:
        self._context, self._plan, self._names = context, context.plan, context.names
        self._renames = dict(renames or {})
        self._known: dict[tuple[object, ...], ir.Expr] = {}
        self.code: list[ir.Stmt] = []

    def value(self, expr: ir.Expr, at: Position) -> ir.Expr:
        return substitute(expr, self._leaves(subexpressions(expr), at))

    def assume(self, tile: ir.Var, at: Position, value: ir.Expr) -> None:
        """Take an element of a virtual tile as already computed."""
        self._known[self._key(tile, at)] = value

    def _leaves(self, nodes: Iterable[ir.Expr], at: Position) -> dict[ir.Expr, ir.Expr]:
        found = dict(self._renames)
        for node in nodes:
            if isinstance(node, ir.Query) and node.what in ir.COORDINATES:
                found[node] = at.coordinate(ir.COORDINATES.index(node.what))
            elif isinstance(node, ir.Var) and self._plan.shapes.of(node) != SCALAR:
                found[node] = self._element(node, at)
        return found

    def _key(self, tile: ir.Var, at: Position) -> tuple[object, ...]:
        return tile, *at.key(self._plan.shapes.of(tile))

    def _element(self, tile: ir.Var, at: Position) -> ir.Expr:
        if (key := self._key(tile, at)) not in self._known:
            if tile in self._plan.held and at.places is not None:
                return self._context.read(tile, at.places)
            self.compute(self._plan.virtual[tile], at)
        return self._known[key]

    def compute(self, unit: ir.Stmt, at: Position) -> dict[ir.Var, ir.Expr]:
        """Run a unit for one element, and give what it assigns."""
        results: dict[ir.Var, ir.Expr]
        if isinstance(unit, ir.TileLoad):
            results = {unit.var: self._known.get(self._key(unit.var, at)) or self._load(unit, at)}
        elif isinstance(unit, ir.TileOp):
            results = {unit.var: self.value(unit.args[0], at.transposed() if unit.op == "transpose" else at)}
        else:
            results = self._run(unit, at)
        self._known.update({self._key(var, at): value for var, value in results.items()})
        return results

    def _run(self, unit: ir.Stmt, at: Position) -> dict[ir.Var, ir.Expr]:
        own = assignment_counts((unit,))
        if isinstance(unit, ir.Assign):
            value = self.value(unit.value, at)
            self.code.append(
                replace(unit, var=(result := self._names.var(unit.var.name, unit.var.type)), value=value)
            )
            return {unit.var: result}
        leaves = self._leaves((node for node in expressions((unit,)) if node not in own), at)
        results: dict[ir.Var, ir.Expr] = {}
        for var in own:
            results[var] = leaves[var] = copy = self._names.var(var.name, var.type)
            # A branch may leave it as it was.
            if var not in self._plan.virtual and self._plan.definition(var) is not unit:
                self.code.append(ir.Assign(copy, self._element(var, at)))
        self.code += substitute_block((unit,), leaves)
        return results

    def address(self, access: ir.TileLoad | ir.TileStore, at: Position) -> tuple[ir.Expr, ir.Expr]:
        """Whether an element is in bounds, and its offset."""
        array = self._plan.arrays[access.array]
        indices = tuple(self.value(index, at) for index in access.indices)
        inside = all_of(is_inside(index, extent_of(array, axis)) for axis, index in enumerate(indices))
        return inside, offset_of(array, indices)

    def _load(self, load: ir.TileLoad, at: Position) -> ir.Expr:
        """Loads the element's whole run, if it has one."""
        axis = 0 if at.runs[0] > 1 else 1
        length = self._plan.run_length(load, axis, at.runs[axis])
        first = at.lanes[axis] // length * length
        run = [at.in_lane(axis, first + lane) for lane in range(length)]
        values = tuple(self._names.var(load.var.name, load.var.type) for _ in run)
        others = [self.value(load.other, each) for each in run]
        inside, offset = self.address(load, run[0])
        fetch: ir.Stmt = ir.LoadRun(values, load.array, offset)
        if length == 1:
            fetch = ir.Assign(values[0], ir.Load(load.array, (offset,), load.var.type))
        self.code += (*map(ir.Assign, values, others), ir.If(inside, (fetch,), span=load.span))
        self._known.update(
            {self._key(load.var, each): value for each, value in zip(run, values, strict=True)}
        )
        return values[at.lanes[axis] - first]

    def store(self, store: ir.TileStore, run: Sequence[Position]) -> None:
        length = self._plan.run_length(store, 1, len(run))
        for first in range(0, len(run), length):
            values = [self.value(store.value, at) for at in run[first : first + length]]
            inside, offset = self.address(store, run[first])
            self.code.append(ir.If(inside, (store_run(store.array, offset, values),), span=store.span))


def store_run(array: str, index: ir.Expr, values: Sequence[ir.Expr]) -> ir.Stmt:
    return (
        ir.StoreRun(array, index, tuple(values)) if len(values) > 1 else ir.Store(array, (index,), values[0])
    )
