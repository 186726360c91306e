"""The front end's entry point: a kernel's definition to its IR."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import ir
from ..analysis.usage import reachable_functions, read_arrays, written_arrays
from ..analysis.webs import rename_webs
from ..build import Names
from ..collection import collector_paused
from ..definitions import KernelDefinition, Parameter
from ..errors import CompileError, Span
from ..traverse import expressions, rewrite_block
from ..validate import validate
from . import arrays, functions, tiles
from .builder import Builder, Watch
from .coercion import coerce_to, resolve_type
from .values import (
    Group,
    Scalar,
    Value,
    ValueType,
    blank,
    from_python,
    leaf_names,
    leaf_types,
    leaves,
    with_leaves,
)

DEFAULT_BLOCK = (256,)


@dataclass(frozen=True)
class Compiled:
    """A kernel's IR, which holds only while each of `watches` still reads the same."""

    kernel: ir.Kernel
    watches: tuple[Watch, ...]


@collector_paused()
def compile_kernel(definition: KernelDefinition, differentiating: bool = False) -> Compiled:
    """With `differentiating`, the IR also holds the custom derivative rules of what it calls."""
    span = definition.source.span(definition.source.node)
    if missing := definition.unbound:
        example = ", ".join(f"{name}=..." for name in missing)
        hint = f"bind them: {definition.name}_1 = {definition.source.function.__name__}.specialize({example})"
        raise CompileError(f"'{definition.name}' is generic in {', '.join(missing)}", span, hint)
    try:
        return _compile(definition, span, differentiating)
    except RecursionError:
        raise CompileError("this kernel's code or types nest too deeply", span) from None
    except CompileError as error:
        error.span = error.span if error.span.line else span
        raise


def _compile(definition: KernelDefinition, span: Span, differentiating: bool) -> Compiled:
    source = definition.source
    constants = {p.name: definition.bindings.get(p.name, p.default) for p in definition.constants}
    block = definition.block_shape(constants)
    builder = Builder(Names(p.name for p in source.parameters), block or DEFAULT_BLOCK, source, span=span)
    builder.differentiating = int(differentiating)
    types = {name: resolve_type(builder, definition.bindings[name], {}) for name in definition.type_variables}
    scalars: dict[str, list[ir.ScalarParam]] = {}
    arguments = {p.name: _argument(builder, p, constants, types, scalars) for p in source.parameters}
    body = _resolve_extents(builder, functions.compile_body(builder, source, arguments, types).statements)
    params = [param for name in arguments for param in scalars.get(name) or _array_param(builder, name)]
    kernel = ir.Kernel(
        definition.name,
        tuple(params),
        body,
        cooperative=builder.cooperative,
        block=block or (DEFAULT_BLOCK if builder.cooperative else ()),
        fast_math=definition.fast_math,
        doc=inspect.getdoc(source.function) or "",
        span=span,
    )
    return Compiled(_finish(builder, kernel), tuple(builder.watches.values()))


def _argument(
    builder: Builder,
    parameter: Parameter,
    constants: Mapping[str, Any],
    types: dict[str, ValueType],
    scalars: dict[str, list[ir.ScalarParam]],
) -> Value:
    builder.span = parameter.span
    if parameter.kind == "const":
        return functions.as_constant(builder, parameter, from_python(constants[parameter.name]))
    if parameter.annotation is None and parameter.kind == "array":
        raise builder.error(
            f"the array '{parameter.name}' needs an element type", f"write {parameter.name}: Array[f32]"
        )
    if parameter.annotation is None:
        hint = f"write {parameter.name}: Array[f32], {parameter.name}: f32 or {parameter.name}: Const[int]"
        raise builder.error(f"the argument '{parameter.name}' needs a type", hint)
    declared = resolve_type(builder, parameter.annotation, types)
    if parameter.kind == "array":
        return arrays.declare_argument(builder, parameter.name, declared)
    shape = blank(declared)
    names = (
        [builder.names.fresh(name) for name in leaf_names(parameter.name, shape)]
        if isinstance(shape, Group)
        else [parameter.name]
    )
    variables = [ir.Var(name, type.computed) for name, type in zip(names, leaf_types(declared), strict=True)]
    defaults: Sequence[ir.Literal | None] = [None] * len(variables)
    if parameter.default is not inspect.Parameter.empty:
        given = leaves(coerce_to(builder, from_python(parameter.default), declared))
        defaults = [
            leaf.expr for leaf in given if isinstance(leaf, Scalar) and isinstance(leaf.expr, ir.Literal)
        ]
    scalars[parameter.name] = [
        ir.ScalarParam(var, parameter.name, path, default)
        for var, path, default in zip(variables, _paths(shape), defaults, strict=True)
    ]
    return functions.as_annotated(
        builder, with_leaves(shape, map(Scalar, variables)), parameter.annotation, types
    )


def _paths(value: Value) -> Iterator[tuple[int, ...]]:
    if isinstance(value, Group):
        for position, item in enumerate(value.items):
            yield from ((position, *path) for path in _paths(item))
    else:
        yield ()


def _array_param(builder: Builder, name: str) -> list[ir.ArrayDecl]:
    if name not in builder.arrays:
        return []
    decl = builder.arrays[name].decl
    return [replace(decl, shape=(*decl.shape, len(decl.fields)), any_rank=False) if decl.fields else decl]


def _resolve_extents(builder: Builder, body: ir.Block) -> ir.Block:
    dimensions = (expr for expr in expressions(body) if isinstance(expr, ir.Dimension))
    counted = {dimension.array for dimension in dimensions if dimension.axis == arrays.ALL_AXES}
    for name, state in builder.arrays.items():
        if state.decl.any_rank and (state.decl.fields or name in counted):
            builder.require_rank(name, max(1, len(state.decl.shape)), exact=True)
    return rewrite_block(
        body, lambda node: arrays.resolve_extent(builder, node) if isinstance(node, ir.Dimension) else node
    )


def _finish(builder: Builder, kernel: ir.Kernel) -> ir.Kernel:
    queries = [expr for expr in expressions(kernel.body) if isinstance(expr, ir.Query)]
    grid_rank = 1 + max(
        (q.axis for q in queries if q.what in ("global_id", "block_id", "grid_size")), default=0
    )
    if kernel.cooperative and any(query.what == "global_id" for query in queries):
        if grid_rank > len(kernel.block):
            hint = "give the block as many axes, as in @ff.kernel(block=(16, 16))"
            raise CompileError("ff.global_id uses more axes than the block has", kernel.span, hint)
        grid_rank = len(kernel.block)
    kernel = adopt(
        builder, replace(kernel, body=rename_webs(kernel.body, kernel.scalars), grid_rank=grid_rank)
    )
    kernel = tiles.resolve_stores(kernel)
    # Among the rest, this checks uniformity and depth, so that every device refuses the same kernels.
    validate(kernel)
    return kernel


def adopt(builder: Builder, kernel: ir.Kernel) -> ir.Kernel:
    """The kernel with those of the builder's arrays and functions that it uses."""
    used = read_arrays(kernel.body) | written_arrays(kernel.body)
    scratch = (
        state.decl for name, state in builder.arrays.items() if name in used and state.decl.space != "global"
    )
    known = {function.name: function for function in kernel.functions} | builder.functions
    return replace(kernel, scratch=tuple(scratch), functions=reachable_functions(kernel.body, known))
