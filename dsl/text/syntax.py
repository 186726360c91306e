"""Spellings that the printer and the reader share."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

from .. import ir
from ..types import BOOL, F32, F64

VERSION = 1

# Operators from the loosest to the tightest, as in Python. `not` and `neg` are prefixes.
_LEVELS = (
    {"or": "or"},
    {"and": "and"},
    {"not": "not"},
    {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    {"bitor": "|"},
    {"bitxor": "^"},
    {"bitand": "&"},
    {"shl": "<<", "shr": ">>"},
    {"add": "+", "sub": "-"},
    {"mul": "*", "div": "/", "floordiv": "//", "mod": "%"},
    {"neg": "-"},
)
SYMBOLS = {op: symbol for level in _LEVELS for op, symbol in level.items()}
PRECEDENCE = {op: rank for rank, level in enumerate(_LEVELS) for op in level}
PREFIXES = ("not", "neg")

CONSTANTS = {
    "True": ir.Literal(True, BOOL),
    "False": ir.Literal(False, BOOL),
    "inf": ir.Literal(math.inf, F32),
    "nan": ir.Literal(math.nan, F32),
    "inf_f64": ir.Literal(math.inf, F64),
    "nan_f64": ir.Literal(math.nan, F64),
}
_STATEMENT_WORDS = (
    "kernel",
    "func",
    "if",
    "else",
    "for",
    "in",
    "while",
    "debug",
    "break",
    "continue",
    "return",
)
RESERVED = frozenset((*_STATEMENT_WORDS, "and", "or", "not", *CONSTANTS))


def _options(node: type, *spelled_out: str) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(node) if field.name not in spelled_out)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


# Fields that are written as `name=value` where they differ from these defaults.
KERNEL_OPTIONS = _options(ir.Kernel, "scratch", "functions", "doc", "span")
ARRAY_OPTIONS = _options(ir.ArrayDecl, "space", "layout")
LAYOUT_OPTIONS = _options(ir.Layout)

_ESCAPES = {"\\": "\\", '"': '"', "n": "\n", "r": "\r", "t": "\t"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")


def quote(text: str) -> str:
    """A string on one line, with everything that is invisible escaped."""
    escaped = (c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)
    return '"' + "".join(escaped).replace('"', '\\"') + '"'


def unquote(spelling: str) -> str:
    """Raises ValueError for an unknown escape."""

    def character(match: re.Match[str]) -> str:
        if len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in _ESCAPES:
            raise ValueError(f"this string has a bad escape, {match[0]}")
        return _ESCAPES[match[1]]

    return _ESCAPE.sub(character, spelling[1:-1])
