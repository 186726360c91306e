"""The names of one function while it is compiled.

Python's variables have no declared type and may hold things that exist only at compile time. So a name has
a variable, with one slot for each scalar in it, and may also have a value that is known for now: that
knowledge ends where run-time control flow could change it.
"""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import ir, language, maths, suggestions
from ..definitions import Source
from ..types import BOOL, F32
from .builder import Builder, FunctionFacts, SlotFacts
from .coercion import coerce, is_weak, natural_type, promote
from .values import (
    Group,
    Scalar,
    Static,
    Value,
    ValueType,
    constant_of,
    describe,
    from_python,
    is_numeric,
    leaf_names,
    leaves,
    spelling_of,
    structure_of,
    with_leaves,
)

RESULT = "~result"
MISSING = object()


@dataclass
class _Variable:
    example: Value
    slot_names: list[str]
    facts: list[SlotFacts]


@dataclass
class Scope:
    """A `probing` pass reads variables that only literals have been assigned to as if they were literals."""

    builder: Builder
    source: Source
    type_variables: dict[str, ValueType]
    slot_facts: FunctionFacts
    probing: bool
    # Whether this pass learnt something that code it has already emitted did not know.
    needs_another_pass: bool = False
    # Whether that was a variable's type, which may in turn decide another's.
    learnt_a_type: bool = False
    known: dict[str, Value] = field(default_factory=dict)
    # What each expression is assigned to, where that is plain.
    targets: dict[ast.expr, ast.expr] = field(default_factory=dict)
    # How many run-time branches and loops enclose the current statement.
    depth: int = 0
    # What the function gives back, if it returns outside all run-time control flow and nowhere else.
    returned: Value | None = None
    # Whether its other returns, which assign to `RESULT`, are bare.
    returns_nothing: bool = False
    _variables: dict[str, _Variable] = field(default_factory=dict)
    # What each name that has no variable was last bound to: something that exists only at compile time.
    _objects: dict[str, Value] = field(default_factory=dict)

    def at(self, node: ast.expr | ast.stmt) -> None:
        if not is_builtin(self.source):
            self.builder.span = self.source.span(node)

    def has_variable(self, name: str) -> bool:
        return name in self._variables

    def read(self, name: str) -> Value:
        if name in self.known:
            return self.known[name]
        if name in self._variables:
            variable = self._variables[name]
            return with_leaves(variable.example, map(self._read_slot, variable.slot_names, variable.facts))
        if name in self._objects:
            raise self.builder.error(
                f"what '{name}' stands for depends on a run-time branch or loop",
                "only numbers can vary at run time; to choose between arrays, index one more axis",
            )
        code = self.source.function.__code__
        if name in code.co_varnames or name in code.co_cellvars:
            raise self.builder.error(f"'{name}' is read before it is assigned", "give it a value first")
        return self._read_enclosing(name)

    def _read_slot(self, slot_name: str, facts: SlotFacts) -> Scalar:
        weak = self.probing and not facts.settled
        self.needs_another_pass |= weak or (facts.flexible and not facts.read)
        facts.read = True
        return Scalar(ir.Var(slot_name, facts.type), weak=weak)

    def _read_enclosing(self, name: str) -> Value:
        function = self.source.function
        if name in function.__code__.co_freevars and function.__closure__:
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            value = self.watch((id(cell), name), functools.partial(_cell_contents, cell))
        else:
            namespace = function.__globals__
            value = self.watch((id(namespace), name), functools.partial(namespace.get, name, MISSING))
        if value is MISSING:
            value = getattr(builtins, name, MISSING)
        if isinstance(value, TypeVar) and value.__name__ in self.type_variables:
            return Static(spelling_of(self.type_variables[value.__name__]))
        if value is MISSING:
            raise self.builder.error(f"'{name}' is not defined", self._hint_for(name))
        return from_python(value)

    def _hint_for(self, name: str) -> str:
        if name in language.__all__:
            return f"write ff.{name}, or import it from fourfold"
        function = self.source.function
        known = *function.__code__.co_varnames, *function.__globals__, *vars(builtins)
        hint = suggestions.equivalent(name) or suggestions.closest(name, known)
        return hint or "check the spelling, or import it"

    def watch(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Read something from outside the kernel, so that the next launch notices a change to it."""
        value = read()
        if not is_fixed_module(self.source.function.__module__):
            self.builder.watches[key] = read, value
        return value

    def bind(self, name: str, value: Value, keep_constant: bool = False) -> None:
        """`name = value`. With `keep_constant`, a literal stays one whatever else the name is used for."""
        builder = self.builder
        if isinstance(value, Group):
            builder.charge(sum(1 for _ in leaves(value)))
        if (before := self._other_kind(name, value)) is not None:
            if self.depth or name == RESULT:
                what = "the function returns" if name == RESULT else f"'{name}' holds"
                raise builder.error(
                    f"{what} {_kind(value)} here, but {_kind(before)} earlier", "keep to one kind of value"
                )
            # Outside all run-time control flow, nothing can still need what the name held.
            self._variables.pop(name, None)
            self._objects.pop(name, None)
        if not is_numeric(value):
            self.known[name] = self._objects[name] = builder.snapshot(value)
            return
        variable = self._variables.get(name) or self._declare(name, value)
        if len(variable.facts) > 1:
            value = builder.snapshot(value)
        stored = list(map(self._assign_slot, variable.slot_names, variable.facts, leaves(value)))
        if any(constant_of(leaf) is None for leaf in stored):
            self.known.pop(name, None)
        else:
            self.known[name] = value if keep_constant else with_leaves(value, iter(stored))

    def _other_kind(self, name: str, value: Value) -> Value | None:
        """What the name has held, if no variable could hold both that and `value`."""
        if name not in self._variables:
            return self._objects.get(name) if is_numeric(value) else None
        example = self._variables[name].example
        return None if is_numeric(value) and structure_of(value) == structure_of(example) else example

    def _declare(self, name: str, value: Value) -> _Variable:
        facts, learnt = [], self.slot_facts.setdefault((name, structure_of(value)), {})
        for position, leaf in enumerate(leaves(value)):
            first = SlotFacts(
                natural_type(self.builder, leaf), flexible=is_weak(leaf), settled=not is_weak(leaf)
            )
            facts.append(learnt.setdefault(position, first) if first.flexible else first)
        slot_names = [self.builder.names.fresh(hint) for hint in leaf_names(name, value)]
        self._variables[name] = variable = _Variable(value, slot_names, facts)
        return variable

    def _assign_slot(self, slot_name: str, facts: SlotFacts, leaf: Value) -> Value:
        """Returns the value that the slot now holds."""
        self._infer(facts, leaf)
        if isinstance(leaf, Static) and not facts.settled and (self.probing or not facts.read):
            return leaf
        expr = coerce(self.builder, leaf, facts.type)
        self.builder.emit(ir.Assign, ir.Var(slot_name, facts.type), expr)
        return leaf if isinstance(leaf, Static) and not facts.settled else Scalar(expr)

    def _infer(self, facts: SlotFacts, leaf: Value) -> None:
        """Widen the type of a slot that started as a literal, to take another assignment."""
        if not facts.flexible:
            return
        before = facts.type, facts.settled
        assigned = natural_type(self.builder, leaf)
        if is_weak(leaf) or assigned is BOOL:
            if assigned.is_float and not facts.type.is_float:
                facts.type = F32
        elif facts.settled:
            facts.type = promote(self.builder, facts.type, assigned)
        elif assigned.is_float or not facts.type.is_float:
            facts.type, facts.settled = assigned, True
        if before != (facts.type, facts.settled):
            self.needs_another_pass = self.learnt_a_type = True

    def changed_in(self, stmt: ast.stmt) -> set[str]:
        """The names that a statement may rebind, or change a component of."""
        found: set[str] = set()
        for node in ast.walk(stmt):
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                owner: ast.expr = node
                while isinstance(owner, ast.Attribute | ast.Subscript):
                    owner = owner.value
                if isinstance(owner, ast.Name) and (owner is node or owner.id in self._variables):
                    found.add(owner.id)
        return found

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.known.pop(name, None)


def _kind(value: Value) -> str:
    return "a number" if is_numeric(value) and not isinstance(value, Group) else describe(value)


def _cell_contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def is_builtin(source: Source) -> bool:
    """Whether this is `ff.length` or the like. Errors and shaders then point at the call, not at our file."""
    return source.function.__module__ == maths.__name__


def is_fixed_module(name: str | None) -> bool:
    """Whether a module's names never change, so that no launch need look at them again."""
    return (name or "").partition(".")[0] in ("fourfold", "math", "numpy", "builtins")
