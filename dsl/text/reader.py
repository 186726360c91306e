"""Syntax trees to statements and kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import ir
from ..errors import CompileError, Span
from ..types import U32, Type
from ..validate import validate
from . import syntax
from .expressions import ExpressionReader, is_token
from .parser import Document, Node, Syntax


def read_kernels(text: str, file: str) -> list[ir.Kernel]:
    document = Document(text, file)
    kernels: dict[str, ir.Kernel] = {}
    for tree in document.kernels:
        kernel = _Reader(document, document.positions).kernel(tree)
        if kernel.name in kernels:
            raise document.error(tree.children[1], f"the kernel '{kernel.name}' is defined twice")
        try:
            validate(kernel)
        except CompileError as error:
            # The fault is in this text, not in the source that its written positions name.
            raise _first_fault(_Reader(document, {}).kernel(tree)) or error from None
        kernels[kernel.name] = kernel
    return list(kernels.values())


def _first_fault(kernel: ir.Kernel) -> CompileError | None:
    try:
        validate(kernel)
    except CompileError as error:
        return error
    return None


class _Reader(ExpressionReader):
    def __init__(self, document: Document, positions: Mapping[int, Span]) -> None:
        super().__init__(document)
        self._positions = positions

    def _span(self, tree: Syntax) -> Span:
        own = self.document.span_of(tree)
        return self._positions.get(own.line, own)

    # Declarations

    def kernel(self, tree: Syntax) -> ir.Kernel:
        _, name, declared, options, block = tree.children
        params = [
            self._array(p, "global") if p.data == "array" else self._scalar(p) for p in declared.children
        ]
        settings = self._options(options, syntax.KERNEL_OPTIONS)
        doc, scratch, functions, body = [], [], [], []
        for item in block.children:
            if item.data == "doc":
                doc.append(self.string(item.children[0]))
            elif item.data == "scratch":
                scratch.append(self._array(item.children[1], item.children[0].value))
            elif item.data == "function":
                functions.append(self._function(item))
            else:
                body.append(self._statement(item))
        parts = tuple(params), tuple(body), tuple(scratch), tuple(functions)
        return ir.Kernel(self.name(name), *parts, doc="\n".join(doc), span=self._span(tree), **settings)

    def _options(self, options: Syntax, defaults: Mapping[str, object]) -> dict[str, Any]:
        """An option's default tells what kind of value it takes."""
        found: dict[str, Any] = {}
        for option in options.children:
            key, setting = option.children
            if key not in defaults:
                raise self.error(
                    key, f"there is no option '{key}' here", f"choose from {', '.join(defaults)}"
                )
            if key in found:
                raise self.error(key, f"the option '{key}' is given twice")
            default = defaults[key]
            if isinstance(default, bool):
                if setting is not None:
                    raise self.error(key, f"the option '{key}' takes no value")
                found[key.value] = True
            elif setting is not None and isinstance(default, tuple):
                found[key.value] = tuple(
                    map(self.type_named if key == "fields" else self.integer, setting.children)
                )
            elif setting is not None and len(setting.children) == 1:
                found[key.value] = (self.name if isinstance(default, str) else self.integer)(
                    *setting.children
                )
            else:
                raise self.error(key, f"the option '{key}' needs a value")
        return found

    def _array(self, tree: Syntax, space: ir.Space) -> ir.ArrayDecl:
        name, element, extents, options = tree.children
        shape = tuple(None if size == "?" else self.integer(size) for size in extents.children)
        settings = self._options(options, syntax.ARRAY_OPTIONS | syntax.LAYOUT_OPTIONS)
        layout = ir.Layout(**{key: settings.pop(key) for key in syntax.LAYOUT_OPTIONS if key in settings})
        array = ir.ArrayDecl(
            self.name(name), self.type_named(element), shape, space, layout=layout, **settings
        )
        self.arrays[array.name] = array
        return array

    def _scalar(self, tree: Syntax) -> ir.ScalarParam:
        name, type, default, options = tree.children
        var = self._define(name, self.type_named(type))
        settings = self._options(options, {"argument": "", "path": ()})
        settings.setdefault("argument", var.name)
        return ir.ScalarParam(var, default=None if default is None else self.literal(default), **settings)

    def _function(self, tree: Syntax) -> ir.Function:
        _, name, declared, returned, block = tree.children
        outer, self.variables = self.variables, {}
        params = tuple(self._target(param, None) for param in declared.children)
        if not (results := tuple(map(self.type_named, returned.children))):
            raise self.error(name, f"the function '{self.name(name)}' needs a result")
        function = ir.Function(self.name(name), params, results, self._block(block), self._span(tree))
        self.variables, self.functions[function.name] = outer, function
        return function

    def _define(self, name: Node, type: Type) -> ir.Var:
        var = ir.Var(self.name(name), type)
        self.variables.setdefault(var.name, type)
        return var

    def _target(self, target: Syntax, inferred: Type | None) -> ir.Var:
        name, written = target.children
        if (type := inferred if written is None else self.type_named(written)) is None:
            raise self.error(name, f"'{self.name(name)}' needs a type")
        return self._define(name, type)

    def _results(self, call: Node, targets: Sequence[Syntax], types: Sequence[Type]) -> tuple[ir.Var, ...]:
        if len(targets) != len(types):
            count = "1 result" if len(types) == 1 else f"{len(types)} results"
            raise self.error(call, f"this has {count}, not {len(targets)}")
        return tuple(map(self._target, targets, types))

    # Statements

    def _block(self, block: Syntax) -> ir.Block:
        return tuple(map(self._statement, block.children))

    def _statement(self, tree: Syntax) -> ir.Stmt:
        if tree.data not in _STATEMENTS:
            raise self.error(tree, "this belongs at the top level of a kernel")
        self.descend(tree)
        stmt = _STATEMENTS[tree.data](self, tree)
        self.depth -= 1
        return replace(stmt, span=self._span(tree))

    def _assign(self, tree: Syntax) -> ir.Stmt:
        *targets, source = tree.children
        if isinstance(source, Syntax) and source.data == "call" and source.children[0] in _PRODUCERS:
            return _PRODUCERS[source.children[0]](self, source, targets)
        if isinstance(source, Syntax) and source.data == "call" and source.children[0] in _EFFECTS:
            raise self.error(source, f"{source.children[0]} has no result")
        value = self.expr(source)
        return ir.Assign(self._results(source, targets, [value.type])[0], value)

    def _store(self, tree: Syntax) -> ir.Stmt:
        place = self.element(tree.children[0])
        return ir.Store(place.array, place.args, self.expr(tree.children[1]))

    def _effect(self, call: Syntax) -> ir.Stmt:
        callee = call.children[0]
        if callee in _PRODUCERS:
            return _PRODUCERS[callee](self, call, ())
        if callee not in _EFFECTS:
            raise self.error(callee, f"{callee}(...) is not a statement")
        least, most, read = _EFFECTS[callee]
        return read(self, *self.arguments(call, least, most))

    def _if(self, tree: Syntax) -> ir.Stmt:
        _, condition, then, rest = tree.children
        test, body = self.expr(condition), self._block(then)
        if rest is None:
            return ir.If(test, body)
        return ir.If(test, body, self._block(rest) if rest.data == "block" else (self._statement(rest),))

    def _for(self, tree: Syntax) -> ir.Stmt:
        _, target, call, block = tree.children
        if call.children[0] not in ("range", "unroll", "pipelined"):
            raise self.error(call, "expected range(...) or unroll(...)")
        nodes = self.arguments(call, 4, 4) if call.children[0] == "pipelined" else self.arguments(call, 1, 3)
        given, stages = self.exprs(nodes[:3]), self.integer(nodes[3]) if nodes[3:] else 0
        counter = self._target(target, given[0].type)
        zero, one = ir.Literal(0, counter.type), ir.Literal(1, counter.type)
        start, stop, step = (zero, *given, one) if len(given) == 1 else (*given, one)[:3]
        if not counter.type.is_integer:
            raise self.error(call, f"a range takes integers, not {counter.type}")
        return ir.For(counter, start, stop, step, self._block(block), call.children[0] == "unroll", stages)

    def _run_start(self, node: Node) -> ir.Load:
        if len((first := self.element(node)).args) != 1:
            raise self.error(node, "a run starts at one index")
        return first

    def _load_run(self, call: Syntax, targets: Sequence[Syntax]) -> ir.Stmt:
        first = self._run_start(*self.arguments(call, 1, 1))
        return ir.LoadRun(self._results(call, targets, [first.type] * len(targets)), first.array, *first.args)

    def _store_run(self, start: Node, *values: Node) -> ir.Stmt:
        first = self._run_start(start)
        return ir.StoreRun(first.array, first.args[0], self.exprs(values))

    def _atomic(self, call: Syntax, targets: Sequence[Syntax], op: str) -> ir.Stmt:
        element, *operands = self.arguments(call, 2, 3)
        place, args = self.element(element), self.exprs(operands)
        results = self._results(call, targets, [place.type] if targets else [])
        return ir.Atomic(results, op, place.array, place.args, args)

    def _collective(self, call: Syntax, targets: Sequence[Syntax], scope: Any, op: str) -> ir.Stmt:
        nodes = self.arguments(call, 1, math.inf)
        combiner = self.function(nodes.pop()).name if is_token(nodes[-1], "FUNCTION") else None
        args = self.exprs(nodes)
        values = args[:-1] if op in ("broadcast", "shuffle") else args
        types = [U32] if op == "ballot" else [value.type for value in values]
        return ir.Collective(self._results(call, targets, types), scope, op, args, combiner)

    def _tile_load(self, call: Syntax, targets: Sequence[Syntax]) -> ir.Stmt:
        element, other = self.arguments(call, 2, 2)
        place, value = self.element(element), self.expr(other)
        return ir.TileLoad(self._results(call, targets, [place.type])[0], place.array, place.args, value)

    def _tile_store(self, element: Node, value: Node) -> ir.Stmt:
        place = self.element(element)
        return ir.TileStore(place.array, place.args, self.expr(value))

    def _tile_op(self, call: Syntax, targets: Sequence[Syntax], op: str) -> ir.Stmt:
        nodes = self.arguments(call, ir.TILE_OPS[op], ir.TILE_OPS[op] + 1)
        combiner = self.function(nodes.pop()).name if len(nodes) > ir.TILE_OPS[op] else None
        args = self.exprs(nodes)
        (var,) = self._results(call, targets, [args[-1 if op.startswith("dot") else 0].type])
        return ir.TileOp(var, op, args, combiner)

    def _print(self, *parts: Node) -> ir.Stmt:
        pieces: list[list[str]] = [[]]
        values = []
        for part in parts:
            if is_token(part, "STRING"):
                pieces[-1].append(self.string(part))
            else:
                values.append(self.expr(part))
                pieces.append([])
        return ir.Print(tuple(map("".join, pieces)), tuple(values))


# By the grammar's rule.
_STATEMENTS: dict[str, Callable[[_Reader, Syntax], ir.Stmt]] = {
    "assign": _Reader._assign,
    "store": _Reader._store,
    "call": _Reader._effect,
    "if": _Reader._if,
    "for": _Reader._for,
    "while": lambda reader, tree: ir.While(reader.expr(tree.children[1]), reader._block(tree.children[2])),
    "debug": lambda reader, tree: ir.Debug(reader._block(tree.children[1])),
    "jump": lambda reader, tree: ir.Break() if tree.children[0] == "break" else ir.Continue(),
    "return": lambda reader, tree: ir.Return(reader.exprs(tree.children[1:])),
}
# Statements that are written as calls and can assign results.
_PRODUCERS: dict[str, Callable[[_Reader, Syntax, Sequence[Syntax]], ir.Stmt]] = {
    "load_run": _Reader._load_run,
    "tile_load": _Reader._tile_load,
    **{f"tile_{op}": functools.partial(_Reader._tile_op, op=op) for op in ir.TILE_OPS},
    **{f"atomic_{op}": functools.partial(_Reader._atomic, op=op) for op in ir.ATOMICS},
    **{
        f"{scope}_{op}": functools.partial(_Reader._collective, scope=scope, op=op)
        for scope, names in ir.COLLECTIVES.items()
        for op in names
    },
}
# Those that have no results, with the least and the most arguments that they take.
_EFFECTS: dict[str, tuple[int, float, Callable[..., ir.Stmt]]] = {
    "store_run": (1, math.inf, _Reader._store_run),
    "tile_store": (2, 2, _Reader._tile_store),
    "clear": (1, 1, lambda reader, array: ir.Clear(reader.array(array).name)),
    "barrier": (0, 0, lambda reader: ir.Barrier()),
    "shared_barrier": (0, 0, lambda reader: ir.Barrier(orders_global=False)),
    "fail": (2, 2, lambda reader, error, message: ir.Fail(reader.name(error), reader.string(message))),
    "print": (0, math.inf, _Reader._print),
}
