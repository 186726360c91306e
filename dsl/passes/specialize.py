"""Telling a kernel what is known of its array arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import ir
from ..analysis.uniformity import Uniformity
from ..analysis.usage import read_arrays, written_arrays
from ..traverse import expand, rewrite_block


def specialize(kernel: ir.Kernel, layouts: Sequence[ir.Layout], same_as: Sequence[int] = ()) -> ir.Kernel:
    """`same_as` gives, for each array, the first one that is the very same view of memory.

    Accesses go to that one, so passing an array twice is as fast as passing it once.
    """
    arrays = [param for param in kernel.params if isinstance(param, ir.ArrayDecl)]
    renames = {
        array.name: arrays[first].name
        for array, first in zip(arrays, same_as, strict=False)
        if array is not arrays[first]
        and (array.shape, array.any_rank) == (arrays[first].shape, arrays[first].any_rank)
    }

    def rename(node: Any) -> Any:
        name = getattr(node, "array", "")
        return replace(node, array=renames[name]) if name in renames else node

    body = kernel.body
    if renames:
        merged = expand(rewrite_block(body, rename), lambda stmt: (rename(stmt),))
        # A load that decides whether a barrier is reached must stay one from a read-only array.
        if not (kernel.cooperative and Uniformity(replace(kernel, body=merged)).first_violation()):
            body = merged
    used = read_arrays(body) | written_arrays(body)
    sharers = Counter(
        layout.alias_group for array, layout in zip(arrays, layouts, strict=True) if array.name in used
    )
    described = {
        array.name: replace(
            array, layout=layout if sharers[layout.alias_group] > 1 else replace(layout, alias_group=0)
        )
        for array, layout in zip(arrays, layouts, strict=True)
    }
    params = tuple(described[p.name] if isinstance(p, ir.ArrayDecl) else p for p in kernel.params)
    return replace(kernel, params=params, body=body)
