"""From a Python signature to a torch.library schema."""

from __future__ import annotations

import inspect
import itertools
import json
import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..dsl.definitions import Parameter
from ..dsl.types import as_type

_PLAIN = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Input:
    name: str
    # As a schema spells it.
    type: str
    default: Any = _NO_DEFAULT

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")


def of_python(name: str, annotation: Any, default: Any) -> Input:
    """A tensor, unless its annotation or its default is one of Python's own plain types."""
    options = [each for each in typing.get_args(annotation) if each is not type(None)] or [annotation]
    plain = _PLAIN.get(options[0]) if len(options) == 1 else None
    return Input(name, (plain or _PLAIN.get(type(default), "Tensor")) + "?" * (default is None), default)


def of_number(op: str, parameter: Parameter, default: Any) -> Input:
    """A kernel's scalar, or a constant."""
    scalar = as_type(parameter.annotation)
    if scalar is not None:
        spelling = "float" if scalar.is_float else "SymInt" if scalar.is_integer else "bool"
    elif parameter.annotation is str:
        spelling = "str"
    elif parameter.kind == "value" and isinstance(parameter.annotation, typing.TypeVar):
        spelling = "Scalar"
    else:
        raise TypeError(
            f"{op}: PyTorch can't pass '{parameter.name}', as it is not declared as a number, bool or "
            "string; wrap the call in a Python function, or bind a constant with .specialize()"
        )
    # A constant chooses the code, so PyTorch must not treat it as a size that varies.
    return Input(
        parameter.name, "int" if (spelling, parameter.kind) == ("SymInt", "const") else spelling, default
    )


def _is_literal(value: Any) -> bool:
    return type(value) in _PLAIN and (type(value) is not float or math.isfinite(value))


def declared(inputs: Sequence[Input], mutated: Sequence[str] = (), defaults: bool = True) -> str:
    """None stands for a default that a schema can't spell, such as infinity."""
    parts = []
    for position, each in enumerate(inputs):
        spelling = each.type.replace("Tensor", f"Tensor(a{position}!)") if each.name in mutated else each.type
        value = json.dumps(each.default) if isinstance(each.default, str) else each.default
        if each.default is not _NO_DEFAULT and (each.type == "Any" or not _is_literal(each.default)):
            spelling, value = spelling.rstrip("?") + "?", None
        # Only the last arguments of a schema may have defaults.
        has_default = defaults and all(later.default is not _NO_DEFAULT for later in inputs[position:])
        parts.append(f"{spelling} {each.name}" + f"={value}" * has_default)
    return ", ".join(parts)


def completed(inputs: Sequence[Input], values: Sequence[Any]) -> list[Any]:
    """Every argument of a call. PyTorch leaves out the last ones if they equal their defaults."""
    pairs = itertools.zip_longest(inputs, values)
    return [
        each.default if value is None and each.default is not _NO_DEFAULT else value for each, value in pairs
    ]
