"""Reverse mode: the statements that carry adjoints from the end of a region to its start.

The values of the outermost region are still in their variables. Those inside a branch or a loop's pass are
computed again just before they are needed, without the writes to memory.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import replace

from .. import ir
from ..analysis.usage import assignment_counts, read_counts
from ..build import Names, cast, literal, op
from ..traverse import expand, map_operands, map_targets, substitute, substitute_block
from .activity import Place
from .checkpoints import passes_in_reverse
from .forward import derivative_name
from .pruning import needed
from .regions import Loop, assignments, to_plain
from .rules import add, chain, sloped_operands
from .steps import is_atom

# The variable that holds each value of the regions now.
Copies = ChainMap[ir.Expr, ir.Expr]
# An atom for each variable whose adjoint is not known to be zero.
Adjoints = dict[ir.Var, ir.Expr]


class Reverser:
    """Handles pure steps. A subclass adds memory and collectives."""

    def __init__(self, names: Names, active: Collection[Place]) -> None:
        self.names, self.active = names, active
        self.scratch: list[ir.ArrayDecl] = []
        # The variable of the regions that each recomputed one stands for.
        self.originals: dict[ir.Expr, ir.Var] = {}

    def effect(self, stmt: ir.Stmt, now: ir.Stmt, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        """Reverse a statement that is no pure step. `now` is that statement on the current copies."""
        return iter(())

    def must_run_backwards(self, loop: Loop) -> bool:
        """Whether adjoints flow between the loop's passes through memory."""
        return False

    def block(self, block: ir.Block, copies: Copies, adjoints: Adjoints) -> ir.Block:
        """Also changes `adjoints` from those after the block to those before it."""
        result: list[ir.Stmt] = []
        for stmt in reversed(block):
            if isinstance(stmt, ir.If):
                steps = self._branch(stmt, copies, adjoints)
            elif isinstance(stmt, Loop):
                steps = self._loop(stmt, copies, adjoints)
            elif isinstance(stmt, ir.Assign) and not isinstance(stmt.value, ir.Load):
                steps = self._step(stmt, copies, adjoints)
            else:
                now = map_operands(stmt, lambda operand: substitute(operand, copies))
                steps = self.effect(stmt, map_targets(now, lambda var: copies.get(var, var)), adjoints)
            result += (step if step.span.line else replace(step, span=stmt.span) for step in steps)
        return tuple(result)

    def accumulate(self, var: ir.Expr, term: ir.Expr, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        if isinstance(var, ir.Var) and var in self.active:
            total = add(adjoints.get(var, literal(0, var.type)), cast(term, var.type))
            if total == literal(0, var.type):
                return
            if is_atom(total):
                adjoints[var] = total
            else:
                adjoints[var] = held = self._adjoint_of(var)
                yield ir.Assign(held, total)

    def _adjoint_of(self, var: ir.Var) -> ir.Var:
        return self.names.var(derivative_name(var), var.type)

    def _step(self, stmt: ir.Assign, copies: Copies, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        if (adjoint := adjoints.pop(stmt.var, None)) is None:
            return
        step, result = substitute(stmt.value, copies), copies.get(stmt.var, stmt.var)
        for position, operand in sloped_operands(stmt.value).items():
            if operand in self.active and (term := chain(step, result, position, adjoint)) is not None:
                yield from self.accumulate(operand, term, adjoints)

    def _rename(self, block: ir.Block, copies: Copies) -> Copies:
        fresh = {var: self.names.var(var.name, var.type) for var in assignment_counts(block)}
        self.originals.update({copy: var for var, copy in fresh.items()})
        return copies.new_child(dict(fresh.items()))

    def _recompute(self, block: ir.Block, copies: Copies) -> ir.Block:
        def without_effects(stmt: ir.Stmt) -> ir.Block:
            if isinstance(stmt, ir.Atomic):
                # Never used: a derivative that needs the result is refused.
                return tuple(ir.Assign(var, literal(0, var.type)) for var in stmt.results)
            return () if isinstance(stmt, ir.Store | ir.Clear | ir.Barrier) else (stmt,)

        return to_plain(substitute_block(expand(block, without_effects), copies))

    def _branch(self, stmt: ir.If, copies: Copies, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        sides, outcomes = [], [dict(adjoints), dict(adjoints)]
        for side, outcome in zip((stmt.then, stmt.otherwise), outcomes, strict=True):
            inner = self._rename(side, copies)
            sides.append([*self._recompute(side, inner), *self.block(side, inner, outcome)])
        adjoints.clear()
        for var in outcomes[0] | outcomes[1]:
            values = [outcome.get(var, literal(0, var.type)) for outcome in outcomes]
            adjoints[var] = values[0]
            if values[0] != values[1]:
                adjoints[var] = merged = self._adjoint_of(var)
                for steps, value in zip(sides, values, strict=True):
                    steps.append(ir.Assign(merged, value, span=stmt.span))
        yield ir.If(substitute(stmt.condition, copies), tuple(sides[0]), tuple(sides[1]))

    def _loop(self, loop: Loop, copies: Copies, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        own = assignment_counts((loop,))
        outer = [var for var in read_counts(loop.body) if var not in own]
        sums = {var: self._adjoint_of(var) for var in (*outer, *loop.carried) if var in self.active}
        starts = {var: adjoints.pop(var, literal(0, var.type)) for var in sums}
        yield from assignments(sums.values(), starts.values(), loop)
        ends = dict(zip(loop.carried, loop.nexts, strict=True))
        inside = {end: total for var, total in sums.items() if isinstance(end := ends.get(var, var), ir.Var)}
        flowing: Adjoints = dict(inside)
        inner = self._rename((loop,), copies)
        body = *self._recompute(loop.body, inner), *self.block(loop.body, inner, flowing)
        changes = {total: flowing.get(var, literal(0, var.type)) for var, total in sums.items()}
        changes = {total: value for total, value in changes.items() if value != total}
        held = [self.names.var("~d", total.type) for total in changes]
        body += (*assignments(held, changes.values(), loop), *assignments(changes, held, loop))
        (now,) = substitute_block((replace(loop, body=()),), inner)
        assert isinstance(now, Loop)
        if self.must_run_backwards(loop) or any(sums.get(var) in changes for var in loop.carried):
            yield from self._backwards(loop, replace(now, body=body), copies, changes)
        else:
            # The loop only accumulates, so each pass sees the same adjoints, and their order is free.
            yield from to_plain((replace(now, body=body),))
        firsts = dict(zip(loop.carried, loop.firsts, strict=True))
        for var, total in sums.items():
            yield from self.accumulate(
                firsts.get(var, var), total if total in changes else starts[var], adjoints
            )

    def _backwards(self, loop: Loop, now: Loop, copies: Copies, results: Collection[ir.Var]) -> ir.Block:
        """`now` is a copy of the loop whose body recomputes a pass and reverses it."""
        updates = assignments(now.carried, now.nexts, loop)
        wanted = needed((*now.body, *updates), results)
        kept = [var in wanted for var in now.carried]
        state = dict(itertools.compress(zip(now.carried, now.firsts, strict=True), kept))

        def set_counter(counter: Collection[ir.Expr], number: ir.Var) -> Iterator[ir.Stmt]:
            for var in counter:
                assert isinstance(var, ir.Var)
                yield ir.Assign(
                    var, op("add", now.bounds[0], op("mul", cast(number, var.type), now.bounds[2]))
                )

        def advance(number: ir.Var) -> ir.Block:
            inner = self._rename((loop,), copies)
            inner.update(zip(loop.carried, now.carried, strict=True))
            nexts = [inner[end] for end in itertools.compress(loop.nexts, kept)]
            counting = set_counter([inner[var] for var in loop.counter], number)
            return *counting, *self._recompute(loop.body, inner), *assignments(state, nexts, loop)

        number, passes = self.names.var("number"), copies.get(loop.carried[0], loop.carried[0])
        body = *set_counter(now.counter, number), *now.body
        steps, stacks = passes_in_reverse(number, passes, state, advance, body, self.names)
        self.scratch += stacks
        return steps
