"""Putting legal kernels together in one shader file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import jinja2

from ..dsl import ir
from ..dsl.errors import Span
from ..dsl.traverse import statements
from ..dsl.types import F64, I64, TYPES, U64
from .convention import Parameters, place_parameters
from .expressions import Expressions
from .legalize import Legal
from .legalize.machine import STATUS, Variable
from .manifest import Field
from .namer import TEMPLATES, Namer, comment_lines
from .statements import format_body, instruction_name
from .targets import Target

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class _Array:
    """An array as a template declares it. `views` are the other arrays that lie in its buffer."""

    name: str
    type: str
    variable: Variable
    views: Sequence[_Array] = ()


@dataclass(frozen=True)
class _Function:
    name: str
    parameters: str
    result: str
    body: str


@dataclass(frozen=True)
class _Entry:
    name: str
    comments: Sequence[str]
    group_size: int
    buffers: Sequence[_Array]
    status: _Array | None
    scratch: Sequence[_Array]
    parameters: str
    parameters_type: str
    # The name and type of each field, padding included.
    fields: Sequence[tuple[str, str]]
    queries: set[str]
    tensor_maps: Sequence[str]
    # Where each shared array starts, if they all lie in memory that the launch asks for.
    shared_offsets: Mapping[str, int]
    starts_early: bool
    body: str


def _origin(span: Span) -> list[str]:
    return [f"From {' '.join(comment_lines(span.file_name))}:{span.line}"] if span.line else []


def _shared_offsets(scratch: Sequence[_Array]) -> dict[str, int]:
    """Swizzled arrays are whole KiB, and have to start on one, so such arrays come first."""
    shared = sorted(
        (a for a in scratch if a.variable.space == "shared"), key=lambda a: a.variable.padded_bytes % 1024 > 0
    )
    starts = itertools.accumulate((array.variable.padded_bytes for array in shared), initial=0)
    return {array.name: start for array, start in zip(shared, starts, strict=False)}


class Shader:
    """`entry_names` are the names that entry points would like, which take precedence over all others."""

    def __init__(self, target: Target, entry_names: Iterable[str]) -> None:
        self._target, self._namer = target, Namer(target, top_level=True)
        self._entry_names = self._namer.issue_all(entry_names)
        # A function can't reach buffers, so its variables need only avoid the names of other functions.
        self._function_names = Namer(target)
        self._functions: dict[_Function, _Function] = {}
        self._entries: list[_Entry] = []
        self._helpers: set[str] = set()
        self._instructions: set[tuple[str | int, ...]] = set()
        self._features: set[str] = set()

    def add(
        self, name: str, legal: Legal, bindings: Sequence[Sequence[str]], note: str = ""
    ) -> tuple[str, Parameters]:
        """Returns the entry point's name, and its parameter block as the shader names it."""
        kernel, parameters = place_parameters(legal.kernel)
        text = Expressions(self._target, kernel.fast_math, legal.variables)
        for function in kernel.functions:
            text.functions[function.name] = self._add_function(function, text)
        text.names.clear()
        name = self._entry_names.get(name) or self._namer.issue(name)
        scope = self._namer.inner()
        block_type, block_name = self._namer.issue(f"{name}_Params"), self._outer_name("params", name, scope)
        field_namer = Namer(self._target)
        fields = {expr: replace(f, name=field_namer.issue(f.name)) for expr, f in parameters.fields.items()}
        text.names.update({expr: f"{block_name}.{field.name}" for expr, field in fields.items()})

        def declare(array: str) -> _Array:
            variable = legal.variables[array]
            is_local = variable.space == "local"
            text.arrays[array] = scope.issue(array) if is_local else self._outer_name(array, name, scope)
            return _Array(text.arrays[array], text.type_name(variable.type), variable)

        buffers = [
            replace(declare(first), views=[declare(other) for other in others if other in legal.variables])
            for first, *others in bindings
        ]
        status = declare(STATUS) if legal.failures else None
        # Local arrays are named last, so that none hides a shared one that stands at the top level.
        by_space = sorted(kernel.scratch, key=lambda array: array.space == "local")
        scratch = {array.name: declare(array.name) for array in by_space}
        maps = [scope.issue(f"{each.array}_map") for each in legal.tensor_maps]
        text.names.update({ir.Query("tensor_map", number): name for number, name in enumerate(maps)})
        entry = _Entry(
            name,
            [*comment_lines(kernel.doc), *comment_lines(note), *_origin(kernel.span)],
            legal.dispatch.group_size,
            buffers,
            status,
            [scratch[array.name] for array in kernel.scratch],
            block_name,
            block_type,
            self._padded(fields.values(), parameters.size, text, field_namer),
            text.queries,
            maps,
            _shared_offsets([*scratch.values()]) if legal.dynamic_shared else {},
            legal.starts_early,
            format_body(kernel.body, text, scope),
        )
        self._entries.append(entry)
        self._note_needs(legal, text)
        return name, replace(parameters, fields=fields)

    def _outer_name(self, hint: str, entry: str, scope: Namer) -> str:
        """A name for a buffer or shared array. In WGSL they stand at the top level."""
        if self._target.pointers:
            return scope.issue(hint)
        is_alone = len(self._entry_names) == 1 and not self._entries
        return self._namer.issue(hint if is_alone else f"{entry}_{hint}")

    def _padded(
        self, fields: Iterable[Field], size: int, text: Expressions, namer: Namer
    ) -> list[tuple[str, str]]:
        declared, end = [], 0
        for field in fields:
            declared.append((field.name, text.type_name(TYPES[field.type])))
            end = field.offset + TYPES[field.type].size
        word = text.type_name(TYPES["u32"])
        return declared + [(namer.issue("padding"), word) for _ in range(end, size, 4)]

    def _add_function(self, function: ir.Function, text: Expressions) -> str:
        scope = self._function_names.inner()
        text.names.clear()
        text.names.update({param: scope.issue(param.name) for param in function.params})
        pattern = text.dialect.parameter
        params = ", ".join(
            pattern.format(name=text.names[p], type=text.type_name(p.type)) for p in function.params
        )
        result, body = text.type_name(function.results[0]), format_body(function.body, text, scope)
        # Kernels that call the same function share one copy.
        key = _Function(function.name.partition(".")[0], params, result, body)
        if key not in self._functions:
            self._functions[key] = replace(key, name=self._namer.issue(function.name))
            self._function_names.take(self._functions[key].name)
        return self._functions[key].name

    def _note_needs(self, legal: Legal, text: Expressions) -> None:
        self._helpers |= text.helpers
        self._instructions |= text.instructions
        atomics = (s for s in statements(legal.kernel.body) if isinstance(s, ir.Atomic))
        needs = {
            f"sm_{self._target.architecture}": bool(self._target.architecture),
            "simdgroup_matrices": self._target.simdgroup_matrices and bool(text.instructions),
            "f64": F64 in text.types,
            "i64": I64 in text.types or U64 in text.types,
            "subgroups": legal.uses_subgroups and not self._target.inline_ptx,
            "wide_atomics": any(legal.variables[atomic.array].type.size == 8 for atomic in atomics),
        }
        self._features.update(feature for feature, needed in needs.items() if needed)

    @property
    def needs(self) -> tuple[str, ...]:
        """The optional features that the entry points so far use."""
        return tuple(sorted(self._features))

    def render(self, origin: str) -> str:
        helpers = [_helper(self._target.name, name) for name in sorted(self._helpers)]
        forms = sorted(self._instructions, key=instruction_name)
        helpers += (_instruction(self._target.name, form) for form in forms)
        return _environment.get_template(f"{self._target.name}/shader.j2").render(
            origin=" ".join(comment_lines(origin)),
            features=self._features if self._target.declares_extensions else set(),
            helpers=helpers,
            functions=self._functions.values(),
            entries=self._entries,
        )


@functools.cache
def _helper(target: str, name: str) -> str:
    return str(getattr(_environment.get_template(f"{target}/helpers.j2").module, name)()).rstrip()


@functools.cache
def _instruction(target: str, form: tuple[str | int, ...]) -> str:
    macro = getattr(_environment.get_template(f"{target}/instructions.j2").module, str(form[0]))
    return str(macro(instruction_name(form), *form[1:])).strip()
