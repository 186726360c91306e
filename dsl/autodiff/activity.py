"""Which variables and arrays carry a derivative: those that depend on an input and reach an output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from .. import ir
from ..errors import CompileError
from ..traverse import children, operands, statements, targets
from .rules import name_of, rounded_operand, sloped_operands

# A variable, or the name of an array.
Place = ir.Expr | str
_Node = TypeVar("_Node")
RULE_HINT = "put it in an ff.func, and give that a rule with @function.derivative"


def reachable(starts: Iterable[_Node], edges: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _reinterprets(expr: ir.Expr) -> bool:
    name = name_of(expr)
    return (name == "bitcast" or name.startswith(("encode_", "decode_"))) and rounded_operand(expr) is None


def _sources(expr: ir.Expr) -> Iterator[Place]:
    """What a value changes smoothly with. Integers are followed too, as they may hold a float's bits."""
    if isinstance(expr, ir.Var | ir.Load):
        yield expr.array if isinstance(expr, ir.Load) else expr
    elif expr.type.is_float and not _reinterprets(expr):
        yield from sloped_operands(expr).values()
    else:
        for child in children(expr):
            if _reinterprets(expr) or (child.type.is_integer and expr.type.is_integer):
                yield from _sources(child)


def _flows(stmt: ir.Stmt) -> Iterator[tuple[Place, Place]]:
    """Pairs of a source and what it flows into."""
    if isinstance(stmt, ir.Store | ir.TileStore):
        yield from ((source, stmt.array) for source in _sources(stmt.value))
    elif isinstance(stmt, ir.Atomic):
        yield from ((source, stmt.array) for arg in stmt.args for source in _sources(arg))
        yield from ((stmt.array, result) for result in stmt.results)
    elif isinstance(stmt, ir.Collective) and stmt.combiner is None:
        pairs = zip(stmt.args, stmt.results, strict=False)
        yield from ((source, result) for arg, result in pairs for source in _sources(arg))
    elif not stmt.BLOCKS:
        sources = [source for operand in operands(stmt) for source in _sources(operand)]
        sources += [stmt.array] if isinstance(stmt, ir.TileLoad) else []
        yield from ((source, target) for source in sources for target in targets(stmt))


def active_places(steps: ir.Block, inputs: Iterable[Place], outputs: Iterable[Place]) -> set[Place]:
    """Raises CompileError where a derivative would have to pass through a float's bits."""
    onward: defaultdict[Place, list[Place]] = defaultdict(list)
    backward: defaultdict[Place, list[Place]] = defaultdict(list)
    for stmt in statements(steps):
        for source, target in _flows(stmt):
            onward[source].append(target)
            backward[target].append(source)
    active = reachable(inputs, onward) & reachable(outputs, backward)
    for stmt in statements(steps):
        if isinstance(stmt, ir.Assign) and stmt.var in active and _reinterprets(stmt.value):
            raise CompileError("can't differentiate through the bits of a float", stmt.span, RULE_HINT)
    return active
