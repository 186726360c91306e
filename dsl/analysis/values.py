"""Range analysis: what is known of each integer's bounds and alignment.

It assumes that signed arithmetic does not overflow, which is a fault.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .. import ir
from ..build import integer_of
from ..limits import MAX_EXTENT, MAX_SUBGROUP
from ..traverse import statements, subexpressions
from ..types import BOOL, Type
from .usage import assignment_counts

_ANY_MULTIPLE = 2**30
# Looking through longer chains of definitions finds nothing more, and would not be linear.
_MAX_TERMS = 16


class Range(NamedTuple):
    low: int
    high: int
    multiple: int = 1  # a power of two that divides the value

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def union(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high), min(self.multiple, other.multiple))


class Linear(NamedTuple):
    """`constant` plus a sum of terms, each an expression times an integer."""

    terms: frozenset[tuple[ir.Expr, int]]
    constant: int


def _multiple_of(value: int) -> int:
    return min(value & -value, _ANY_MULTIPLE) if value else _ANY_MULTIPLE


def _fit(result: Range, type: Type, may_wrap: bool) -> Range:
    low, high = type.bounds
    if result.within(low, high):
        return result
    if may_wrap or result.low > high or result.high < low:
        return Range(low, high, result.multiple)
    return Range(max(result.low, low), min(result.high, high), result.multiple)


class Values:
    """Knowledge of one body's variables. Call `learn` on its statements in order, or use `of`."""

    def __init__(self, kernel: ir.Kernel, body: ir.Block, params: tuple[ir.Var, ...]) -> None:
        self._kernel, self._arrays = kernel, kernel.arrays
        self._counts = assignment_counts(body, params)
        self._ranges: dict[ir.Var, Range] = {}
        # By identity, until more is learnt. Each level of an expression asks again about all below it.
        self._op_ranges: dict[int, tuple[ir.Op, Range | None]] = {}
        self._linear: dict[ir.Var, Linear] = {}
        self.definitions: dict[ir.Var, ir.Expr] = {}

    @classmethod
    def of(cls, kernel: ir.Kernel, body: ir.Block | None = None, params: tuple[ir.Var, ...] = ()) -> Values:
        """All that is known of the kernel's body, or of another `body`."""
        if body is None:
            body, params = kernel.body, kernel.scalars
        values = cls(kernel, body, params)
        for stmt in statements(body):
            values.learn(stmt)
        return values

    def is_single(self, var: ir.Var) -> bool:
        return self._counts[var] == 1

    def is_stable(self, expr: ir.Expr) -> bool:
        """Whether `expr` keeps its value wherever its variables can be read."""
        return all(
            self.is_single(node) if isinstance(node, ir.Var) else not isinstance(node, ir.Load)
            for node in subexpressions(expr)
        )

    def learn(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Assign) and self.is_single(stmt.var):
            stable = self.is_stable(stmt.value)
            if stable:
                self.definitions[stmt.var] = stmt.value
            if not stmt.var.type.is_float:
                self._ranges[stmt.var] = self.range(stmt.value)
                if stable and len((form := self.linear(stmt.value)).terms) <= _MAX_TERMS:
                    self._linear[stmt.var] = form
        elif isinstance(stmt, ir.For) and self.is_single(stmt.var):
            start, stop, step = self.range(stmt.start), self.range(stmt.stop), self.range(stmt.step)
            low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
            high = start.high if step.high <= 0 else max(start.high, stop.high - 1)
            if step.low >= 0:
                high = max(low, stop.high - 1)
            self._ranges[stmt.var] = Range(low, high, min(start.multiple, step.multiple))
        self._op_ranges.clear()

    def resolve(self, expr: ir.Expr) -> ir.Expr:
        """The expression that a variable stands for, if it has a stable one."""
        while isinstance(expr, ir.Var) and expr in self.definitions:
            expr = self.definitions[expr]
        return expr

    def range(self, expr: ir.Expr) -> Range:
        """Bounds on an integer or bool."""
        found: Range | None = None
        if isinstance(expr, ir.Literal):
            found = Range(int(expr.value), int(expr.value), _multiple_of(int(expr.value)))
        elif isinstance(expr, ir.Var):
            found = self._ranges.get(expr)
        elif isinstance(expr, ir.Query):
            found = self._query_range(expr)
        elif isinstance(expr, ir.Dimension):
            found = self._dimension_range(expr)
        elif isinstance(expr, ir.Load) and (element := self._arrays[expr.array].element).is_narrow:
            found = Range(*element.bounds) if element.computed is expr.type else None
        elif isinstance(expr, ir.Op) and expr.type is not BOOL:
            if id(expr) not in self._op_ranges:
                self._op_ranges[id(expr)] = expr, self._op_range(expr)
            found = self._op_ranges[id(expr)][1]
        return found or Range(*expr.type.bounds)

    def _query_range(self, query: ir.Query) -> Range | None:
        block = self._kernel.block
        match query.what:
            case "thread_id":
                return Range(0, block[query.axis] - 1)
            case "flat_thread_id" | "subgroup_id":
                return Range(0, math.prod(block) - 1)
            case "subgroup_size":
                return Range(1, MAX_SUBGROUP)
            case "subgroup_lane":
                return Range(0, MAX_SUBGROUP - 1)
            case "tile_row" | "tile_col":
                return Range(0, query.axis - 1)
            case "grid_size":
                return Range(1, MAX_EXTENT)
        return Range(0, MAX_EXTENT - 1) if query.type.is_signed else None

    def _dimension_range(self, dimension: ir.Dimension) -> Range:
        array = self._arrays[dimension.array]
        layout, axis = array.layout, dimension.axis
        if dimension.what == "offset":
            return Range(0, MAX_EXTENT, 16 // array.element.size if layout.aligned else 1)
        last = not array.any_rank and axis == len(array.shape) - 1
        if dimension.what == "stride":
            return Range(-MAX_EXTENT, MAX_EXTENT, 1 if last or array.any_rank else layout.row_multiple)
        return Range(0, layout.row_bound or MAX_EXTENT, layout.row_multiple) if last else Range(0, MAX_EXTENT)

    def _op_range(self, node: ir.Op) -> Range | None:
        if node.op in ("popcount", "clz", "ctz"):
            return Range(0, node.args[0].type.bits)
        if node.op in ("encode_f16", "encode_bf16"):
            return Range(0, 0xFFFF)
        if node.op == "select":
            return self.range(node.args[1]).union(self.range(node.args[2]))
        if any(arg.type.is_float or arg.type.lanes > 1 for arg in node.args):
            return None
        a, *rest = (self.range(arg) for arg in node.args)
        if node.op == "cast":
            return _fit(a, node.type, may_wrap=True)
        result = _binary_range(node.op, a, rest[0], node.type) if len(rest) == 1 else None
        if node.op == "sub" and result and self._counts_blocks_down(node):
            result = Range(0, result.high, result.multiple)
        elif node.op == "neg":
            result = Range(-a.high, -a.low, a.multiple)
        elif node.op == "abs":
            result = Range(max(0, a.low), max(-a.low, a.high), a.multiple)
        elif node.op == "clamp":
            result = Range(min(rest[0].low, rest[1].low), rest[1].high)
        may_wrap = not node.type.is_signed or node.op.startswith("shl")
        return result and _fit(result, node.type, may_wrap)

    def _counts_blocks_down(self, difference: ir.Op) -> bool:
        """Whether this is `grid_size - 1 - block_id`."""
        block = self.resolve(difference.args[1])
        if not isinstance(block, ir.Query) or block.what != "block_id":
            return False
        return self.linear(difference.args[0]) == Linear(
            frozenset({(ir.Query("grid_size", block.axis), 1)}), -1
        )

    def linear(self, expr: ir.Expr) -> Linear:
        """A signed integer as a sum, looking through stable variables."""
        if (value := integer_of(expr)) is not None:
            return Linear(frozenset(), value)
        if isinstance(expr, ir.Var) and expr in self._linear:
            return self._linear[expr]
        if isinstance(expr, ir.Op) and expr.type.is_signed and expr.op in ("add", "sub", "mul"):
            a, b = (self.linear(arg) for arg in expr.args)
            if expr.op != "mul":
                return _combine(a, b, 1 if expr.op == "add" else -1)
            if not a.terms or not b.terms:
                scaled, factor = (a, b.constant) if a.terms else (b, a.constant)
                return _combine(Linear(frozenset(), 0), scaled, factor)
        return Linear(frozenset({(expr, 1)}), 0)

    def terms_multiple(self, form: Linear) -> int:
        """A power of two that divides the sum of the terms."""
        multiples = (self.range(term).multiple * _multiple_of(factor) for term, factor in form.terms)
        return min(multiples, default=_ANY_MULTIPLE)


def _combine(a: Linear, b: Linear, factor: int) -> Linear:
    terms = dict(a.terms)
    for term, coefficient in b.terms:
        terms[term] = terms.get(term, 0) + coefficient * factor
    return Linear(frozenset(item for item in terms.items() if item[1]), a.constant + b.constant * factor)


def _binary_range(op: str, a: Range, b: Range, type: Type) -> Range | None:
    common = min(a.multiple, b.multiple)
    match op:
        case "add":
            return Range(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Range(a.low - b.high, a.high - b.low, common)
        case "mul":
            corners = [x * y for x in a[:2] for y in b[:2]]
            return Range(min(corners), max(corners), min(a.multiple * b.multiple, _ANY_MULTIPLE))
        case "min":
            return Range(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Range(max(a.low, b.low), max(a.high, b.high), common)
        case "floordiv" | "quot" if b.low > 0:
            corners = [x // y for x in a[:2] for y in b[:2]]
            return Range(min(corners), max(corners))
        case "floordiv" | "quot" if a.low >= 0 and b.low >= 0:
            return Range(0, a.high)
        case "mod" | "rem" if b.low >= 0:
            return Range(0, max(0, min(b.high - 1, a.high) if a.low >= 0 else b.high - 1))
        case "bitand":
            highs = [side.high for side in (a, b) if side.low >= 0]
            return Range(*((0, min(highs)) if highs else type.bounds), max(a.multiple, b.multiple))
        case "bitor" | "bitxor" if a.low >= 0 and b.low >= 0:
            return Range(0, 2 ** max(a.high, b.high).bit_length() - 1, common)
        case "shr" | "shr_in_range" if b.within(0, type.bits - 1):
            corners = [x >> y for x in a[:2] for y in b[:2]]
            return Range(min(corners), max(corners))
        case "shl" | "shl_in_range" if b.within(0, type.bits - 1):
            corners = [x << y for x in a[:2] for y in b[:2]]
            return Range(min(corners), max(corners), min(a.multiple << b.low, _ANY_MULTIPLE))
    return None
