"""Building the atomics that a target lacks from those that it has."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ...dsl import ir
from ...dsl.build import TRUE, Names, bitcast, op
from ...dsl.traverse import at_span, expand, statements
from ...dsl.types import BOOL, F32
from ..spelling import spelling_of
from ..targets import Target


def lower_atomics(kernel: ir.Kernel, target: Target, as_words: Collection[str]) -> ir.Kernel:
    """The arrays in `as_words` can be reached only as unsigned words."""
    lowering = _Lowering(Names.of_kernel(kernel), target)
    summed = _summed_floats(kernel).difference(as_words) if target.global_float_add else set()

    def rule(stmt: ir.Stmt) -> ir.Block:
        if not isinstance(stmt, ir.Atomic) or not stmt.args:
            return (stmt,)
        if stmt.array in summed:
            return (replace(stmt, op="global_add"),)
        type = stmt.args[0].type
        is_reachable = stmt.array not in as_words or type is type.unsigned
        if is_reachable and spelling_of(target, f"atomic_{stmt.op}", type):
            return (stmt,)
        return at_span(lowering.lower(stmt, type.is_float or not is_reachable), stmt.span)

    return replace(kernel, body=expand(kernel.body, rule))


def _summed_floats(kernel: ir.Kernel) -> set[str]:
    """The global f32 arrays whose atomics all add. Any other would need the array as words."""
    atomics = [stmt for stmt in statements(kernel.body) if isinstance(stmt, ir.Atomic)]
    floats = {
        name for name, array in kernel.arrays.items() if array.space == "global" and array.element is F32
    }
    return floats - {stmt.array for stmt in atomics if stmt.op != "add"}


class _Lowering:
    def __init__(self, names: Names, target: Target) -> None:
        self._names, self._target = names, target

    def lower(self, stmt: ir.Atomic, needs_words: bool) -> ir.Block:
        type, names = stmt.args[0].type, self._names
        word = type.unsigned if needs_words or type.size == 8 else type
        index, args = names.var("~index"), [names.var("~operand", type) for _ in stmt.args]
        setup = ir.Assign(index, stmt.indices[0]), *map(ir.Assign, args, stmt.args)
        found, bits = names.var("~found", word), tuple(bitcast(arg, word) for arg in args)
        on_words = replace(stmt, results=(found,), indices=(index,), args=bits)
        work: ir.Block = (on_words if stmt.results else replace(on_words, results=()),)
        if stmt.op == "compare_exchange" and not spelling_of(self._target, "atomic_compare_exchange", word):
            attempt, succeeded = self._attempt(on_words)
            is_decided = op("or", succeeded, op("ne", found, bits[0]))
            work = (ir.While(TRUE, (attempt, ir.If(is_decided, (ir.Break(),)))),)
        elif stmt.op in ("min", "max") or (stmt.op == "add" and type.is_float):
            seen = names.var("~seen", word)
            wanted = bitcast(op(stmt.op, bitcast(seen, type), args[0]), word)
            attempt, succeeded = self._attempt(replace(on_words, args=(seen, wanted)))
            retry = ir.While(TRUE, (attempt, ir.If(succeeded, (ir.Break(),)), ir.Assign(seen, found)))
            work = replace(on_words, results=(seen,), op="load", args=()), retry
        return *setup, *work, *(ir.Assign(result, bitcast(found, type)) for result in stmt.results)

    def _attempt(self, exchange: ir.Atomic) -> tuple[ir.Atomic, ir.Expr]:
        """One try at a compare-exchange, and whether it took place."""
        (found,), expected = exchange.results, exchange.args[0]
        if spelling_of(self._target, "atomic_compare_exchange", found.type):
            return replace(exchange, op="compare_exchange"), op("eq", found, expected)
        succeeded = self._names.var("~exchanged", BOOL)
        return replace(exchange, results=(found, succeeded), op="try_exchange"), succeeded
