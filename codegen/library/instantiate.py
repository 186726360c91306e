"""Calling the library's functions from a kernel that is already IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...dsl import ir
from ...dsl.analysis.usage import assignment_counts
from ...dsl.build import Names
from ...dsl.definitions import Func
from ...dsl.errors import NOWHERE
from ...dsl.frontend import arrays, calls
from ...dsl.frontend.builder import ArrayState, Builder
from ...dsl.frontend.coercion import to_expr
from ...dsl.frontend.kernel import adopt
from ...dsl.frontend.values import ArrayRef, Group, GroupType, Scalar, Static, Value, leaves
from ...dsl.traverse import at_span, substitute, substitute_block
from ...dsl.types import Type


def _as_value(argument: object) -> Value:
    if isinstance(argument, ir.Expr):
        return Scalar(argument)
    if isinstance(argument, list):
        return Group(tuple, tuple(map(Scalar, argument))) if len(argument) > 1 else Scalar(argument[0])
    return argument if isinstance(argument, ArrayRef) else Static(argument)


class Library:
    """An argument is an expression, a list of them that acts as one value, a shared array or a constant."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.names = Names.of_kernel(kernel)
        known = {name: ArrayState(array) for name, array in kernel.arrays.items()}
        self._builder = Builder(self.names, kernel.block, arrays=known)
        self.functions = self._builder.functions

    def inline(self, function: Func[..., Any], *args: object) -> tuple[ir.Block, list[ir.Expr]]:
        """The statements of a call, and its results."""
        builder = self._builder
        with builder.collect() as block:
            result = calls.call(builder, Static(function), [_as_value(arg) for arg in args], {})
            results = [to_expr(builder, leaf) for leaf in leaves(result)]
        # Marked as the compiler's own, these give way to the user's names.
        renames: dict[ir.Expr, ir.Expr] = {
            var: self.names.var(f"~{var.name.lstrip('~')}", var.type) for var in assignment_counts(block)
        }
        body = at_span(substitute_block(tuple(block), renames), NOWHERE)
        return body, [substitute(result, renames) for result in results]

    def call(self, function: Func[..., Any], *args: object) -> ir.Expr:
        """A call of a pure function, which is added to `functions` with those that it calls."""
        block, (result,) = self.inline(function, *args)
        assert not block, f"{function} is not pure"
        return result

    def shared(self, hint: str, types: Sequence[Type], length: int) -> ArrayRef:
        element = GroupType(tuple, tuple(types)) if len(types) > 1 else types[0]
        return arrays.declare_scratch(self._builder, hint, "shared", element, Static(length))

    def adopt(self, kernel: ir.Kernel) -> ir.Kernel:
        """The kernel with the functions and shared arrays that it has come to use."""
        return adopt(self._builder, kernel)
