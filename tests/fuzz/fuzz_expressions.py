"""Random expressions of a given kind.

A kind is a type, or `w32` or `w64`: a wild float, which may be huge, inexact or NaN, and so is only moved,
compared, rounded and converted. Other floats stay small and coarse, so that their arithmetic is exact.
Most forms can't fault. A few can, and the oracle throws out the programs in which they do.
"""

import dataclasses
import math
import re
from typing import NamedTuple

from fuzz_numbers import TYPES, f32

# Among which threads a value, or control flow, may differ.
UNIFORM, BY_SUBGROUP, BY_THREAD = range(3)
_WILD = (0.1, 0.5, 1.5, 2.5, 3e-8, 6e-5, 127.5, 255.5, 260.0, 1.00390625, 1.01171875, 2049.0, 2051.0, 65504.0)
_WILD += (65519.0, 65520.0, 8388607.5, 2147483520.0, 2.0**31, 2.0**32, 5e9, 2.0**63, 2.0**64, 3.4e38, 1e-30)


class Variable(NamedTuple):
    text: str
    kind: str
    level: int = BY_THREAD
    assignable: bool = False
    # Whether it is within 2^15 of zero, so that sums and products of two fit.
    small: bool = False


class Cell(NamedTuple):
    """An array: the one `index` that a thread may use, or the `extents` that it may roam over."""

    name: str
    element: str
    kind: str
    index: str = ""
    extents: tuple[str, ...] = ()
    level: int = BY_THREAD
    writable: bool = False
    atomic: bool = False


@dataclasses.dataclass(frozen=True)
class Scope:
    variables: tuple[Variable, ...] = ()
    cells: tuple[Cell, ...] = ()
    control: int = BY_THREAD
    # The statements that may leave, each with the greatest level of control that it may be under.
    exits: tuple[tuple[str, int], ...] = ()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def plus(self, *variables, cells=()):
        return self.but(variables=(*self.variables, *variables), cells=(*self.cells, *cells))

    def up_to(self, level):
        """Only what makes expressions of this level."""
        return self.but(
            variables=tuple(each for each in self.variables if each.level <= level),
            cells=tuple(each for each in self.cells if each.level <= level),
        )


def type_of(kind):
    return kind.replace("w", "f")


# In a form, `{T}` is an operand of the result's kind, `{lit}` a bare literal, `{T?}` either, and `{v}` one
# plain operand, the same each time. `{small}`, `{int}`, `{any}` and `{count}` are as their methods say.
_ANY_NUMBER = """
    {T} if {bool} else {T}; min({T}, {T?}); max({T?}, {T}); ff.clamp({T}, {T?}, {T?}); ff.sign({T});
    ({T}, {T})[{i32} & 1]; $T({T} if {bool} else {lit}); $T({lit} if {bool} else {lit})"""
_INTEGER = """
    {T} & {T?}; {T?} | {T}; {T} ^ {T?}; ~{T}; {T} % {T?}; {lit} % {T}; ({T} | 1) // {T?}; {T} // {lit};
    {T} << {count}; {T} >> {count}; {T} << {count}; {T} >> {count}; {lit} << {T}; {lit} >> ({T} & 31);
    $T({any}); $T({any}); $T({int}); ff.mulhi({T}, {T?}); {T} and {T}; {T} or {T}; ff.bitcast({twin}, $T);
    {v} // {T} if {v} != $T($LOW) else {T}"""
_UNSIGNED = "{T} + {T?}; {T?} - {T}; {T} * {T?}; -{T}; abs({T}); {T} // {T}; {T} ** 3; {T} + {bool}"
_SIGNED = """
    {small} + {small}; {small} - {small}; {small} * {small}; -{small}; {small} ** 2; {small} + {bool};
    ({T} >> 1) - ({T} >> 1); min({T}, $HIGH - 7) + 7; max({T}, $LOW + 3) - 1 - 2; abs(max({T}, -$HIGH));
    -({T} | 1); {v} + 1 if {v} < $HIGH else {T}; {v} - 1 if {v} > $LOW else {T}; {small} // {T};
    $T({twin} + {twin}); $T({twin} * {twin}); {T} + {small}; {T} // {T}; {small} * 4 + {small} * 16"""
_FLOAT = """
    -{T}; abs({T}); ff.floor({T}); ff.ceil({T}); ff.trunc({T}); ff.round({T}); ff.fmin({T}, {T?});
    ff.fmax({T?}, {T}); ff.copysign({T}, $T({i32} | 1)); $T(f16(f32({T}))); $T(bf16(f32({T})))"""
_TAME = """
    {T} + {T?}; {T?} - {T}; {T} * {T?}; {T} + {T}; {T} / 2; {T} / -4.0; ff.fma({T}, {T?}, {T}); {T} % 1.5;
    {T} // 0.75; {T} % -2.0; {T} // -3.0; ff.fmod({T}, 2.5); {T} % (abs({T}) + 0.5); {T} + {i32} % 7;
    $T(i8({int}) >> 3); $T({bool}); {T} * {bool}; ff.floor(ff.fmin(ff.fmax($T({wild}), -9), 9))"""
_WILD_FORMS = "$T({any}); $T({int}); $T({int})"
_FORMS = {
    "i32": """
        ff.popcount({int}); ff.clz({int}); ff.ctz({int}); i8({any}); u8({any}); i16({any}); u16({any});
        ff.dot4_i8({u32}, {u32}, {small}); {bool} + {small}""",
    "u32": "ff.bitcast(ff.fmax(abs({w32}), 0.25), u32); {T} * {T}",
    "i64": "{T} ^ {i32}; i64({i32}) * {i32}",
    "u64": "{T} + {u32}; ff.bitcast(ff.fmax(abs({w64}), 0.25), u64)",
    "w32": "ff.bitcast({u32} & 0xC7FFFFFF | 0x40000000, f32)",
    "f64": "{T} + {f32}",
}
_BOOL = """
    not {bool}; {bool} and {bool}; {bool} or {bool}; {bool} & {bool}; {bool} | {bool}; {bool} ^ {bool};
    {bool} == {bool}; {bool} if {bool} else {bool}; bool({any}); not {int}; {i32} & 1 == 0; {u32} % 3 == 1;
    ff.isnan({wild}); ff.isinf({wild}); ff.isfinite({wild})"""
_COMPARISONS = "{T} < {T?}; {T?} <= {T}; {T} > {T}; {T} >= {T?}; {T} == {T?}; {T} != {T?}; {T} < {T}"
_COMPARISONS += "; {lit} < {T} <= {T}; {T} in ({T}, {lit}); {v} == {v}; {v} != {v}"
_SMALL = "i8({int}); u8({any}); i16({int}); {i32} % 97; {i32} % -5; {i32} >> 20; {i32} & 12; {i32} & 255"
_SMALL += "; ff.clamp({i32}, -9, 300); ff.popcount({int}); i32({bool})"


def _forms(*texts):
    return [form.strip() for text in texts for form in text.split(";") if form.strip()]


def _forms_of(kind):
    families = {"i": (_INTEGER, _SIGNED), "u": (_INTEGER, _UNSIGNED), "f": (_FLOAT, _TAME, _TAME)}
    return _forms(_ANY_NUMBER, *families.get(kind[0], (_FLOAT, _WILD_FORMS)), _FORMS.get(kind, ""))


class Expressions:
    """`wide` lists the 64-bit kinds to use. `functions` are (name, parameter kinds, result kinds)."""

    def __init__(self, rng, wide=(), with_nan=False):
        self.rng, self.wide, self.with_nan, self.functions = rng, list(wide), with_nan, []
        self.integers = ["i32", "i32", "i32", "u32", "u32", *[k for k in wide if k[0] in "iu"] * 2]
        self.kinds = [*self.integers, "f32", "w32", "bool", *(k for k in wide if k[0] in "fw")]

    def number(self, element, wild=False):
        """A value that this type holds, often at the edge of its range or of another's."""
        rng = self.rng
        if element == "bool":
            return rng.random() < 0.5
        if (type := TYPES[element]).is_float:
            if not wild or rng.random() < 0.3:
                return rng.randint(-24, 24) / 4
            size = rng.choice((*_WILD, *(math.inf, math.nan) * 3 * self.with_nan))
            return rng.choice((1, -1)) * (f32 if type.bits == 16 else type).convert(size)
        roll = rng.random()
        if roll < 0.4:
            return type.convert(rng.randint(-3 if type.low else -1, 9))
        if roll < 0.85:
            edge = 2 ** rng.choice((5, 6, 7, 8, 15, 16, 24, 31, 32, type.bits - 1, type.bits - 1))
            return type.convert(rng.choice((edge, edge, -edge)) + rng.randint(-1, 1))
        return type.convert(rng.getrandbits(64))

    def literal(self, kind):
        value = self.number(type_of(kind), kind[0] == "w")
        text = re.sub("(nan|inf)", r"math.\1", repr(value))
        return f"({text})" if text[0] == "-" else text

    def fill(self, form, scope, kind, depth):
        """A form with operands in its places."""
        rng, same = self.rng, []

        def operand(match):
            match match[1]:
                case "v":
                    same.append(same[0] if same else self.leaf(scope, kind))
                    return same[0]
                case "lit":
                    return self.literal(kind)
                case "T?" if rng.random() < 0.45:
                    return self.literal(kind)
                case "small":
                    small = self.small(scope, depth)
                    return f"i64({small})" if kind == "i64" else small
                case "count":
                    return self.count(scope, depth)
            choices = {
                **{"T": [kind], "T?": [kind], "int": self.integers, "any": self.kinds},
                "twin": [{"i": "u", "u": "i"}.get(kind[0], "") + kind[1:]],
                "wild": [each for each in self.kinds if each[0] == "w"],
            }
            return self.of(scope, rng.choice(choices.get(match[1], [match[1]])), depth)

        if kind[0] in "iu":
            form = form.replace("$LOW", str(TYPES[kind].low)).replace("$HIGH", str(TYPES[kind].high))
        return re.sub(r"\{([\w?]+)\}", operand, form.replace("$T", type_of(kind)))

    def of(self, scope, kind, depth):
        """Text that needs no brackets around it."""
        rng = self.rng
        if depth <= 0 or (kind != "bool" and rng.random() < 0.15):
            return self.leaf(scope, kind)
        callable_ = [f for f in self.functions if f[2] == [kind]]
        if callable_ and rng.random() < 0.3:
            return self.call(scope, rng.choice(callable_), depth - 1)
        if kind != "bool":
            return f"({self.fill(rng.choice(_forms_of(kind)), scope, kind, depth - 1)})"
        compared = rng.choice([each for each in self.kinds if each != "bool"])
        form = rng.choice(_forms(_COMPARISONS if rng.random() < 0.6 else _BOOL))
        return f"({self.fill(form, scope, compared, depth - 1)})"

    def call(self, scope, function, depth):
        return f"{function[0]}({', '.join(self.of(scope, kind, depth) for kind in function[1])})"

    def small(self, scope, depth):
        """An i32 within 2^15 of zero."""
        known = [each.text for each in scope.variables if each.small]
        if known and self.rng.random() < 0.4:
            return self.rng.choice(known)
        return f"({self.fill(self.rng.choice(_forms(_SMALL)), scope, 'i32', depth - 1)})"

    def count(self, scope, depth):
        """A shift count: in range, just out of it, or anything."""
        literal = str(self.rng.choice((0, 1, 1, 3, 8, 16, 24, 31, 32, 33, 63, 64)))
        form = self.rng.choice((literal, literal, "{int}", "({int} & 31)", "({int} % 35)"))
        return self.fill(form, scope, "i32", depth)

    def index(self, scope, extent):
        forms = ("{i32} % @", "{i32} % @", "ff.clamp({i32}, 0, @ - 1)", "i32({u32} % u32(@))", "0", "@ - 1")
        # Leaves alone, or an index would hold indices without end.
        near = scope.but(cells=tuple(cell for cell in scope.cells if cell.index))
        return self.fill(self.rng.choice(forms).replace("@", extent), near, "i32", self.rng.random() < 0.25)

    def place(self, scope, cell):
        return cell.index or ", ".join(self.index(scope, extent) for extent in cell.extents)

    def load(self, scope, cell):
        rng, plain = self.rng, [each.text for each in scope.variables if each.kind == "i32"]
        if len(cell.extents) == 1 and plain and rng.random() < 0.3:
            at, other = rng.choice(plain), f"{type_of(cell.kind)}({self.literal(cell.kind)})"
            return f"({cell.name}[{at}] if 0 <= {at} < {cell.extents[0]} else {other})"
        if cell.element == "u8" and cell.extents == (f"len({cell.name})",) and rng.random() < 0.6:
            offset = self.index(scope, f"({cell.extents[0]} - 3)")
            return f"i32(ff.load({cell.name}, {offset}, {rng.choice(('i8', 'i16', 'u16', 'i32', 'u32'))}))"
        return f"{cell.name}[{self.place(scope, cell)}]"

    def leaf(self, scope, kind):
        rng, everything = self.rng, [*scope.variables, *scope.cells]
        fitting = [each for each in everything if each.kind in (kind, type_of(kind))]
        if not everything or rng.random() < 0.12:
            return f"{type_of(kind)}({self.literal(kind)})"
        # What was declared last is likeliest to matter.
        choices = fitting if fitting and rng.random() < 0.9 else everything
        chosen = rng.choices(choices, [3 if getattr(each, "assignable", True) else 1 for each in choices])[0]
        text = chosen.text if isinstance(chosen, Variable) else self.load(scope, chosen)
        if chosen in fitting:
            return text
        if kind == "bool":
            return f"({text} > {self.literal(chosen.kind)})"
        return f"{kind}(i8({text}) % 9)" if kind[0] == "f" else f"{type_of(kind)}({text})"
