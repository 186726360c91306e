"""What a caller needs to know of a kernel, read off its IR."""

from __future__ import annotations

import itertools
import math

from ..dsl import ir
from ..dsl.analysis.usage import LOOPS, certain_accesses, read_arrays, written_arrays
from ..dsl.analysis.values import Values
from ..dsl.limits import MAX_EXTENT
from ..dsl.traverse import expressions, map_blocks, statements
from .manifest import Access, ArrayArgument, Coverage, ScalarArgument, ScalarPart, Signature


def access_of(is_read: bool, is_written: bool) -> Access:
    if is_written:
        return "read_write" if is_read else "write"
    return "read" if is_read else "none"


def signature_of(kernel: ir.Kernel) -> Signature:
    read, written, covered = read_arrays(kernel.body), written_arrays(kernel.body), _coverage(kernel)
    arguments: list[ArrayArgument | ScalarArgument] = []
    for name, group in itertools.groupby(kernel.params, _argument_name):
        params = list(group)
        if isinstance(array := params[0], ir.ArrayDecl):
            access, fields = access_of(name in read, name in written), tuple(f.name for f in array.fields)
            rank, axes = len(array.shape), tuple(covered.get(name, ()))
            arguments.append(
                ArrayArgument(name, array.element.name, rank, access, array.any_rank, fields, axes)
            )
        else:
            arguments.append(
                ScalarArgument(name, tuple(_part(p) for p in params if isinstance(p, ir.ScalarParam)))
            )
    has_global_ids = any(isinstance(e, ir.Query) and e.what == "global_id" for e in expressions(kernel.body))
    return Signature(
        kernel.name,
        tuple(arguments),
        "blocks" if kernel.cooperative else "threads",
        kernel.grid_rank,
        kernel.block,
        MAX_EXTENT // math.prod(kernel.block) if kernel.cooperative and has_global_ids else MAX_EXTENT,
        not kernel.cooperative and _reads_come_first(kernel.body, written),
        f"{kernel.span.file_name}:{kernel.span.line}",
        kernel.doc,
    )


def _argument_name(param: ir.ArrayDecl | ir.ScalarParam) -> str:
    return param.name if isinstance(param, ir.ArrayDecl) else param.argument


def _part(param: ir.ScalarParam) -> ScalarPart:
    return ScalarPart(param.var.type.name, param.path, repr(param.default.value) if param.default else None)


def _coverage(kernel: ir.Kernel) -> dict[str, dict[Coverage, None]]:
    values = Values.of(kernel)
    found: dict[str, dict[Coverage, None]] = {}
    for array, indices in certain_accesses(kernel.body):
        for axis, index in enumerate(map(values.resolve, indices)):
            if isinstance(index, ir.Query) and index.what in ("global_id", "block_id"):
                found.setdefault(array, {})[Coverage(axis, index.axis, index.what)] = None
    return found


def _reads_come_first(body: ir.Block, written: set[str]) -> bool:
    """Whether no thread reads a read-only array after it has written anything."""
    has_written = False
    for stmt in statements(body):
        own = (stmt if isinstance(stmt, LOOPS) else map_blocks(stmt, lambda _: ()),)
        writes = bool(written_arrays(own))
        if read_arrays(own) - written and (has_written or (writes and isinstance(stmt, LOOPS))):
            return False
        has_written |= writes
    return True
