"""The state of one kernel's compilation: the statements so far, its arrays and its functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .. import ir
from ..analysis.usage import reads_memory
from ..build import Names, hint_of
from ..definitions import Source
from ..errors import NOWHERE, CompileError, Span
from ..limits import MAX_EXPANSION, MAX_RANK
from ..types import Type
from .values import Scalar, Value, map_leaves

# A way to read a name from outside the kernel, and what it held at compile time.
Watch = tuple[Callable[[], object], object]


@dataclass
class SlotFacts:
    """What earlier passes over a function found out about one scalar of a variable."""

    type: Type
    flexible: bool  # it started as a literal, so later assignments decide its type
    settled: bool  # a value with a type of its own has been assigned
    read: bool = False  # it is read where its value is not known at compile time


# By a variable's name and structure, and then by the position of the scalar.
FunctionFacts = dict[Hashable, dict[int, SlotFacts]]


@dataclass
class ArrayState:
    """An argument's `decl.shape` leaves out the axis of its fields, and grows until its rank is fixed."""

    decl: ir.ArrayDecl
    ranked_at: Span = NOWHERE


@dataclass
class Builder:
    names: Names
    block: tuple[int, ...]
    kernel: Source | None = None
    arrays: dict[str, ArrayState] = field(default_factory=dict)
    functions: dict[str, ir.Function] = field(default_factory=dict)
    instances: dict[Hashable, ir.Function] = field(default_factory=dict)
    slot_facts: dict[Hashable, FunctionFacts] = field(default_factory=dict)
    watches: dict[Hashable, Watch] = field(default_factory=dict)
    call_stack: list[Source] = field(default_factory=list)
    statements: list[ir.Stmt] = field(default_factory=list)
    # What is being compiled: errors point at it, and new statements carry it.
    span: Span = NOWHERE
    cooperative: bool = False
    # How many derivatives will be taken of the code that is being compiled.
    differentiating: int = 0
    unrolling: int = 0
    expansion: int = 0

    def error(self, message: str, hint: str = "") -> CompileError:
        return CompileError(message, self.span, hint)

    def emit(self, kind: Callable[..., ir.Stmt], *args: Any) -> None:
        self.statements.append(kind(*args, span=self.span))

    def extend(self, block: Iterable[ir.Stmt]) -> None:
        self.statements += block

    @contextlib.contextmanager
    def collect(self) -> Iterator[list[ir.Stmt]]:
        """Gather the statements emitted inside in a list of their own."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    def count_node(self) -> None:
        """Charge a piece of source to the budget, if it is being repeated."""
        if self.unrolling or len(self.call_stack) > 1:
            self.charge(1)

    def charge(self, nodes: int) -> None:
        self.expansion += nodes
        if self.expansion > MAX_EXPANSION:
            raise self.error(
                f"unrolling and inlining make this kernel larger than the limit of {MAX_EXPANSION} nodes",
                "use a plain `range` loop, or call the device function in a loop",
            )

    def temporary(self, expr: ir.Expr, hint: str = "~t") -> ir.Var:
        var = self.names.var(hint, expr.type)
        self.emit(ir.Assign, var, expr)
        return var

    def share(self, value: Value) -> Value:
        """The same value in a form that can be used twice without computing it twice."""
        return self._store_where(value, lambda expr: isinstance(expr, ir.Op | ir.Call | ir.Load))

    def snapshot(self, value: Value) -> Value:
        """The same value in a form that no later assignment or store changes."""
        return self._store_where(value, lambda expr: not isinstance(expr, ir.Literal))

    def read_now(self, value: Value) -> Value:
        """The same value in a form that no later store changes."""
        return self._store_where(value, reads_memory)

    def _store_where(self, value: Value, needed: Callable[[ir.Expr], bool]) -> Value:
        def store(leaf: Value) -> Value:
            if not isinstance(leaf, Scalar) or not needed(leaf.expr):
                return leaf
            if leaf.weak:
                return Scalar(self._store_conditions(leaf.expr), weak=True)
            if leaf.rounded is not None:
                rounded = self.temporary(leaf.rounded)
                return Scalar(ir.Op("cast", (rounded,), leaf.expr.type), rounded=rounded)
            return Scalar(self.temporary(leaf.expr))

        return map_leaves(value, store)

    def _store_conditions(self, weak: ir.Expr) -> ir.Expr:
        """A choice between literals has no type to store it in, but its conditions have."""
        if not isinstance(weak, ir.Op) or weak.op != "select":
            return weak
        condition, *arms = weak.args
        return replace(weak, args=(self.temporary(condition), *map(self._store_conditions, arms)))

    def require_rank(self, name: str, rank: int, exact: bool) -> None:
        """Note that an array has `rank` axes or, unless `exact`, more."""
        state = self.arrays[name]
        decl, known = state.decl, len(state.decl.shape)
        if rank > MAX_RANK:
            raise self.error(f"an array has {MAX_RANK} axes at most")
        if decl.any_rank and (rank >= known or not exact):
            state.decl = replace(decl, shape=(None,) * max(rank, known), any_rank=not exact)
            state.ranked_at = self.span if exact or rank > known else state.ranked_at
        elif rank > known or (exact and rank < known):
            raise self.error(
                f"'{hint_of(name).lstrip('~')}' has {_axes(rank)} here, "
                f"but {_axes(known)} at line {state.ranked_at.line}",
                "give an index for every axis, as in a[i, j]",
            )


def _axes(count: int) -> str:
    return "1 axis" if count == 1 else f"{count} axes"
