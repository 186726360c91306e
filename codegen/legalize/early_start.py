"""Which CUDA kernels may start while the one before them is ending, and wait for it themselves.

That hides most of the gap between two launches. But a compiler may move an access through a restricted
pointer ahead of the wait, so such a kernel has none. It is chosen only if it has little use for them.
"""

from __future__ import annotations

from collections.abc import Collection

from ...dsl import ir
from ...dsl.analysis.usage import LOOPS, WRITES, variables_in
from ...dsl.traverse import blocks, contains, operands, statements, subexpressions, targets
from ..targets import Target

_FIRST_ARCHITECTURE = 90


def starts_early(kernel: ir.Kernel, target: Target) -> bool:
    if target.architecture < _FIRST_ARCHITECTURE or contains(kernel.body, ir.Instruction):
        return False
    arguments = {name for name, array in kernel.arrays.items() if array.space == "global"}
    loops = (stmt for stmt in statements(kernel.body) if isinstance(stmt, LOOPS))
    return _loads_come_first(kernel.body, arguments) and not any(_gathers(loop, arguments) for loop in loops)


def _load_indices(stmt: ir.Stmt, arrays: Collection[str]) -> list[ir.Expr]:
    """Where a statement itself loads from these arrays, which are flat."""
    nodes = subexpressions(*operands(stmt))
    indices = [node.args[0] for node in nodes if isinstance(node, ir.Load) and node.array in arrays]
    return indices + (operands(stmt) if isinstance(stmt, ir.LoadRun) and stmt.array in arrays else [])


def _loads_come_first(body: ir.Block, arguments: Collection[str]) -> bool:
    """Whether no load follows a fence: a statement that only `restrict` could lift it over."""
    late_loads = []

    def visit(block: ir.Block, fenced: bool) -> tuple[bool, bool]:
        """Whether the block loads, and whether a fence may have been passed by its end."""
        block_loads = False
        for stmt in block:
            inner = [visit(each, fenced) for each in blocks(stmt)]
            loads = bool(_load_indices(stmt, arguments)) or any(inner_loads for inner_loads, _ in inner)
            fences = any(inner_fenced for _, inner_fenced in inner)
            # A loop's next pass follows the fences of this one.
            if loads and (fenced or (fences and isinstance(stmt, LOOPS))):
                late_loads.append(stmt)
            block_loads |= loads
            fenced |= fences or isinstance(stmt, ir.Barrier | ir.Collective)
            fenced |= isinstance(stmt, WRITES) and stmt.array in arguments
        return block_loads, fenced

    visit(body, False)
    return not late_loads


def _gathers(loop: ir.Stmt, arguments: Collection[str]) -> bool:
    """Whether one load of a pass gives the index of another.

    Latency bounds such a loop, and without `restrict` it may take more registers, so that fewer threads run.
    """
    loaded: set[ir.Var] = set()
    for stmt in statements([loop]):
        indices = _load_indices(stmt, arguments)
        inner = (node.array for node in subexpressions(*indices) if isinstance(node, ir.Load))
        if loaded & variables_in(*indices) or any(array in arguments for array in inner):
            return True
        if indices or loaded & variables_in(*operands(stmt)):
            loaded.update(targets(stmt))
    return False
