"""How each target writes types, literals, declarations and control flow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..dsl.types import Type

_SCALARS = ("bool", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32", "f64")


def _by_type(*spellings: str) -> dict[str, str]:
    return dict(zip(_SCALARS, spellings, strict=False))


@dataclass(frozen=True)
class Dialect:
    scalars: Mapping[str, str]
    # What comes before the number of lanes in a vector's name, where that is not the scalar's.
    vector_stems: Mapping[str, str] = field(default_factory=dict)
    vector: str = "{stem}{lanes}"
    suffixes: Mapping[str, str] = field(
        default_factory=lambda: {"u32": "u", "i64": "l", "u64": "ul", "f32": "f"}
    )
    # For each float type: infinity and NaN.
    non_finite: Mapping[str, tuple[str, str]] = field(
        default_factory=lambda: {"f32": ("INFINITY", "NAN"), "f64": ("(double)INFINITY", "(double)NAN")}
    )
    # The qualifier of a pointer into each space.
    spaces: Mapping[str, str] = field(default_factory=dict)
    atomic_pointer: str = "({space}{type}*){address}"
    # Whether an atomic takes the address of an element of its own type as it is.
    plain_atomics: bool = True
    constant: str = "const {type} {name} = {value}"
    variable: str = "{type} {name} = {value}"
    parameter: str = "{type} {name}"
    condition: str = "({})"
    endless_loop: str = "while (true)"
    # A weak compare-exchange, as statements.
    try_exchange: tuple[str, ...] = ()
    # Whether a shift count has to be a u32, and `a < b, c > d` would be read as a template.
    is_wgsl: bool = False

    def type_name(self, type: Type) -> str:
        scalar = self.scalars[type.name]
        if type.lanes == 1:
            return scalar
        if type.lanes == 64:
            return f"simdgroup_{scalar}8x8"
        return self.vector.format(stem=self.vector_stems.get(type.name, scalar), lanes=type.lanes)


_OPENCL = Dialect(
    _by_type("bool", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float", "double"),
    spaces={"global": "__global ", "shared": "__local "},
    atomic_pointer="(volatile {space}{type}*){address}",
    plain_atomics=False,
)

DIALECTS = {
    "opencl": _OPENCL,
    "metal": replace(
        _OPENCL,
        spaces={"global": "device ", "shared": "threadgroup "},
        atomic_pointer="({space}atomic_{type}*){address}",
        try_exchange=(
            "{found} = {expected};",
            "{exchanged} = atomic_compare_exchange_weak_explicit("
            "{pointer}, &{found}, {value}, memory_order_relaxed, memory_order_relaxed);",
        ),
    ),
    "cuda": Dialect(
        _by_type(
            *("bool", "signed char", "unsigned char", "short", "unsigned short", "int", "unsigned"),
            *("long long", "unsigned long long", "float", "double"),
        ),
        vector_stems={"u32": "uint", "i64": "longlong", "u64": "ulonglong"},
        suffixes={"u32": "u", "i64": "ll", "u64": "ull", "f32": "f"},
        non_finite={
            "f32": ("__int_as_float(0x7F800000)", "__int_as_float(0x7FC00000)"),
            "f64": (
                "__longlong_as_double(0x7FF0000000000000ll)",
                "__longlong_as_double(0x7FF8000000000000ll)",
            ),
        },
    ),
    "wgsl": Dialect(
        {name: name for name in _SCALARS},
        vector="vec{lanes}<{stem}>",
        suffixes={"u32": "u"},
        non_finite={"f32": ("ff_from_bits(0x7F800000u)", "ff_from_bits(0x7FC00000u)")},
        constant="let {name} = {value}",
        variable="var {name} = {value}",
        parameter="{name}: {type}",
        condition="{}",
        endless_loop="loop",
        try_exchange=(
            "let {attempt} = atomicCompareExchangeWeak({pointer}, {expected}, {value});",
            "{found} = {attempt}.old_value;",
            "{exchanged} = {attempt}.exchanged;",
        ),
        is_wgsl=True,
    ),
}
