"""What both ways of storing arrays share: elements as bits, and runs as machine vectors."""

from __future__ import annotations

import abc
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.usage import assignment_counts, written_arrays
from ...dsl.build import Names, bitcast, cast, hint_of, op
from ...dsl.traverse import expand, expressions, rewrite_block, statements
from ...dsl.types import BOOL, I32, U32, Type
from .machine import Variable


def from_bits(word: ir.Expr, shift: ir.Expr | int, element: Type) -> ir.Expr:
    """The element that starts at bit `shift` of a word."""
    if not element.is_narrow:
        return bitcast(word, element)
    if element.is_signed:
        spare = 32 - element.bits
        raised = _shifted(
            "shl_in_range", word, spare - shift if isinstance(shift, int) else op("sub", spare, shift)
        )
        return op("shr_in_range", cast(raised, I32), spare)
    bits = _shifted("shr_in_range", word, shift)
    if element.is_float:
        return op(f"decode_{element}", bits)
    if shift != 32 - element.bits:
        bits = op("bitand", bits, 2**element.bits - 1)
    return op("ne", bits, 0) if element is BOOL else cast(bits, I32)


def to_bits(value: ir.Expr, element: Type) -> ir.Expr:
    """A narrow element in the low bits of a word, with the rest clear."""
    if element.is_float:
        return op(f"encode_{element}", value)
    return cast(value, U32) if element is BOOL else op("bitand", cast(value, U32), 2**element.bits - 1)


def _shifted(direction: str, word: ir.Expr, shift: ir.Expr | int) -> ir.Expr:
    return op(direction, word, shift) if shift else word


def unpack(words: Sequence[ir.Expr], element: Type) -> list[ir.Expr]:
    return [from_bits(word, shift, element) for word in words for shift in range(0, 32, element.bits)]


def pack(values: Sequence[ir.Expr], element: Type, word: Type) -> list[ir.Expr]:
    if not element.is_narrow:
        return [bitcast(value, word) for value in values]
    placed = [
        _shifted("shl_in_range", to_bits(v, element), k * element.bits % 32) for k, v in enumerate(values)
    ]
    count, either = 4 // element.size, functools.partial(op, "bitor")
    return [functools.reduce(either, placed[k : k + count]) for k in range(0, len(placed), count)]


class Storage(abc.ABC):
    """Rewrites every access as one of `variables`, which a subclass declares."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.arrays, self.names = kernel, kernel.arrays, Names.of_kernel(kernel)
        self.variables: dict[str, Variable] = {}
        # For each array, how many elements its loads, and its stores, take at once.
        self.load_widths: defaultdict[str, set[int]] = defaultdict(set)
        self.store_widths: defaultdict[str, set[int]] = defaultdict(set)
        # For each array that has atomics, what one of them does.
        self.with_atomics: dict[str, str] = {}
        for expr in expressions(kernel.body):
            if isinstance(expr, ir.Load):
                self.load_widths[expr.array].add(expr.type.lanes)
        for stmt in statements(kernel.body):
            if isinstance(stmt, ir.LoadRun):
                self.load_widths[stmt.array].add(len(stmt.results))
            elif isinstance(stmt, ir.Store | ir.StoreRun):
                self.store_widths[stmt.array].add(len(stmt.values) if isinstance(stmt, ir.StoreRun) else 1)
            elif isinstance(stmt, ir.Atomic) and stmt.op != "uniform_load":
                self.with_atomics[stmt.array] = stmt.op
        self._written = written_arrays(kernel.body)
        self._assignments = assignment_counts(kernel.body)
        self._components: dict[ir.Expr, ir.Expr] = {}

    def is_written(self, name: str) -> bool:
        return name in self._written

    def length_of(self, array: ir.ArrayDecl) -> int:
        return 0 if array.space == "global" else math.prod(extent or 0 for extent in array.shape)

    def run(self) -> ir.Kernel:
        body = expand(self.kernel.body, self._split_run)
        body = rewrite_block(
            body,
            lambda e: self.load(e.array, e.args[0]) if isinstance(e, ir.Load) and e.type.lanes == 1 else e,
        )
        body = expand(body, self._statement)
        return replace(
            self.kernel,
            body=rewrite_block(body, lambda e: self._components.get(e, e) if isinstance(e, ir.Var) else e),
        )

    def _split_run(self, stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        if not isinstance(stmt, ir.LoadRun | ir.StoreRun) or self.keeps_runs(stmt.array):
            yield stmt
            return
        yield ir.Assign(first := self.names.var("~first"), stmt.index, span=stmt.span)
        if isinstance(stmt, ir.LoadRun):
            for k, var in enumerate(stmt.results):
                yield ir.Assign(var, ir.Load(stmt.array, (plus(first, k),), var.type))
        else:
            values = [self.names.var("~value", value.type) for value in stmt.values]
            yield from map(ir.Assign, values, stmt.values)
            yield from (ir.Store(stmt.array, (plus(first, k),), value) for k, value in enumerate(values))

    def _statement(self, stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        new: list[ir.Stmt]
        if isinstance(stmt, ir.Store) and stmt.value.type.lanes == 1:
            new = [*self.store(stmt.array, stmt.indices[0], stmt.value)]
        elif isinstance(stmt, ir.StoreRun):
            new = [*self.store_run(stmt.array, stmt.index, stmt.values)]
        elif isinstance(stmt, ir.LoadRun):
            new, values = self.load_run(stmt.array, stmt.index, len(stmt.results))
            for var, value in zip(stmt.results, values, strict=True):
                if self._assignments[var] == 1 and not self.arrays[stmt.array].element.is_narrow:
                    self._components[var] = value
                else:
                    new.append(ir.Assign(var, value))
        else:
            return (self.atomic(stmt) if isinstance(stmt, ir.Atomic) else stmt,)
        return (replace(each, span=stmt.span) for each in new)

    def run_variable(self, array: str, type: Type) -> ir.Var:
        return self.names.var(f"{hint_of(array)}_run", type)

    def atomic(self, stmt: ir.Atomic) -> ir.Atomic:
        return stmt

    @abc.abstractmethod
    def keeps_runs(self, name: str) -> bool:
        """If not, an array's runs are split into single accesses."""

    @abc.abstractmethod
    def load(self, name: str, index: ir.Expr) -> ir.Expr: ...

    @abc.abstractmethod
    def store(self, name: str, index: ir.Expr, value: ir.Expr) -> ir.Block: ...

    @abc.abstractmethod
    def load_run(self, name: str, index: ir.Expr, count: int) -> tuple[list[ir.Stmt], list[ir.Expr]]:
        """Statements that fetch a run, and its elements."""

    @abc.abstractmethod
    def store_run(self, name: str, index: ir.Expr, values: Sequence[ir.Expr]) -> ir.Block: ...


def plus(index: ir.Expr, amount: int) -> ir.Expr:
    return op("add", index, amount) if amount else index
