"""Which variables and arrays a piece of IR reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from .. import ir
from ..ops import LAZY
from ..traverse import blocks, children, expressions, operands, statements, subexpressions, targets

WRITES = (ir.Store, ir.StoreRun, ir.Atomic, ir.Clear, ir.TileStore)
EXITS = (ir.Break, ir.Continue, ir.Return)
LOOPS = (ir.For, ir.While)


def assignment_counts(block: Iterable[ir.Stmt], params: Iterable[ir.Var] = ()) -> Counter[ir.Var]:
    counts = Counter(params)
    counts.update(var for stmt in statements(block) for var in targets(stmt))
    return counts


def read_counts(block: Iterable[ir.Stmt]) -> Counter[ir.Var]:
    return Counter(expr for expr in expressions(block) if isinstance(expr, ir.Var))


def variables_in(*exprs: ir.Expr) -> set[ir.Var]:
    return {node for node in subexpressions(*exprs) if isinstance(node, ir.Var)}


def reads_memory(*exprs: ir.Expr) -> bool:
    return any(isinstance(node, ir.Load) for node in subexpressions(*exprs))


def can_speculate(*exprs: ir.Expr) -> bool:
    """Whether evaluating these where the program would not is harmless."""
    return not any(
        isinstance(node, ir.Load | ir.Call) or (isinstance(node, ir.Op) and node.op in ("quot", "rem"))
        for node in subexpressions(*exprs)
    )


def written_arrays(block: Iterable[ir.Stmt]) -> set[str]:
    return {
        stmt.array
        for stmt in statements(block)
        if isinstance(stmt, WRITES) or (isinstance(stmt, ir.Instruction) and stmt.writes)
    }


def loaded_arrays(block: ir.Block) -> set[str]:
    return {expr.array for expr in expressions(block) if isinstance(expr, ir.Load)}


def read_arrays(block: ir.Block) -> set[str]:
    loaded = loaded_arrays(block)
    readers = ir.LoadRun, ir.Atomic, ir.TileLoad, ir.Instruction
    return loaded | {stmt.array for stmt in statements(block) if isinstance(stmt, readers) and stmt.array}


def changing_arrays(kernel: ir.Kernel) -> set[str]:
    """Arrays that the kernel writes, and those that may overlap one."""
    arrays, written = kernel.arrays, written_arrays(kernel.body)
    groups = {arrays[name].layout.alias_group for name in written} - {0}
    return written | {name for name, array in arrays.items() if array.layout.alias_group in groups}


def exits_of(block: Iterable[ir.Stmt]) -> set[type[ir.Stmt]]:
    """The kinds of jump that can leave this block."""
    found: set[type[ir.Stmt]] = set()
    for stmt in block:
        if isinstance(stmt, EXITS):
            found.add(type(stmt))
        for inner in blocks(stmt):
            found |= exits_of(inner) & {ir.Return} if isinstance(stmt, LOOPS) else exits_of(inner)
    return found


def is_endless(stmt: ir.Stmt) -> bool:
    """Whether this is `while True`, which only a jump leaves."""
    return (
        isinstance(stmt, ir.While) and isinstance(stmt.condition, ir.Literal) and bool(stmt.condition.value)
    )


def falls_through(block: ir.Block) -> bool:
    """Whether control can reach the end of this block."""
    for stmt in block:
        if isinstance(stmt, EXITS):
            return False
        if isinstance(stmt, ir.If) and not falls_through(stmt.then) and not falls_through(stmt.otherwise):
            return False
        if isinstance(stmt, ir.While) and is_endless(stmt) and ir.Break not in exits_of(stmt.body):
            return False
    return True


def certain_nodes(expr: ir.Expr) -> Iterator[ir.Expr]:
    """The nodes that are evaluated whenever `expr` is."""
    yield expr
    for child in children(expr)[: 1 if isinstance(expr, ir.Op) and expr.op in LAZY else None]:
        yield from certain_nodes(child)


def certain_statements(block: ir.Block) -> Iterator[ir.Stmt]:
    """The statements that run whenever the block does."""
    for stmt in block:
        yield stmt
        if exits_of((stmt,)):
            return


def certain_accesses(block: ir.Block) -> Iterator[tuple[str, tuple[ir.Expr, ...]]]:
    """The (array, indices) pairs that are accessed whenever the block runs."""
    for stmt in certain_statements(block):
        for operand in operands(stmt):
            yield from (
                (node.array, node.args) for node in certain_nodes(operand) if isinstance(node, ir.Load)
            )
        if isinstance(stmt, ir.Store | ir.Atomic):
            yield stmt.array, stmt.indices
        elif isinstance(stmt, ir.If):
            in_both = set(certain_accesses(stmt.otherwise))
            yield from (access for access in certain_accesses(stmt.then) if access in in_both)


def certain_stores(block: ir.Block) -> Iterator[tuple[str, tuple[ir.Expr, ...]]]:
    """The (array, indices) pairs that are written whenever the block runs."""
    for stmt in certain_statements(block):
        if isinstance(stmt, ir.Store):
            yield stmt.array, stmt.indices
        elif isinstance(stmt, ir.If):
            yield from set(certain_stores(stmt.then)) & set(certain_stores(stmt.otherwise))


def reachable_functions(body: ir.Block, known: Mapping[str, ir.Function]) -> tuple[ir.Function, ...]:
    """The functions that a body needs, each before its callers."""
    ordered: dict[str, ir.Function] = {}

    def visit(block: ir.Block) -> None:
        called = [expr.function for expr in expressions(block) if isinstance(expr, ir.Call)]
        combiners = [
            stmt.combiner for stmt in statements(block) if isinstance(stmt, ir.Collective | ir.TileOp)
        ]
        for name in (*called, *combiners):
            if name is not None and name not in ordered:
                visit(known[name].body)
                ordered[name] = known[name]

    visit(body)
    return tuple(ordered.values())
