"""The one expression printer."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ..dsl import ir
from ..dsl.build import cast
from ..dsl.types import BOOL, F32, I32, U32, Type
from .dialects import DIALECTS
from .legalize.machine import Variable
from .spelling import OPERATORS, spelling_of, spelling_of_op
from .targets import Target


class Binds(IntEnum):
    """How tightly text holds together. Languages disagree on `BITS`, so it is bracketed beside any other."""

    CHOICE = 0
    BITS = 1
    LOGIC = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    PREFIX = 6
    ATOM = 7


_BINDS = {
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), Binds.BITS),
    **dict.fromkeys(("&&", "||"), Binds.LOGIC),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), Binds.COMPARISON),
    **dict.fromkeys("+-", Binds.SUM),
    **dict.fromkeys("*/%", Binds.PRODUCT),
}
_LARGEST_F32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Text:
    text: str
    binds: Binds = Binds.ATOM
    operator: str = ""

    def at_least(self, binds: int) -> str:
        return self.text if self.binds >= binds else f"({self.text})"

    def __format__(self, place: str) -> str:
        if place == "tight":
            return self.at_least(Binds.ATOM if self.text.startswith("-") else Binds.PREFIX)
        return self.at_least(Binds.LOGIC) if place == "operand" else self.text


def _pattern_binds(pattern: str) -> Binds:
    return Binds.CHOICE if " ? " in pattern else Binds.PREFIX if pattern[0] in "(-!~*" else Binds.ATOM


class Expressions:
    """The caller fills in `names`, for variables and parameters, and `arrays` and `functions`."""

    def __init__(self, target: Target, fast_math: bool, variables: Mapping[str, Variable]) -> None:
        self.target, self.dialect, self._fast_math = target, DIALECTS[target.name], fast_math
        self.variables = variables
        self.names: dict[ir.Expr, str] = {}
        self.arrays: dict[str, str] = {}
        self.functions: dict[str, str] = {}
        # What the text so far needs from the rest of the file.
        self.helpers: set[str] = set()
        self.instructions: set[tuple[str | int, ...]] = set()
        self.queries: set[str] = set()
        self.types: set[Type] = set()

    def type_name(self, type: Type) -> str:
        self.types.add(type.scalar)
        return self.dialect.type_name(type)

    def __call__(self, expr: ir.Expr) -> Text:
        if isinstance(expr, ir.Literal):
            return self._literal(expr)
        if isinstance(expr, ir.Op):
            return self._operation(expr)
        if isinstance(expr, ir.Call):
            return self.apply(self.functions[expr.function], [self(arg) for arg in expr.args], expr.type)
        if isinstance(expr, ir.Load):
            place = self.place(expr.array, expr.args, expr.type)
            return Text(f"atomicLoad(&{place})") if self.variables[expr.array].atomic else place
        if isinstance(expr, ir.Query) and expr not in self.names:
            self.queries.add(expr.what)
            return self.spell(expr.what, [], I32)
        return Text(self.names[expr])

    def spell(self, name: str, args: Sequence[Text], type: Type) -> Text:
        pattern = spelling_of(self.target, name, type)
        assert pattern is not None, f"{self.target.name} has no {name} for {type}"
        return self.apply(pattern, args, type)

    def apply(self, pattern: str, args: Sequence[Text], type: Type) -> Text:
        if "ff_" in pattern:
            self.helpers.update(re.findall(r"\bff_\w*[^\W_]\b", pattern))
        if self.dialect.is_wgsl and sum(">" in arg.text or " < " in arg.text for arg in args) > 1:
            args = [Text(arg.at_least(Binds.SUM)) if " < " in arg.text else arg for arg in args]
        if "(" not in pattern and "{" not in pattern:
            pattern += "({all})"
        name = self.type_name(type) if "{type}" in pattern else ""
        return Text(
            pattern.format(*args, all=", ".join(arg.text for arg in args), type=name), _pattern_binds(pattern)
        )

    def place(self, array: str, indices: Sequence[ir.Expr], type: Type) -> Text:
        """An array's memory at an index, as a `type`."""
        variable, name = self.variables[array], self.arrays[array]
        element = name + "".join(f"[{self(index)}]" for index in indices)
        if type is variable.type or not self.target.pointers:
            return Text(element)
        qualifiers = self.dialect.spaces.get(variable.space, "") + ("" if variable.writable else "const ")
        return Text(f"*({qualifiers}{self.type_name(type)}*)&{element}", Binds.PREFIX)

    def atomic_pointer(self, array: str, indices: Sequence[ir.Expr], type: Type) -> Text:
        variable = self.variables[array]
        address = f"&{self.place(array, indices, variable.type)}"
        if not self.target.pointers or (
            self.dialect.plain_atomics and type is variable.type and not variable.volatile
        ):
            return Text(address, Binds.PREFIX)
        space = self.dialect.spaces.get(variable.space, "")
        return Text(
            self.dialect.atomic_pointer.format(space=space, type=self.type_name(type), address=address)
        )

    def _operation(self, node: ir.Op) -> Text:
        pattern = spelling_of_op(self.target, node, self._fast_math)
        assert pattern is not None, f"{self.target.name} has no {node.op} for {node.args[0].type}"
        is_constant_nan = node.op == "bitcast" and node.type is F32 and isinstance(node.args[0], ir.Literal)
        if is_constant_nan and self.dialect.is_wgsl:
            return self.apply("ff_from_bits", [self(cast(node.args[0], U32))], F32)
        if pattern not in OPERATORS.values():
            return self.apply(pattern, [self(arg) for arg in node.args], node.type)
        left, right = node.args
        if self.dialect.is_wgsl and pattern in ("<<", ">>"):
            right = cast(right, U32)
        return self.infix(pattern, self(left), self(right))

    def infix(self, symbol: str, left: Text, right: Text) -> Text:
        binds = _BINDS[symbol]
        tighter = Binds.PREFIX if binds is Binds.BITS else binds + 1
        chains = binds >= Binds.SUM or (left.operator == symbol and symbol in ("&", "|", "^", "&&", "||"))
        return Text(
            f"{left.at_least(binds if chains else tighter)} {symbol} {right.at_least(tighter)}", binds, symbol
        )

    def _literal(self, literal: ir.Literal) -> Text:
        value, type = literal.value, literal.type
        self.types.add(type)
        if type is BOOL:
            return Text("true" if value else "false")
        suffix = self.dialect.suffixes.get(type.name, "")
        if type.is_float:
            text = self._float(float(value), type, suffix)
        elif type.is_signed and value == type.bounds[0]:
            # There are no negative literals, and this one's magnitude does not fit.
            return Text(f"i32({value})" if self.dialect.is_wgsl else f"({value + 1}{suffix} - 1)")
        else:
            is_mask = not type.is_signed and value > 4096
            text = f"0x{int(value):X}{suffix}" if is_mask else f"{value}{suffix}"
        return Text(text, Binds.PREFIX if text[0] in "-(" else Binds.ATOM)

    def _float(self, value: float, type: Type, suffix: str) -> str:
        if not math.isfinite(value):
            text = self.apply(self.dialect.non_finite[type.name][math.isnan(value)] + "{all}", [], type).text
            return f"-{text}" if value < 0 else text
        if self.dialect.is_wgsl and value == 0 and math.copysign(1, value) < 0:
            # A browser reads `-0.0` as 0.0.
            return self.apply("ff_from_bits", [Text("0x80000000u")], type).text
        # The shortest digits, unless they lie past the type's range, or round twice to another value.
        digits = float(str(type.dtype.type(value)))
        if type is F32 and (abs(digits) > _LARGEST_F32 or float(np.float32(digits)) != value):
            digits = value
        return f"{digits!r}{suffix}"
