"""The functions of a reduction or scan, with their types worked out for one call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...dsl.definitions import Func, Parameter, func
from ...dsl.errors import NOWHERE, CompileError
from ...dsl.frontend.values import Group, Value, describe, structure_of, with_leaves
from ...dsl.types import I32, Type, is_struct
from ...dsl.vectors import Vector, vector
from ..kernel import Kernel
from .binding import Argument, Probe, call_text, paths_of, stored_types
from .writer import Writer


@func
def itself(x: Any) -> Any:
    return x


@dataclass(frozen=True)
class Recipe:
    """What `ff.reduction` or `ff.scan` was given."""

    name: str
    combine: Func[..., Any]
    map: Func[..., Any] = itself
    finish: Func[..., Any] | None = None
    identity: Any = None
    indexed: bool = False
    commutative: bool = False
    exclusive: bool = False


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, tuple) else [value]


class Fold:
    """A state is what `map` gives and `combine` takes. Between kernels, each of its numbers has an array."""

    def __init__(self, recipe: Recipe, arguments: tuple[Argument, ...]) -> None:
        self.recipe, self.arguments = recipe, arguments
        self.kernels: dict[Hashable, Kernel] = {}
        probe = Probe()
        mapped = probe.call(
            recipe.map, [probe.value(I32)] * recipe.indexed + [*map(probe.argument, arguments)]
        )
        self._state = result = self._settle(probe, mapped)
        self.state_types, self.state_paths = probe.types(self._state), paths_of(self._state)
        # The arguments that `finish` names, by position.
        self.shared_with_finish: list[int] = []
        if recipe.finish:
            extras = [self._extra(probe, each) for each in recipe.finish.source.parameters[1:]]
            result = probe.call(recipe.finish, [self._state, *extras])
        self.result_paths, self.watches = paths_of(result), probe.watches
        self.results = stored_types(
            probe.types(result), (recipe.finish or recipe.map).source.returns, arguments
        )

    def _settle(self, probe: Probe, mapped: Value) -> Value:
        """A state has the types that `combine` gives, as when bools are added."""
        combine = self.recipe.combine
        state = with_leaves(mapped, map(probe.value, probe.types(mapped)))
        combined = probe.call(combine, [state, state])
        if paths_of(combined) == paths_of(state):
            pairs = zip(probe.types(state), probe.types(combined), strict=True)
            state = with_leaves(combined, (probe.value(probe.wider(*pair)) for pair in pairs))
            combined = probe.call(combine, [state, state])
        if structure_of(combined) != structure_of(state) or probe.types(combined) != probe.types(state):
            raise CompileError(
                f"'{combine.source.function.__name__}' takes two values, each {describe(state)}, "
                f"but returns {describe(combined)}",
                combine.source.span(combine.source.node),
                "return the same structure and types as it takes",
            )
        return state

    def _extra(self, probe: Probe, parameter: Parameter) -> Value:
        for position, argument in enumerate(self.arguments):
            if argument.name == parameter.name and argument.kind != "each":
                self.shared_with_finish.append(position)
                return probe.argument(argument)
        if parameter.name != "count":
            hint = "after the total, it can take `count`, and the map's numbers and constants by their names"
            raise CompileError(f"nothing gives `finish` its '{parameter.name}'", parameter.span, hint)
        return probe.value(I32)

    @functools.cached_property
    def later_arguments(self) -> tuple[Argument, ...]:
        """What a kernel takes that reads states: their arrays, and what `finish` needs."""
        fresh = Writer("", (each.name for each in self.arguments)).fresh
        arrays = (
            Argument(Parameter(fresh("partials"), "value", None, None, NOWHERE), "each", each)
            for each in self.state_types
        )
        return *arrays, *(self.arguments[k] for k in self.shared_with_finish)

    @functools.cached_property
    def joined(self) -> Func[..., Any]:
        """`combine` for pairs of a flag and a state, where the flag says whether the state holds anything."""
        writer = Writer("joined")
        a, b = writer.parameter(writer.fresh("a")), writer.parameter(writer.fresh("b"))
        both = self.combined(writer, f"{a}[1]", f"{b}[1]")
        writer.line(f"return {a}[0] or {b}[0], ({both} if {a}[0] else {b}[1]) if {b}[0] else {a}[1]")
        return func(writer.function())

    @functools.cached_property
    def positional(self) -> Func[..., Any]:
        """`combine` as a block operation takes it, even if it has keyword-only parameters."""
        writer = Writer("combined")
        a, b = writer.parameter(writer.fresh("a")), writer.parameter(writer.fresh("b"))
        writer.line(f"return {self.combined(writer, a, b)}")
        return func(writer.function())

    def combined(self, writer: Writer, a: str, b: str) -> str:
        return call_text(writer, self.recipe.combine, (a, b))

    def mapped(self, writer: Writer, values: Sequence[str]) -> str:
        """A variable with the state of one element."""
        result = writer.let("item", call_text(writer, self.recipe.map, values))
        return writer.let("state", self.typed_state(writer, [result + path for path in self.state_paths]))

    @property
    def identity(self) -> list[Any]:
        """The numbers of the state of no elements."""
        numbers = _flattened(self.recipe.identity)
        if len(numbers) != len(self.state_types):
            raise TypeError(f"{self.recipe.name}: the identity must have {len(self.state_types)} numbers")
        return numbers

    def tree(self, writer: Writer, states: Sequence[str]) -> str:
        """A variable with the total of some states, taken in pairs."""
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        earlier, later = self.tree(writer, states[:half]), self.tree(writer, states[half:])
        return writer.let("part", self.combined(writer, earlier, later))

    def slots(self, writer: Writer, block: int) -> list[str]:
        """Shared arrays with room for a state of each thread."""
        return [
            writer.let("slots", f"{writer.ff}.shared({writer.outside(str(each), each)}, {block})")
            for each in self.state_types
        ]

    def previous_and_last(self, writer: Writer, slots: Sequence[str], thread: str, own: str) -> list[str]:
        """The states of the thread before, and of the last. The first thread gets its own."""
        for array, path in zip(slots, self.state_paths, strict=True):
            writer.line(f"{array}[{thread}] = {own}{path}")
        writer.line(f"{writer.ff}.shared_barrier()")
        states = [
            writer.let(hint, self.state(writer, [f"{array}[{slot}]" for array in slots]))
            for hint, slot in (("previous", f"{writer.ff}.max({thread} - 1, 0)"), ("last", "-1"))
        ]
        writer.line(f"{writer.ff}.shared_barrier()")
        return states

    def blank_state(self, writer: Writer) -> str:
        return self.typed_state(writer, ["0"] * len(self.state_types))

    def identity_state(self, writer: Writer) -> str:
        return self.typed_state(writer, [writer.outside("identity", number) for number in self.identity])

    def typed_state(self, writer: Writer, numbers: Sequence[str]) -> str:
        casts = (f"{writer.outside(str(t), t)}({n})" for t, n in zip(self.state_types, numbers, strict=True))
        return self.state(writer, list(casts))

    def state(self, writer: Writer, numbers: Sequence[str]) -> str:
        """The text that builds a state from its numbers."""

        def build(value: Value, texts: Iterator[tuple[str, Type]]) -> tuple[str, Type]:
            if not isinstance(value, Group):
                return next(texts)
            items = [build(item, texts) for item in value.items]
            kind = vector(items[0][1], len(items)) if value.kind is Vector else value.kind
            maker = writer.outside("State", kind) if value.kind is Vector or is_struct(kind) else ""
            return f"{maker}({''.join(f'{text}, ' for text, _ in items)})", items[0][1]

        return build(self._state, zip(numbers, self.state_types, strict=True))[0]

    def finished(self, writer: Writer, state: str, count: str) -> str:
        if (finish := self.recipe.finish) is None:
            return state
        known = {self.arguments[k].name: self.arguments[k].text(writer) for k in self.shared_with_finish}
        extras = [known.get(parameter.name, count) for parameter in finish.source.parameters[1:]]
        return writer.let("result", call_text(writer, finish, [state, *extras]))
