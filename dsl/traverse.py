"""Walking and rebuilding IR. A node in which nothing changes is kept, not copied."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from . import ir
from .errors import Span

_Stmt = TypeVar("_Stmt", bound=ir.Stmt)
ExprMap = Callable[[ir.Expr], ir.Expr]
_BRANCHES = (ir.Op, ir.Load, ir.Call)


def _same_items(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def children(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    return expr.args if isinstance(expr, _BRANCHES) else ()


def with_children(expr: ir.Expr, args: tuple[ir.Expr, ...]) -> ir.Expr:
    if not isinstance(expr, _BRANCHES) or _same_items(args, expr.args):
        return expr
    if isinstance(expr, ir.Op):
        return ir.Op(expr.op, args, expr.type)
    if isinstance(expr, ir.Load):
        return ir.Load(expr.array, args, expr.type)
    return ir.Call(expr.function, args, expr.type)


def subexpressions(*roots: ir.Expr) -> Iterator[ir.Expr]:
    """Every node of the trees, parents first, left to right."""
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        yield expr
        if isinstance(expr, _BRANCHES):
            pending.extend(reversed(expr.args))


def rewrite(expr: ir.Expr, rule: ExprMap) -> ir.Expr:
    """Apply `rule` to every node, children first."""
    if isinstance(expr, _BRANCHES):
        expr = with_children(expr, tuple([rewrite(arg, rule) for arg in expr.args]))
    return rule(expr)


def substitute(expr: ir.Expr, replacements: Mapping[ir.Expr, ir.Expr]) -> ir.Expr:
    """Replace leaves."""
    if isinstance(expr, _BRANCHES):
        return with_children(expr, tuple([substitute(arg, replacements) for arg in expr.args]))
    return replacements.get(expr, expr)


def _gather(stmt: ir.Stmt, fields: tuple[str, ...]) -> list[Any]:
    found: list[Any] = []
    for name in fields:
        value = getattr(stmt, name)
        found += value if isinstance(value, tuple) else (value,)
    return found


def _changed(stmt: _Stmt, changes: dict[str, Any]) -> _Stmt:
    """`dataclasses.replace`, but quicker."""
    fields: tuple[str, ...] = stmt.__match_args__
    values = [changes[name] if name in changes else getattr(stmt, name) for name in fields]
    return type(stmt)(*values, span=stmt.span)


def _map_fields(stmt: _Stmt, fields: tuple[str, ...], function: Callable[[Any], Any]) -> _Stmt:
    changes = {}
    for name in fields:
        old = getattr(stmt, name)
        if isinstance(old, tuple):
            if not _same_items(items := tuple([function(item) for item in old]), old):
                changes[name] = items
        elif (new := function(old)) is not old:
            changes[name] = new
    return _changed(stmt, changes) if changes else stmt


def operands(stmt: ir.Stmt) -> list[ir.Expr]:
    """The expressions of this statement, not counting nested blocks."""
    return _gather(stmt, stmt.OPERANDS)


def targets(stmt: ir.Stmt) -> list[ir.Var]:
    """The variables that this statement assigns, not counting nested blocks."""
    return _gather(stmt, stmt.TARGETS)


def blocks(stmt: ir.Stmt) -> list[ir.Block]:
    return [getattr(stmt, name) for name in stmt.BLOCKS]


def map_operands(stmt: _Stmt, function: ExprMap) -> _Stmt:
    return _map_fields(stmt, stmt.OPERANDS, function)


def map_targets(stmt: _Stmt, function: Callable[[ir.Var], ir.Expr]) -> _Stmt:
    return _map_fields(stmt, stmt.TARGETS, function)


def map_blocks(stmt: _Stmt, function: Callable[[ir.Block], ir.Block]) -> _Stmt:
    changes = {}
    for name in stmt.BLOCKS:
        old = getattr(stmt, name)
        if not _same_items(new := function(old), old):
            changes[name] = new
    return _changed(stmt, changes) if changes else stmt


def statements(block: Iterable[ir.Stmt]) -> Iterator[ir.Stmt]:
    """Every statement at any depth, in source order."""
    pending = list(block)[::-1]
    while pending:
        stmt = pending.pop()
        yield stmt
        if stmt.BLOCKS:
            for name in reversed(stmt.BLOCKS):
                pending.extend(reversed(getattr(stmt, name)))


def expressions(block: Iterable[ir.Stmt]) -> Iterator[ir.Expr]:
    """Every expression node at any depth."""
    for stmt in statements(block):
        yield from subexpressions(*operands(stmt))


def contains(block: Iterable[ir.Stmt], *kinds: type[ir.Stmt]) -> bool:
    return any(isinstance(stmt, kinds) for stmt in statements(block))


def expand(block: ir.Block, rule: Callable[[ir.Stmt], Iterable[ir.Stmt]]) -> ir.Block:
    """Replace each statement by what `rule` gives for it, inner statements first."""
    result: list[ir.Stmt] = []
    for stmt in block:
        result += rule(map_blocks(stmt, lambda inner: expand(inner, rule)) if stmt.BLOCKS else stmt)
    return tuple(result)


def at_span(block: ir.Block, span: Span) -> ir.Block:
    """Library code points at the user's line that called for it, or nowhere."""
    return expand(block, lambda stmt: (replace(stmt, span=span),))


def rewrite_block(block: ir.Block, rule: ExprMap) -> ir.Block:
    """Apply `rule` to every expression node."""
    return expand(block, lambda stmt: (map_operands(stmt, lambda expr: rewrite(expr, rule)),))


def substitute_block(block: ir.Block, replacements: Mapping[ir.Expr, ir.Expr]) -> ir.Block:
    """Replace leaves, and rename the assignments to replaced variables too."""

    def rule(stmt: ir.Stmt) -> tuple[ir.Stmt]:
        stmt = map_operands(stmt, lambda expr: substitute(expr, replacements))
        return (map_targets(stmt, lambda var: replacements.get(var, var)),)

    return expand(block, rule)


def map_bodies(kernel: ir.Kernel, function: Callable[[ir.Block, tuple[ir.Var, ...]], ir.Block]) -> ir.Kernel:
    """Transform the kernel's body and each function's. `function` also gets the body's parameters."""
    functions = tuple(replace(f, body=function(f.body, f.params)) for f in kernel.functions)
    return replace(kernel, functions=functions, body=function(kernel.body, kernel.scalars))


def all_statements(kernel: ir.Kernel) -> Iterator[ir.Stmt]:
    """Every statement of the kernel and of its functions."""
    for body in (*(function.body for function in kernel.functions), kernel.body):
        yield from statements(body)
