"""Which CUDA kernels may start while the one before them is ending, and wait for it themselves.

That hides most of the gap between two launches. But a compiler may move an access through a restricted
pointer ahead of the wait, so such a kernel has none. It is chosen only if it loses nothing by that.
"""

from __future__ import annotations

from ...dsl import ir
from ...dsl.analysis.usage import LOOPS, WRITES
from ...dsl.traverse import blocks, contains, operands, subexpressions
from ..targets import Target

_FIRST_ARCHITECTURE = 90


def starts_early(kernel: ir.Kernel, target: Target) -> bool:
    if target.architecture < _FIRST_ARCHITECTURE or contains(kernel.body, ir.Instruction):
        return False
    return _loads_come_first(kernel)


def _loads_come_first(kernel: ir.Kernel) -> bool:
    """Whether no load of an argument follows a fence: a statement that only `restrict` could lift it over."""
    arguments = {name for name, array in kernel.arrays.items() if array.space == "global"}
    late_loads = []

    def visit(block: ir.Block, fenced: bool) -> tuple[bool, bool]:
        """Whether the block loads, and whether a fence may have been passed by its end."""
        block_loads = False
        for stmt in block:
            inner = [visit(each, fenced) for each in blocks(stmt)]
            nodes = stmt, *subexpressions(*operands(stmt))
            loads = any(isinstance(node, ir.Load | ir.LoadRun) and node.array in arguments for node in nodes)
            loads |= any(inner_loads for inner_loads, _ in inner)
            fences = any(inner_fenced for _, inner_fenced in inner)
            # A loop's next pass follows the fences of this one.
            if loads and (fenced or (fences and isinstance(stmt, LOOPS))):
                late_loads.append(stmt)
            block_loads |= loads
            fenced |= fences or isinstance(stmt, ir.Barrier | ir.Collective)
            fenced |= isinstance(stmt, WRITES) and stmt.array in arguments
        return block_loads, fenced

    visit(kernel.body, False)
    return not late_loads
