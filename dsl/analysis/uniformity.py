"""Uniformity analysis: which values and which control flow are the same for all threads of a block."""

from __future__ import annotations

from enum import IntEnum

from .. import ir
from ..build import integer_of
from ..errors import NOWHERE, CompileError, Span
from ..limits import MAX_SUBGROUP
from ..traverse import blocks, children, operands, statements, targets
from .usage import LOOPS, changing_arrays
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
}
# A level of control flow, and the branch or jump that raised it.
_Control = tuple[Level, Span]
_TOGETHER: _Control = (Level.BLOCK, NOWHERE)


def _worse(a: _Control, b: _Control) -> _Control:
    return b if b[0] > a[0] else a


class Uniformity:
    """The level of every variable and statement of a kernel.

    With `trust_collectives` off, their results vary by thread, as they do to a WGSL compiler.
    """

    def __init__(self, kernel: ir.Kernel, trust_collectives: bool = True) -> None:
        self._kernel, self._trust_collectives = kernel, trust_collectives
        self._values = Values.of(kernel)
        self._changing = changing_arrays(kernel) | {array.name for array in kernel.scratch}
        self._levels: dict[ir.Var, Level] = {}
        self._control: dict[int, _Control] = {}
        self._loop_control: dict[int, _Control] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(kernel.body, _TOGETHER)

    def of(self, *exprs: ir.Expr) -> Level:
        return max(map(self._of_one, exprs), default=Level.BLOCK)

    def control(self, stmt: ir.Stmt) -> Level:
        return self._control[id(stmt)][0]

    def first_violation(self) -> CompileError | None:
        """The error for the first barrier or collective that not all of its threads reach together."""
        for stmt in statements(self._kernel.body):
            if not isinstance(stmt, ir.Barrier | ir.Collective):
                continue
            level, cause = self._control[id(stmt)]
            scope = stmt.scope if isinstance(stmt, ir.Collective) else "block"
            what = f"ff.{scope}_{stmt.op}" if isinstance(stmt, ir.Collective) else "ff.barrier"
            if level > (Level.BLOCK if scope == "block" else Level.SUBGROUP):
                return CompileError(
                    f"{what} must be reached by every thread of the {scope} together, "
                    f"but threads may part ways at line {cause.line}",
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

    def _of_one(self, expr: ir.Expr) -> Level:
        if isinstance(expr, ir.Var):
            return self._levels.get(expr, Level.BLOCK)
        if isinstance(expr, ir.Query):
            return _QUERY_LEVELS.get(expr.what, Level.THREAD)
        if isinstance(expr, ir.Load) and expr.array in self._changing:
            return Level.THREAD
        if isinstance(expr, ir.Op) and self._selects_subgroups(expr):
            return Level.SUBGROUP
        return self.of(*children(expr))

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

    def _result_level(self, stmt: ir.Stmt) -> Level:
        if isinstance(stmt, ir.Collective):
            if stmt.op == "scan" or not self._trust_collectives:
                return Level.THREAD
            if stmt.op == "shuffle":
                return max(Level.SUBGROUP, self.of(stmt.args[-1]))
            return Level.BLOCK if stmt.scope == "block" else Level.SUBGROUP
        if isinstance(stmt, ir.Atomic) or (isinstance(stmt, ir.LoadRun) and stmt.array in self._changing):
            return Level.THREAD
        return self.of(*operands(stmt))

    def _visit(self, block: ir.Block, control: _Control) -> tuple[_Control, _Control]:
        """Returns the levels at which threads leave the block: by a loop jump, and by returning."""
        jumps = returns = _TOGETHER
        for stmt in block:
            self._control[id(stmt)] = _worse(control, self._control.get(id(stmt), _TOGETHER))
            for var in targets(stmt):
                level = max(control[0], self._result_level(stmt))
                if level > self._levels.get(var, Level.BLOCK):
                    self._levels[var], self._changed = level, True
            if isinstance(stmt, ir.Return):
                returns = _worse(returns, control)
            elif isinstance(stmt, ir.Break | ir.Continue):
                jumps = _worse(jumps, control)
            elif stmt.BLOCKS:
                inner_jumps, inner_returns = self._visit_nested(stmt, control)
                jumps, returns = _worse(jumps, inner_jumps), _worse(returns, inner_returns)
                control = _worse(control, _worse(jumps, returns))
        return jumps, returns

    def _visit_nested(self, stmt: ir.Stmt, control: _Control) -> tuple[_Control, _Control]:
        inner = _worse(control, (self.of(*operands(stmt)), stmt.span))
        inner = _worse(inner, self._loop_control.get(id(stmt), _TOGETHER))
        jumps = returns = _TOGETHER
        for body in blocks(stmt):
            body_jumps, body_returns = self._visit(body, inner)
            jumps, returns = _worse(jumps, body_jumps), _worse(returns, body_returns)
        if not isinstance(stmt, LOOPS):
            return jumps, returns
        # Threads that leave one pass are missing from all of the next.
        if (leaving := _worse(jumps, returns))[0] > inner[0]:
            self._loop_control[id(stmt)], self._changed = leaving, True
        return _TOGETHER, returns
