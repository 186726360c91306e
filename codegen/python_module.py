"""The Python module of an export: a typed function for each kernel, which `runtime.exported` runs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from ..dsl.text.syntax import quote
from ..dsl.types import BOOL, TYPES
from .manifest import ArrayArgument, ScalarArgument, ScalarPart, Signature

_ACCESS = {"none": "not accessed", "read": "read", "write": "written", "read_write": "read and written"}
_LAUNCH_KEYWORDS = ("threads", "blocks")
_BUILTINS = frozenset({"bool", "float", "int", "tuple"})


@dataclass(frozen=True)
class Call:
    """How a kernel is called in Python. Its first `positional` arguments may be given by position."""

    signature: Signature
    positional: int


@dataclass(frozen=True)
class _Function:
    name: str
    kernel: str
    parameters: list[str]
    arguments: list[str]
    doc: str


def python_module(module: str, header: str, calls: Sequence[Call]) -> str:
    """The text of `python/<module>.py`."""
    taken = {named.name for call in calls for named in (call.signature, *call.signature.arguments)}
    runtime, launchers, builtins = (_unused(name, taken) for name in ("_fourfold", "_launch", "_builtins"))
    needs_builtins = any(call.signature.name in _BUILTINS for call in calls)
    writer = _Writer(runtime, f"{builtins}." if needs_builtins else "", taken)
    return _template().render(
        header=header,
        module=module,
        runtime=runtime,
        launchers=launchers,
        builtins=builtins,
        needs_builtins=needs_builtins,
        functions=[writer.function(call) for call in calls],
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"string": quote, "docstring": _docstring}
    text = (resources.files(__package__) / "templates" / "python" / "module.py.j2").read_text("utf-8")
    return environment.from_string(text)


def _docstring(text: str) -> str:
    lines = [quote(line)[1:-1] for line in text.split("\n")]
    return '"""' + "\n".join(lines) + ("\n" if len(lines) > 1 else "") + '"""'


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


@dataclass(frozen=True)
class _Writer:
    """`runtime` is the name of the runtime's module, and `builtins` what goes before a built-in type."""

    runtime: str
    builtins: str
    taken: Collection[str]

    def function(self, call: Call) -> _Function:
        signature = call.signature
        names = [
            _unused(argument.name, self.taken) if argument.name in _LAUNCH_KEYWORDS else argument.name
            for argument in signature.arguments
        ]
        parameters = list(map(self._parameter, names, signature.arguments))
        parameters.insert(_positional_count(call), "*")
        keywords = (
            _LAUNCH_KEYWORDS if signature.launch == "threads" and signature.block else (signature.launch,)
        )
        optional = " | None = None" if len(keywords) > 1 else ""
        parameters += [f"{keyword}: {self.runtime}.Extents{optional}" for keyword in keywords]
        # A module gives its own meaning to names such as `__all__` and `__getattr__`.
        is_special = signature.name.startswith("__") and signature.name.endswith("__")
        return _Function(
            _unused(signature.name, self.taken) if is_special else signature.name,
            signature.name,
            parameters,
            [*names, *(f"{keyword}={keyword}" for keyword in keywords)],
            _doc(signature, names),
        )

    def _parameter(self, name: str, argument: ArrayArgument | ScalarArgument) -> str:
        if isinstance(argument, ArrayArgument):
            return f"{name}: {self.runtime}.Array"
        annotation = _nested(
            argument.parts, self._python_type, lambda items: f"{self.builtins}tuple[{', '.join(items)}]"
        )
        if not _has_default(argument):
            return f"{name}: {annotation}"
        return f"{name}: {annotation} = {_nested(argument.parts, self._default, _tuple)}"

    def _python_type(self, part: ScalarPart) -> str:
        scalar = TYPES[part.type]
        return self.builtins + ("bool" if scalar is BOOL else "float" if scalar.is_float else "int")

    def _default(self, part: ScalarPart) -> str:
        assert part.default is not None
        scalar = TYPES[part.type]
        if not scalar.is_float:
            return part.default
        value = float(part.default)
        if not math.isfinite(value):
            return f'{self.builtins}float("{value}")'
        # 1e-05 as it was written, not all the digits of the nearest f32.
        short = float(str(scalar(value)))
        return repr(short if float(scalar(short)) == value else value)


def _has_default(argument: ArrayArgument | ScalarArgument) -> bool:
    return isinstance(argument, ScalarArgument) and argument.parts[0].default is not None


def _positional_count(call: Call) -> int:
    """Python allows a required argument after an optional one only as a keyword, though .ffir allows it."""
    optional = [_has_default(argument) for argument in call.signature.arguments[: call.positional]]
    return next((i for i in range(1, len(optional)) if optional[i - 1] and not optional[i]), len(optional))


def _nested(
    parts: Sequence[ScalarPart],
    leaf: Callable[[ScalarPart], str],
    group: Callable[[Sequence[str]], str],
    depth: int = 0,
) -> str:
    """A scalar argument's text, with its parts grouped as their paths say."""
    if len(parts[0].path) == depth:
        return leaf(parts[0])
    items = itertools.groupby(parts, lambda part: part.path[depth])
    return group([_nested(list(members), leaf, group, depth + 1) for _, members in items])


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _doc(signature: Signature, names: Sequence[str]) -> str:
    lines = [signature.doc or f"Launch the kernel {signature.name}.", "", "Args:"]
    lines += [f"    {name}: {describe(arg)}." for name, arg in zip(names, signature.arguments, strict=True)]
    axes = f", as a tuple of {signature.grid_rank}" if signature.grid_rank > 1 else ""
    if signature.launch == "threads":
        lines.append(f"    threads: How many times the body runs{axes}.")
    if signature.block:
        instead = "In place of `threads`: how" if signature.launch == "threads" else "How"
        size = " x ".join(map(str, signature.block))
        lines.append(f"    blocks: {instead} many blocks of {size} threads run{axes}.")
    return "\n".join([*lines, "", f"Source: {signature.source}"])


def describe(argument: ArrayArgument | ScalarArgument) -> str:
    if isinstance(argument, ScalarArgument):
        return _nested(argument.parts, lambda part: part.type, _tuple)
    rank = f"{argument.rank}{' or more' if argument.any_rank else ''}"
    fields = f", whose last axis holds {_tuple(argument.fields)}" if argument.fields else ""
    return f"{argument.element} array of rank {rank}{fields}, {_ACCESS[argument.access]}"
