"""IR to text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import ir
from ..build import literal
from ..errors import Span
from ..ops import CONVERSIONS
from ..traverse import targets
from ..types import BOOL, F32, I32
from . import syntax
from .syntax import PRECEDENCE, SYMBOLS, quote

_WIDTH = 100
_POSITION_COLUMN = 64
_INDENT = "    "
_BITWISE = ("bitor", "bitxor", "bitand", "shl", "shr")


def format_kernels(kernels: Sequence[ir.Kernel], spans: bool = True) -> str:
    """The `.ffir` text of these kernels, with source positions if `spans`."""
    printer = _Printer(spans)
    for kernel in kernels:
        printer.kernel(kernel)
    return "\n".join(printer.lines) + "\n"


def _name(name: str) -> str:
    return f"`{name}`" if name in syntax.RESERVED else name


def _call(name: str, *args: str) -> str:
    return f"{name}({', '.join(args)})"


def _literal(node: ir.Literal) -> str:
    text = repr(node.value)
    if node.type is F32 and math.isfinite(node.value):
        # The shortest digits that name an f32 can round to its neighbour when they are read as an f64.
        short = next(
            (n for n in (float(f"{node.value:.{k}e}") for k in range(9)) if literal(n, F32) == node), None
        )
        text = text if short is None else repr(short)
    return text if node.type in (BOOL, I32, F32) else f"{text}_{node.type}"


def _element(array: str, indices: Iterable[ir.Expr]) -> str:
    return f"{_name(array)}[{', '.join(map(_expr, indices))}]"


def _operator_of(expr: ir.Expr) -> str | None:
    if not isinstance(expr, ir.Op) or expr.op not in SYMBOLS:
        return None
    # `-1` is a literal, so the operation on one is spelled `neg(1)`.
    return None if expr.op == "neg" and isinstance(expr.args[0], ir.Literal) else expr.op


def _operand(expr: ir.Expr, parent: str, is_left: bool) -> str:
    text, own = _expr(expr), _operator_of(expr)
    if own is None:
        return text
    if PRECEDENCE[own] == PRECEDENCE[parent]:
        bare = is_left and PRECEDENCE[own] != PRECEDENCE["eq"]
    else:
        # Few readers know where the bitwise operators stand.
        is_clear = own == "neg" or (own not in _BITWISE and parent not in _BITWISE)
        bare = is_clear and PRECEDENCE[own] > PRECEDENCE[parent]
    return text if bare else f"({text})"


def _op(node: ir.Op) -> str:
    if node.op == "cast":
        return _call(node.type.name, _expr(node.args[0]))
    if node.op in CONVERSIONS:
        return _call(node.op, _expr(node.args[0]), node.type.name)
    if _operator_of(node) is None:
        return _call(node.op, *map(_expr, node.args))
    symbol, last = SYMBOLS[node.op], _operand(node.args[-1], node.op, False)
    if node.op in syntax.PREFIXES:
        return f"{symbol} {last}" if symbol.isalpha() else symbol + last
    return f"{_operand(node.args[0], node.op, True)} {symbol} {last}"


def _axis(node: ir.Query | ir.Dimension) -> list[str]:
    return [str(node.axis)] if node.axis else []


_EXPRESSIONS: dict[type, Callable[[Any], str]] = {
    ir.Literal: _literal,
    ir.Var: lambda node: _name(node.name),
    ir.Op: _op,
    ir.Call: lambda node: _call(f"@{node.function}", *map(_expr, node.args)),
    ir.Load: lambda node: _element(node.array, node.args),
    ir.Query: lambda node: _call(node.what, *_axis(node)),
    ir.Dimension: lambda node: _call(node.what, _name(node.array), *_axis(node)),
}


def _expr(expr: ir.Expr) -> str:
    return _EXPRESSIONS[type(expr)](expr)


def _collective(stmt: ir.Collective | ir.TileOp) -> str:
    combiner = [] if stmt.combiner is None else [f"@{stmt.combiner}"]
    scope = stmt.scope if isinstance(stmt, ir.Collective) else "tile"
    return _call(f"{scope}_{stmt.op}", *map(_expr, stmt.args), *combiner)


def _print(stmt: ir.Print) -> str:
    parts = [quote(stmt.pieces[0])]
    for value, piece in zip(stmt.values, stmt.pieces[1:], strict=False):
        parts += [_expr(value), quote(piece)]
    return _call("print", *(part for part in parts if part != '""'))


def _for(stmt: ir.For) -> str:
    bounds = [stmt.start, stmt.stop, stmt.step]
    if stmt.stages:
        return f"for {_name(stmt.var.name)} in {_call('pipelined', *map(_expr, bounds), str(stmt.stages))}"
    if stmt.step == ir.Literal(1, stmt.var.type):
        bounds = [stmt.stop] if stmt.start == ir.Literal(0, stmt.var.type) else bounds[:2]
    return f"for {_name(stmt.var.name)} in {_call('unroll' if stmt.unroll else 'range', *map(_expr, bounds))}"


# A statement without its blocks, and without the variables that take its results.
_STATEMENTS: dict[type, Callable[[Any], str]] = {
    ir.Assign: lambda stmt: _expr(stmt.value),
    ir.Store: lambda stmt: f"{_element(stmt.array, stmt.indices)} = {_expr(stmt.value)}",
    ir.LoadRun: lambda stmt: _call("load_run", _element(stmt.array, [stmt.index])),
    ir.StoreRun: lambda stmt: _call(
        "store_run", _element(stmt.array, [stmt.index]), *map(_expr, stmt.values)
    ),
    ir.Clear: lambda stmt: _call("clear", _name(stmt.array)),
    ir.Atomic: lambda stmt: _call(
        f"atomic_{stmt.op}", _element(stmt.array, stmt.indices), *map(_expr, stmt.args)
    ),
    ir.Collective: _collective,
    ir.TileOp: _collective,
    ir.TileLoad: lambda stmt: _call("tile_load", _element(stmt.array, stmt.indices), _expr(stmt.other)),
    ir.TileStore: lambda stmt: _call("tile_store", _element(stmt.array, stmt.indices), _expr(stmt.value)),
    ir.Barrier: lambda stmt: "barrier()" if stmt.orders_global else "shared_barrier()",
    ir.If: lambda stmt: f"if {_expr(stmt.condition)}",
    ir.For: _for,
    ir.While: lambda stmt: f"while {_expr(stmt.condition)}",
    ir.Break: lambda stmt: "break",
    ir.Continue: lambda stmt: "continue",
    ir.Return: lambda stmt: f"return {', '.join(map(_expr, stmt.values))}" if stmt.values else "return",
    ir.Fail: lambda stmt: _call("fail", stmt.error, quote(stmt.message)),
    ir.Debug: lambda stmt: "debug",
    ir.Print: _print,
}


def _setting(value: object) -> str:
    if isinstance(value, tuple):
        return _setting(value[0]) if len(value) == 1 else _call("", *map(_setting, value))
    return _name(str(value))


def _options(node: object, defaults: Mapping[str, object]) -> str:
    given = {name: value for name, default in defaults.items() if (value := getattr(node, name)) != default}
    return "".join(
        f" {name}" if value is True else f" {name}={_setting(value)}" for name, value in given.items()
    )


def _declaration(param: ir.ArrayDecl | ir.ScalarParam) -> str:
    if isinstance(param, ir.ScalarParam):
        default = "" if param.default is None else f" = {_literal(param.default)}"
        return _typed(param.var) + default + _options(param, {"argument": param.var.name, "path": ()})
    shape = ", ".join("?" if size is None else str(size) for size in param.shape)
    options = _options(param, syntax.ARRAY_OPTIONS) + _options(param.layout, syntax.LAYOUT_OPTIONS)
    return f"{_name(param.name)}: {param.element}[{shape}]{options}"


def _typed(var: ir.Var) -> str:
    return f"{_name(var.name)}: {var.type}"


class _Printer:
    def __init__(self, spans: bool) -> None:
        self.lines = [f"ffir {syntax.VERSION}"]
        self._spans = spans
        self._file = ""

    def kernel(self, kernel: ir.Kernel) -> None:
        self.lines.append("")
        params = list(map(_declaration, kernel.params))
        start, end = f"kernel {_name(kernel.name)}(", f"){_options(kernel, syntax.KERNEL_OPTIONS)} {{"
        if len(header := start + ", ".join(params) + end) <= _WIDTH:
            self._line(0, header, kernel.span, name_file=True)
        else:
            self._line(0, start, kernel.span, name_file=True)
            self.lines += [*(f"{_INDENT}{param}," for param in params), end]
        if kernel.doc:
            self.lines += (_INDENT + quote(line) for line in kernel.doc.split("\n"))
        self.lines += (f"{_INDENT}{array.space} {_declaration(array)}" for array in kernel.scratch)
        for function in kernel.functions:
            signature = _call(_name(function.name), *map(_typed, function.params))
            self._line(1, f"func {signature} -> {_setting(function.results)} {{", function.span)
            self._block(function.body, 2)
            self._line(1, "}")
        self._block(kernel.body, 1)
        self._line(0, "}")

    def _line(self, depth: int, text: str, span: Span | None = None, name_file: bool = False) -> None:
        line = _INDENT * depth + text
        if self._spans and span is not None:
            line = f"{line:{_POSITION_COLUMN - 2}}  #@ {self._position(span, name_file)}"
        self.lines.append(line)

    def _position(self, span: Span, name_file: bool) -> str:
        if not span.line:
            return "-"
        file = f"{quote(span.file_name)} " if name_file or span.file_name != self._file else ""
        self._file = span.file_name
        return f"{file}{span.line}:{span.start}-{span.end}"

    def _block(self, block: ir.Block, depth: int) -> None:
        for stmt in block:
            text = _STATEMENTS[type(stmt)](stmt)
            if stmt.BLOCKS:
                self._line(depth, f"{text} {{", stmt.span)
                self._block(getattr(stmt, stmt.BLOCKS[0]), depth + 1)
                self._close(stmt.otherwise if isinstance(stmt, ir.If) else (), depth)
            else:
                results = ", ".join(map(_expr, targets(stmt)))
                self._line(depth, f"{results} = {text}" if results else text, stmt.span)

    def _close(self, otherwise: ir.Block, depth: int) -> None:
        while len(otherwise) == 1 and isinstance(branch := otherwise[0], ir.If):
            self._line(depth, f"}} else if {_expr(branch.condition)} {{", branch.span)
            self._block(branch.then, depth + 1)
            otherwise = branch.otherwise
        if otherwise:
            self._line(depth, "} else {")
            self._block(otherwise, depth + 1)
        self._line(depth, "}")
