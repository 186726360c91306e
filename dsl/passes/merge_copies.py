"""Making one variable of two, where the first ends in a copy that starts the second.

The result reads better, but hides from analyses which values are fixed, so this comes after all of them.
"""

from __future__ import annotations

from collections import Counter

from .. import ir
from ..analysis.usage import assignment_counts, read_counts
from ..build import is_temporary
from ..traverse import blocks, expand, map_bodies, statements, substitute_block


def merge_copies(kernel: ir.Kernel) -> ir.Kernel:
    return map_bodies(kernel, _merge)


def _mentions(block: ir.Block) -> Counter[ir.Var]:
    return assignment_counts(block) + read_counts(block)


def _merge(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
    everywhere = _mentions(body) + Counter(params)
    merged: dict[ir.Var, list[ir.Var]] = {}
    for block in (body, *(inner for stmt in statements(body) for inner in blocks(stmt))):
        copies = {
            id(s): (s.value, s.var) for s in block if isinstance(s, ir.Assign) and isinstance(s.value, ir.Var)
        }
        in_block, so_far = _mentions(block) if copies else Counter[ir.Var](), Counter[ir.Var]()
        for stmt in block if copies else ():
            so_far.update(_mentions((stmt,)))
            if id(stmt) in copies:
                source, copy = copies[id(stmt)]
                if (
                    so_far[source] == everywhere[source]
                    and so_far[copy] == 1
                    and in_block[copy] == everywhere[copy]
                ):
                    chain = merged.setdefault(source, [source])
                    chain += merged.get(copy, [copy])
                    merged.update(dict.fromkeys(chain, chain))
    renames: dict[ir.Expr, ir.Expr] = {var: min(chain, key=is_temporary) for var, chain in merged.items()}
    body = substitute_block(body, renames)
    return expand(body, lambda s: () if isinstance(s, ir.Assign) and s.var == s.value else (s,))
