"""Which assignments can reach which reads.

Assignments that reach a common read form a web. Giving each web a variable of its own makes analyses
that ignore the order of statements nearly as sharp as they would be on SSA form.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .. import ir
from ..build import Names, hint_of
from ..errors import CompileError, Span
from ..traverse import blocks, map_operands, map_targets, rewrite, substitute_block
from .usage import EXITS, assignment_counts, is_endless

_UNASSIGNED = 0
# Each variable's latest definition: an assignment, or a merge of several where paths join.
_Latest = ChainMap[ir.Var, int]


def rename_webs(body: ir.Block, params: tuple[ir.Var, ...], reserved: Iterable[str] = ()) -> ir.Block:
    """The body with one variable for each web, and without unreachable statements.

    Names avoid those that are `reserved`, and those of the arrays and functions that the body uses.
    Raises CompileError if a variable may be read before it is assigned.
    """
    tracer = _Tracer()
    latest: _Latest = ChainMap({param: tracer.define() for param in params})
    numbered, _ = tracer.block(body, latest)
    roots = tracer.join_webs()
    names = Names((*reserved, *tracer.other_names, *(param.name for param in params)))
    web_vars = {roots[number]: param for number, param in enumerate(params, start=1)}
    renames: dict[ir.Expr, ir.Expr] = {}
    for number, var in tracer.mentioned.items():
        if roots[number] not in web_vars:
            web_vars[roots[number]] = names.var(var.name, var.type)
        renames[ir.Var(str(number), var.type)] = web_vars[roots[number]]
    return substitute_block(numbered, renames)


@dataclass
class _Loop:
    # By variable: the merges at the loop's top and after its end.
    merges: dict[ir.Var, tuple[int, int]]
    # For jumps that leave and jumps that don't: how long the tracer's log was at the last one.
    last_jump: dict[bool, int] = field(default_factory=dict)


class _Tracer:
    """Rebuilds a body with each variable named by the number of its definition."""

    def __init__(self) -> None:
        self._merged: list[list[int]] = [[]]
        self._reads: dict[int, tuple[ir.Var, Span]] = {}
        self._loops: list[_Loop] = []
        # A variable is added whenever its latest definition changes, so that a jump can skip all others.
        self._log: list[ir.Var] = []
        self.mentioned: dict[int, ir.Var] = {}
        self.other_names: set[str] = set()

    def define(self, *merged: int) -> int:
        self._merged.append(list(merged))
        return len(self._merged) - 1

    def join_webs(self) -> list[int]:
        """For each definition, a representative of its web. Merges that nothing reads join nothing."""
        parent = list(range(len(self._merged)))

        def root(number: int) -> int:
            while parent[number] != number:
                parent[number] = parent[parent[number]]
                number = parent[number]
            return number

        seen: set[int] = set()
        for first, (var, span) in self._reads.items():
            pending = [first]
            while pending:
                if (number := pending.pop()) == _UNASSIGNED:
                    raise CompileError(
                        f"'{hint_of(var.name).lstrip('~')}' may be read before it is assigned",
                        span,
                        "give it a value before the branch or loop that assigns it",
                    )
                parent[root(number)] = root(first)
                if number not in seen:
                    seen.add(number)
                    pending += self._merged[number]
        return [root(number) for number in range(len(parent))]

    def block(self, block: ir.Block, latest: _Latest) -> tuple[ir.Block, bool]:
        """Also returns whether control can reach the end."""
        result: list[ir.Stmt] = []
        for stmt in block:
            reachable = True
            if isinstance(stmt, ir.For | ir.While):
                stmt, reachable = self._loop(stmt, latest)
            elif stmt.BLOCKS:
                stmt, reachable = self._branch(self._read(stmt, latest), latest)
            else:
                stmt = self._write(self._read(stmt, latest), latest)
                if isinstance(stmt, ir.Break | ir.Continue):
                    self._jump(latest, leaves=isinstance(stmt, ir.Break))
                reachable = not isinstance(stmt, EXITS)
            result.append(stmt)
            if not reachable:
                return tuple(result), False
        return tuple(result), True

    def _mention(self, number: int, var: ir.Var) -> ir.Var:
        self.mentioned.setdefault(number, var)
        return ir.Var(str(number), var.type)

    def _read(self, stmt: ir.Stmt, latest: _Latest) -> ir.Stmt:
        def rule(node: ir.Expr) -> ir.Expr:
            if not isinstance(node, ir.Var):
                self._note_name(node)
                return node
            number = latest.get(node, _UNASSIGNED)
            self._reads.setdefault(number, (node, stmt.span))
            return self._mention(number, node)

        self._note_name(stmt)
        return map_operands(stmt, lambda expr: rewrite(expr, rule))

    def _note_name(self, node: ir.Expr | ir.Stmt) -> None:
        if (
            name := getattr(node, "array", "")
            or getattr(node, "function", "")
            or getattr(node, "combiner", "")
        ):
            self.other_names.add(name)

    def _write(self, stmt: ir.Stmt, latest: _Latest) -> ir.Stmt:
        def assign(var: ir.Var) -> ir.Var:
            latest[var] = self.define()
            self._log.append(var)
            return self._mention(latest[var], var)

        return map_targets(stmt, assign)

    def _branch(self, stmt: ir.Stmt, latest: _Latest) -> tuple[ir.Stmt, bool]:
        bodies = [*blocks(stmt), ()][:2]
        paths = [latest.new_child(), latest.new_child()]
        first, first_ends = self.block(bodies[0], paths[0])
        self._log += paths[0].maps[0]
        second, second_ends = self.block(bodies[1], paths[1])
        self._log += (*paths[0].maps[0], *paths[1].maps[0])
        arriving = [path for path, ends in zip(paths, (first_ends, second_ends), strict=True) if ends]
        for var in {var: None for path in arriving for var in path.maps[0]}:
            latest[var] = self.define(*(path.get(var, _UNASSIGNED) for path in arriving))
        if isinstance(stmt, ir.If):
            return ir.If(stmt.condition, first, second, span=stmt.span), bool(arriving)
        return ir.Debug(first, span=stmt.span), True

    def _jump(self, latest: _Latest, leaves: bool) -> None:
        loop = self._loops[-1]
        for var in self._log[loop.last_jump[leaves] :] if leaves in loop.last_jump else loop.merges:
            if var in loop.merges:
                top, after = loop.merges[var]
                self._merged[after if leaves else top].append(latest.get(var, _UNASSIGNED))
        loop.last_jump[leaves] = len(self._log)

    def _loop(self, stmt: ir.For | ir.While, latest: _Latest) -> tuple[ir.Stmt, bool]:
        header: ir.Stmt = self._read(stmt, latest) if isinstance(stmt, ir.For) else stmt
        merges = {
            var: (self.define(latest.get(var, _UNASSIGNED)), self.define())
            for var in assignment_counts(stmt.body)
        }
        inner = latest.new_child({var: top for var, (top, _) in merges.items()})
        self._loops.append(loop := _Loop(merges))
        if not is_endless(stmt):
            self._jump(inner, leaves=True)
        header = self._write(header, inner) if isinstance(stmt, ir.For) else self._read(header, inner)
        body, reaches_end = self.block(stmt.body, inner)
        if reaches_end:
            self._jump(inner, leaves=False)
        self._loops.pop()
        latest.update({var: after for var, (_, after) in merges.items()})
        self._log += merges
        assert isinstance(header, ir.For | ir.While)
        return replace(header, body=body), True in loop.last_jump
