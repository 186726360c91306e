"""Constructors for IR nodes, which work out types and fold literals."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from . import ir, ops
from .traverse import statements, targets
from .types import BOOL, I32, U32, Type

TRUE, FALSE = ir.Literal(True, BOOL), ir.Literal(False, BOOL)
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def literal(value: ir.Number, type: Type = I32) -> ir.Literal:
    """`value` as a `type`: floats round and integers wrap."""
    if type.is_float:
        with np.errstate(all="ignore"):
            return ir.Literal(float(type.dtype.type(value)), type)
    return ir.Literal(bool(value) if type is BOOL else type.wrap(int(value)), type)


def integer_of(expr: ir.Expr) -> int | None:
    """The value of an integer literal; None for anything else."""
    return int(expr.value) if isinstance(expr, ir.Literal) and expr.type.is_integer else None


def fold(node: ir.Op) -> ir.Expr:
    """The literal that an operation on literals gives; otherwise the operation."""
    literals = [arg for arg in node.args if isinstance(arg, ir.Literal)]
    if len(literals) < len(node.args) or node.op not in ops.OPS:
        return node
    values = [arg.type.dtype.type(arg.value) for arg in literals]
    with np.errstate(all="ignore"):
        value = ops.evaluate(node.op, values, node.type).item()
    # A literal can't hold a NaN's sign or payload, which a bitcast has to keep.
    return node if node.op == "bitcast" and value != value else ir.Literal(value, node.type)


def op(name: str, *args: ir.Expr | ir.Number) -> ir.Expr:
    """An operation. Python numbers take the type of the last operand that has one."""
    shared = next((arg.type for arg in reversed(args) if isinstance(arg, ir.Expr)), I32)
    operands = tuple(arg if isinstance(arg, ir.Expr) else literal(arg, shared) for arg in args)
    result = ops.result_type(name, [operand.type for operand in operands])
    assert result is not None, f"{name} does not take {[operand.type for operand in operands]}"
    return fold(ir.Op(name, operands, result))


def cast(value: ir.Expr, to: Type) -> ir.Expr:
    return value if value.type is to else fold(ir.Op("cast", (value,), to))


def bitcast(value: ir.Expr, to: Type) -> ir.Expr:
    if value.type.is_integer and to.is_integer:
        return cast(value, to)
    return value if value.type is to else fold(ir.Op("bitcast", (value,), to))


def negate(condition: ir.Expr) -> ir.Expr:
    if isinstance(condition, ir.Op):
        if condition.op == "not":
            return condition.args[0]
        # With a NaN, both `a < b` and `a >= b` are false.
        if condition.op in _NEGATED and (not condition.args[0].type.is_float or condition.op in ("eq", "ne")):
            return op(_NEGATED[condition.op], *condition.args)
    return op("not", condition)


def all_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    unique = list(dict.fromkeys(conditions))
    return functools.reduce(lambda a, b: op("and", a, b), unique) if unique else TRUE


def product(factors: Iterable[ir.Expr]) -> ir.Expr:
    listed = list(factors)
    return functools.reduce(lambda a, b: op("mul", a, b), listed) if listed else literal(1)


def extent_of(array: ir.ArrayDecl, axis: int) -> ir.Expr:
    known = array.shape[axis]
    return ir.Dimension("extent", array.name, axis) if known is None else literal(known)


def is_inside(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
    """`0 <= index < extent`, in a form that range analysis keeps even if `index` has overflowed."""
    return op("lt", cast(index, U32), cast(extent, U32))


def counted_loop(var: ir.Var, count: int, body: Iterable[ir.Stmt], unroll: bool = False) -> ir.For:
    return ir.For(var, literal(0), literal(count), literal(1), tuple(body), unroll)


def hint_of(name: str) -> str:
    """A name without the suffix that made it unique."""
    return name.partition(".")[0]


class Names:
    """Issues names that are unique within a kernel."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    @classmethod
    def of_block(cls, block: ir.Block, params: Iterable[ir.Var] = ()) -> Names:
        assigned = (var for stmt in statements(block) for var in targets(stmt))
        return cls(var.name for var in (*params, *assigned))

    @classmethod
    def of_kernel(cls, kernel: ir.Kernel) -> Names:
        names = cls.of_block(kernel.body, kernel.scalars)
        names._taken.update(kernel.arrays, (function.name for function in kernel.functions))
        return names

    def fresh(self, hint: str) -> str:
        name = hint = hint_of(hint)
        while name in self._taken:
            self._next_suffix[hint] = suffix = self._next_suffix.get(hint, 0) + 1
            name = f"{hint}.{suffix}"
        self._taken.add(name)
        return name

    def var(self, hint: str, type: Type = I32) -> ir.Var:
        return ir.Var(self.fresh(hint), type)


def is_temporary(var: ir.Var) -> bool:
    return var.name.startswith("~")
