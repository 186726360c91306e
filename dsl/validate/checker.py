"""Checks that declarations and code share."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .. import ir
from ..build import literal
from ..errors import CompileError, Span
from ..types import BOOL, TYPES, Type

_NAME = re.compile(r"~?([^.]+)(?:\.[0-9]+)?")
_COMPUTED = frozenset(type.computed for type in TYPES.values())


def listed(types: Iterable[Type]) -> str:
    return f"({', '.join(map(str, types))})"


def within(number: object, low: int, high: int) -> bool:
    return type(number) is int and low <= number <= high


def _holds(node: ir.Literal) -> bool:
    if node.type.is_float:
        return type(node.value) is float and literal(node.value, node.type) == node
    return type(node.value) is bool if node.type is BOOL else within(node.value, *node.type.bounds)


class Checker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.span: Span = kernel.span

    def error(self, message: str, hint: str = "") -> CompileError:
        return CompileError(message, self.span, hint)

    def name(self, name: str) -> None:
        match = _NAME.fullmatch(name)
        if not match or not match[1].isidentifier():
            raise self.error(f"{name!r} is not a name", "write an identifier, as in x, ~x or x.1")

    def computed(self, type: Type) -> None:
        if type not in _COMPUTED:
            raise self.error(f"{type} is a storage type, which only an array's elements can have")

    def literal(self, node: ir.Literal) -> None:
        self.computed(node.type)
        if not _holds(node):
            raise self.error(f"{node.type} can't hold the literal {node.value!r}")
