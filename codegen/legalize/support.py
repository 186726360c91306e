"""Refusing what a target can't express."""

from __future__ import annotations

import math

from ...dsl import ir
from ...dsl.errors import Span, UnsupportedError
from ...dsl.traverse import all_statements, blocks, operands, subexpressions
from ...dsl.types import U64, Type
from ..spelling import spelling_of
from ..targets import WIDE_TYPES, Target

_BROWSER_DEPTH = 127


def check_support(kernel: ir.Kernel, target: Target) -> None:
    def check_type(type: Type, span: Span) -> None:
        if type.name in WIDE_TYPES - target.wide_types:
            hint = f"use {type.name[0]}32, or a target that has {type}"
            raise UnsupportedError(f"{target.name} has no {type}, which '{kernel.name}' uses", span, hint)

    for type in (*(array.element for array in kernel.arrays.values()), *(v.type for v in kernel.scalars)):
        check_type(type, kernel.span)
    for stmt in all_statements(kernel):
        for node in subexpressions(*operands(stmt)):
            check_type(node.type, stmt.span if stmt.span.line else kernel.span)
        is_wide_atomic = isinstance(stmt, ir.Atomic) and stmt.args[0].type.size == 8
        if is_wide_atomic and spelling_of(target, "atomic_exchange", U64) is None:
            raise UnsupportedError(f"{target.name} has no 64-bit atomics", stmt.span, "use a 32-bit array")
    if kernel.cooperative and (threads := math.prod(kernel.block)) > target.max_block:
        message = (
            f"'{kernel.name}' has {threads} threads in a block, but {target.name} allows {target.max_block}"
        )
        raise UnsupportedError(message, kernel.span, "use a smaller block")


def check_shared_bytes(kernel: ir.Kernel, size: int, target: Target) -> None:
    if size > target.max_shared_bytes:
        raise UnsupportedError(
            f"'{kernel.name}' needs {size} bytes of shared memory, "
            f"but {target.name} allows {target.max_shared_bytes}",
            kernel.span,
            "use smaller shared arrays; block and subgroup operations take some too",
        )


def check_local_bytes(kernel: ir.Kernel, size: int, target: Target) -> None:
    """Past WGSL's limit WebKit refuses a shader, and NVIDIA's Vulkan driver loses the device."""
    if target.max_local_bytes and size > target.max_local_bytes:
        raise UnsupportedError(
            f"'{kernel.name}' needs {size} bytes of local arrays, "
            f"but {target.name} allows {target.max_local_bytes}",
            kernel.span,
            "use smaller or fewer local arrays, or a scratch array as an argument",
        )


def check_depth(kernel: ir.Kernel, target: Target) -> None:
    """Browsers count a level for each statement that holds others, and one for each pair of braces."""

    def visit(block: ir.Block, depth: int) -> None:
        for stmt in block:
            for number, inner in enumerate(blocks(stmt)):
                if depth + 2 > _BROWSER_DEPTH:
                    message = f"'{kernel.name}' nests branches and loops more deeply than browsers allow"
                    hint = "keep to 60 levels, by joining conditions or returning early"
                    raise UnsupportedError(message, stmt.span if stmt.span.line else kernel.span, hint)
                is_elif = number == 1 and len(inner) == 1 and isinstance(inner[0], ir.If)
                visit(inner, depth + (1 if is_elif else 2))

    if target.strict_uniformity and target.declares_extensions:
        for body in (kernel.body, *(function.body for function in kernel.functions)):
            visit(body, 1)
