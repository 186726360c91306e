"""An ES module that holds a file's WGSL, with a function for each kernel."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from ..manifest import ArrayArgument, EntryPoint, KernelManifest, Manifest, ScalarArgument, ScalarPart
from ..namer import TEMPLATES
from .text import describe_argument, summary, template

_SPECIAL_VALUES = {"True": "true", "False": "false", "inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}
# Tags, code fences, and the ends of a comment and of a page's script.
_MEANINGFUL_IN_JSDOC = re.compile(r"@|`(?=`)|(?<=`)`|(?<=[*<])/")
_MEANINGFUL_IN_TEMPLATE = re.compile(r"[\\`]|\$(?=\{)|(?<=<)[/!]")
_ENTRY_FIELDS = ("name", "bindings", "parameters", "parameters_size", "dispatch", "failures")


def javascript_module(manifest: Manifest, header: str, wgsl: str) -> str:
    kernels = [kernel for kernel in manifest.kernels if "wgsl" in kernel.entry_points]
    return template("module.js.j2").render(
        header=header,
        needs=json.dumps(manifest.needs["wgsl"]),
        functions=[_function(kernel, {each.signature.name for each in kernels}) for kernel in kernels],
        launcher=(TEMPLATES / "hosts" / "launch.js").read_text("utf-8"),
        wgsl=_MEANINGFUL_IN_TEMPLATE.sub(r"\\\g<0>", wgsl),
    )


def _function(kernel: KernelManifest, taken: set[str]) -> dict[str, Any]:
    signature = kernel.signature
    name = signature.name
    # `await import(...)` would call an export of this name.
    while signature.name == "then" and name in taken:
        name += "_"
    rank = signature.grid_rank
    return {
        "name": name,
        "doc": [_MEANINGFUL_IN_JSDOC.sub(r"\\\g<0>", line) for line in summary(signature)],
        "arguments": [
            (_type(each), _documented_name(each), describe_argument(signature, each))
            for each in signature.arguments
        ],
        "launch": signature.launch,
        "grid": "number" if rank == 1 else f"readonly [{', '.join(['number'] * rank)}]",
        "signature": _json(
            {key: getattr(signature, key) for key in ("name", "launch", "grid_rank", "block")}
        ),
        "max_grid": signature.max_grid,
        "described": [_argument(each) for each in signature.arguments],
        "entries": [_entry(entry) for entry in kernel.entry_points["wgsl"]],
    }


def _documented_name(argument: ArrayArgument | ScalarArgument) -> str:
    is_optional = isinstance(argument, ScalarArgument) and argument.parts[0].default is not None
    return f"[args.{argument.name}]" if is_optional else f"args.{argument.name}"


def _type(argument: ArrayArgument | ScalarArgument) -> str:
    return "DeviceArray" if isinstance(argument, ArrayArgument) else _scalar_type(argument.parts, 0)


def _scalar_type(parts: Sequence[ScalarPart], depth: int) -> str:
    if len(parts[0].path) == depth:
        return "boolean" if parts[0].type == "bool" else "number"
    items = itertools.groupby(parts, lambda part: part.path[depth])
    return f"readonly [{', '.join(_scalar_type(list(members), depth + 1) for _, members in items)}]"


def _json(value: Any) -> str:
    return json.dumps(value, default=dataclasses.asdict).replace("<", "\\u003c")


def _argument(argument: ArrayArgument | ScalarArgument) -> str:
    if isinstance(argument, ArrayArgument):
        return _json(argument)
    parts = (
        f'{{"type": "{part.type}", "path": {list(part.path)}'
        + (f', "default": {_SPECIAL_VALUES.get(part.default, part.default)}}}' if part.default else "}")
        for part in argument.parts
    )
    return f'{{"name": {_json(argument.name)}, "parts": [{", ".join(parts)}], "kind": "scalar"}}'


def _entry(entry: EntryPoint) -> dict[str, str | list[str]]:
    """Each field as JSON; a list has an item to a line."""
    fields = {key: getattr(entry, key) for key in _ENTRY_FIELDS}
    fields["row_multiples"] = tuple(
        (p.array, p.row_multiple) for p in entry.preconditions if p.row_multiple > 1
    )
    return {
        key: list(map(_json, value)) if value and isinstance(value, tuple) else _json(value)
        for key, value in fields.items()
    }
