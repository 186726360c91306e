"""Uniformity analysis: which values and which control flow are the same for all threads of a block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum

from .. import ir
from ..build import integer_of
from ..errors import NOWHERE, CompileError, Span
from ..limits import MAX_SUBGROUP
from ..traverse import blocks, children, operands, statements, targets
from .usage import LOOPS, changing_arrays, written_arrays
from .values import Values


class Level(IntEnum):
    """The widest group of threads that agree on a value, or that reach a statement together."""

    BLOCK = 0
    SUBGROUP = 1
    THREAD = 2


_QUERY_LEVELS = {
    "block_id": Level.BLOCK,
    "grid_size": Level.BLOCK,
    "subgroup_size": Level.BLOCK,
    "subgroup_id": Level.SUBGROUP,
    # A tile belongs to the whole block.
    **dict.fromkeys(ir.COORDINATES, Level.BLOCK),
}


class _Node:
    """A variable, a condition or a point in the code. It varies as much as the worst of its sources."""

    __slots__ = ("level", "sources", "span", "users")

    def __init__(self, *sources: _Node, span: Span | None = None) -> None:
        # Only a condition has a span.
        self.level, self.span = Level.BLOCK, span
        self.sources: list[_Node] = []
        self.users: list[_Node] = []
        self.depend_on(sources)

    def depend_on(self, sources: Iterable[_Node]) -> None:
        for source in sources:
            self.sources.append(source)
            source.users.append(self)
            self.raise_to(source.level)

    def raise_to(self, level: Level) -> None:
        """A node rises twice at most, so the whole analysis takes linear time."""
        pending = [self]
        while pending:
            if (node := pending.pop()).level < level:
                node.level = level
                pending += node.users

    def cause(self) -> Span:
        """The first condition that gives this point its level."""
        pending, seen = [self], set()
        while pending:
            if (node := pending.pop()).level == self.level and node not in seen:
                if node.span is not None:
                    return node.span
                seen.add(node)
                pending += reversed(node.sources)
        return NOWHERE


class Uniformity:
    """The level of every variable and statement of a kernel.

    With `trust_collectives` off, their results vary by thread, as they do to a WGSL compiler. So do loads
    from an array that only overlaps a written one.
    """

    def __init__(self, kernel: ir.Kernel, trust_collectives: bool = True) -> None:
        self._kernel, self._trust_collectives = kernel, trust_collectives
        self._values = Values.of(kernel)
        # Threads that load one element together agree unless they race, so overlap is no cause to refuse.
        changing = written_arrays(kernel.body) if trust_collectives else changing_arrays(kernel)
        self._changing = changing | {array.name for array in kernel.scratch}
        # A local array, such as a tuple with a run-time index, is as uniform as all that is stored in it.
        self._locals = {array.name: _Node() for array in kernel.scratch if array.space == "local"}
        self._fixed = {level: _Node() for level in Level}
        for level, node in self._fixed.items():
            node.raise_to(level)
        self._variables: defaultdict[ir.Var, _Node] = defaultdict(_Node)
        # By identity. One statement may stand in several places.
        self._control: defaultdict[int, _Node] = defaultdict(_Node)
        self._visit(kernel.body, _Node())

    def of(self, *exprs: ir.Expr) -> Level:
        return max((node.level for node in self._sources(exprs)), default=Level.BLOCK)

    def control(self, stmt: ir.Stmt) -> Level:
        if id(stmt) not in self._control:
            raise KeyError("the statement is not one of the kernel's")
        return self._control[id(stmt)].level

    def first_violation(self) -> CompileError | None:
        """The error for the first barrier or collective that not all of its threads reach together."""
        for stmt in statements(self._kernel.body):
            if not isinstance(stmt, ir.Barrier | ir.Collective):
                continue
            point = self._control[id(stmt)]
            scope = stmt.scope if isinstance(stmt, ir.Collective) else "block"
            what = f"ff.{scope}_{stmt.op}" if isinstance(stmt, ir.Collective) else "ff.barrier"
            if point.level > (Level.BLOCK if scope == "block" else Level.SUBGROUP):
                return CompileError(
                    f"{what} must be reached by every thread of the {scope} together, "
                    f"but threads may part ways at line {point.cause().line}",
                    stmt.span,
                    "move it out of that branch or loop, or replace an early exit by an `if` around the work",
                )
            if isinstance(stmt, ir.Collective) and stmt.op == "broadcast" and self.of(stmt.args[-1]):
                return CompileError(
                    "the thread that ff.block_broadcast reads from must be the same for the whole block",
                    stmt.span,
                    "to read from a different thread in each, go through ff.shared",
                )
        return None

    def _sources(self, exprs: Iterable[ir.Expr]) -> Iterator[_Node]:
        pending = list(exprs)
        while pending:
            if isinstance(expr := pending.pop(), ir.Var):
                yield self._variables[expr]
            elif isinstance(expr, ir.Query):
                yield self._fixed[_QUERY_LEVELS.get(expr.what, Level.THREAD)]
            elif isinstance(expr, ir.Load) and expr.array in self._locals:
                yield self._locals[expr.array]
                pending += children(expr)
            elif isinstance(expr, ir.Load) and expr.array in self._changing:
                yield self._fixed[Level.THREAD]
            elif isinstance(expr, ir.Op) and self._selects_subgroups(expr):
                yield self._fixed[Level.SUBGROUP]
            else:
                pending += children(expr)

    def _selects_subgroups(self, node: ir.Op) -> bool:
        """Whether this is `thread_id // width` or the like, for a width that holds whole subgroups."""
        if node.op not in ("floordiv", "quot", "lt", "ge", "shr", "shr_in_range"):
            return False
        left, right = (self._values.resolve(arg) for arg in node.args)
        if left != ir.Query("flat_thread_id") and (
            left != ir.Query("thread_id") or len(self._kernel.block) > 1
        ):
            return False
        number = integer_of(right)
        if node.op.startswith("shr"):
            return number is not None and number >= MAX_SUBGROUP.bit_length() - 1
        return right == ir.Query("subgroup_size") or (number is not None and number % MAX_SUBGROUP == 0)

    def _result_sources(self, stmt: ir.Stmt) -> Iterable[_Node]:
        if isinstance(stmt, ir.Collective):
            if stmt.op == "scan" or not self._trust_collectives:
                return (self._fixed[Level.THREAD],)
            lane = self._sources(stmt.args[-1:] if stmt.op == "shuffle" else ())
            return () if stmt.scope == "block" else (self._fixed[Level.SUBGROUP], *lane)
        if isinstance(stmt, ir.TILE_STATEMENTS) and not self._trust_collectives:
            return (self._fixed[Level.THREAD],)
        if isinstance(stmt, ir.Atomic | ir.Instruction) or (
            isinstance(stmt, ir.LoadRun) and stmt.array in self._changing
        ):
            return (self._fixed[Level.THREAD],)
        return self._sources(operands(stmt))

    def _visit(self, block: ir.Block, control: _Node) -> tuple[list[_Node], list[_Node]]:
        """Returns the points at which threads leave the block: by a loop jump, and by returning."""
        jumps: list[_Node] = []
        returns: list[_Node] = []
        for stmt in block:
            self._control[id(stmt)].depend_on((control,))
            for var in targets(stmt):
                self._variables[var].depend_on((control, *self._result_sources(stmt)))
            if isinstance(stmt, ir.Store | ir.StoreRun | ir.Clear) and stmt.array in self._locals:
                self._locals[stmt.array].depend_on((control, *self._sources(operands(stmt))))
            if isinstance(stmt, ir.Return):
                returns.append(control)
            elif isinstance(stmt, ir.Break | ir.Continue):
                jumps.append(control)
            elif stmt.BLOCKS:
                inner_jumps, inner_returns = self._visit_nested(stmt, control)
                jumps += inner_jumps
                returns += inner_returns
                control = _Node(control, *inner_jumps, *inner_returns)
        return jumps, returns

    def _visit_nested(self, stmt: ir.Stmt, control: _Node) -> tuple[list[_Node], list[_Node]]:
        inner = _Node(control, _Node(*self._sources(operands(stmt)), span=stmt.span))
        sides = [self._visit(body, inner) for body in blocks(stmt)]
        jumps = [point for points, _ in sides for point in points]
        returns = [point for _, points in sides for point in points]
        if not isinstance(stmt, LOOPS):
            return jumps, returns
        # Threads that leave one pass are missing from all of the next.
        inner.depend_on((*jumps, *returns))
        return [], returns
