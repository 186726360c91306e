"""Reporting failures through the status word, a driver's cutting a loop short among them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.values import Values
from ...dsl.build import Names, literal, op
from ...dsl.traverse import blocks, expand, operands, subexpressions
from ...dsl.types import U32
from ..manifest import Failure
from .loops import literal_passes
from .machine import STATUS

# Far below any driver's limit, even if each pass calls maths that has a loop of its own.
_FEW_PASSES = 256
_CUT_SHORT = (
    "the driver ended a loop early, so the results are wrong; "
    "it allows a thread about 65535 passes in all, so use another device or a newer driver"
)


def has_long_loops(kernel: ir.Kernel) -> bool:
    passes: dict[str, float] = {}
    for function in kernel.functions:
        values = Values.of(kernel, function.body, function.params)
        passes[function.name] = _most_passes(function.body, values, passes)
    return _most_passes(kernel.body, Values.of(kernel), passes) > _FEW_PASSES


def _most_passes(block: ir.Block, values: Values, in_function: Mapping[str, float]) -> float:
    total = 0.0
    for stmt in block:
        calls = (node for node in subexpressions(*operands(stmt)) if isinstance(node, ir.Call))
        inner = sum(_most_passes(body, values, in_function) for body in blocks(stmt))
        if isinstance(stmt, ir.For | ir.While):
            inner = (inner + 1) * (_own_passes(stmt, values) + 1 if isinstance(stmt, ir.For) else math.inf)
        total += inner + sum(in_function[call.function] for call in calls)
    return total


def _own_passes(loop: ir.For, values: Values) -> float:
    if (step := values.range(loop.step).low) <= 0:
        return literal_passes(loop) or math.inf
    start, stop = values.linear(loop.start), loop.stop
    # A tail ends at `min(start + lanes, count)`.
    stops = map(values.linear, stop.args if isinstance(stop, ir.Op) and stop.op == "min" else (stop,))
    distances = [form.constant - start.constant for form in stops if form.terms == start.terms]
    return max(0, min([values.range(stop).high - values.range(loop.start).low, *distances])) / step


def watch_loops(kernel: ir.Kernel) -> ir.Kernel:
    """Once such a driver has run out of passes it ends every loop after one, which a last loop notices."""
    names = Names.of_kernel(kernel)
    # The driver can't know that this is 2, so it keeps the loop.
    two = op("sub", 2, op("shr_in_range", ir.Query("grid_size"), 31))

    def check() -> ir.Block:
        made = names.var("~passes_made")
        loop = ir.For(names.var("~k"), literal(0), two, literal(1), (ir.Assign(made, op("add", made, 1)),))
        fail = ir.Fail("DeviceError", _CUT_SHORT, span=kernel.span)
        return ir.Assign(made, literal(0)), loop, ir.If(op("ne", made, 2), (fail,))

    body = expand(kernel.body, lambda stmt: (*check(), stmt) if isinstance(stmt, ir.Return) else (stmt,))
    return replace(kernel, body=(*body, *check()))


def lower_failures(kernel: ir.Kernel) -> tuple[ir.Kernel, tuple[Failure, ...]]:
    names, codes = Names.of_kernel(kernel), dict[tuple[str, str, str], int]()

    def rule(stmt: ir.Stmt) -> ir.Block:
        if not isinstance(stmt, ir.Fail):
            return (stmt,)
        span, earlier, at = stmt.span, names.var("~earlier", U32), (literal(0),)
        code = codes.setdefault((stmt.error, stmt.message, f"{span.file_name}:{span.line}"), len(codes) + 1)
        record = ir.Atomic((), "exchange", STATUS, at, (literal(code, U32),))
        return ir.Atomic((earlier,), "load", STATUS, at, (), span=span), ir.If(
            op("eq", earlier, 0), (record,)
        )

    body = expand(kernel.body, rule)
    if not codes:
        return kernel, ()
    params = (*kernel.params, ir.ArrayDecl(STATUS, U32, (1,)))
    return replace(kernel, params=params, body=body), tuple(Failure(n, *key) for key, n in codes.items())
