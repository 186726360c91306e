"""Merging accesses to consecutive elements into aligned runs, within straight-line code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import ir
from ..analysis.usage import EXITS, WRITES, certain_nodes, read_arrays
from ..analysis.values import Linear, Values
from ..build import Names, hint_of, op
from ..limits import VECTOR_BYTES
from ..traverse import map_blocks, map_operands, operands, rewrite

_Terms = frozenset[tuple[ir.Expr, int]]
# The accesses to one array that differ only by a constant: for each constant, their statements' positions.
_Group = dict[int, list[tuple[int, ir.Expr]]]


def vectorize(kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=_Vectorizer(kernel).block(kernel.body)) if kernel.flat else kernel


def _is_boundary(stmt: ir.Stmt) -> bool:
    """Whether no access may move across this."""
    return bool(stmt.BLOCKS) or isinstance(stmt, (*EXITS, ir.Barrier, ir.Instruction))


class _Vectorizer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._arrays, self._values, self._names = kernel.arrays, Values.of(kernel), Names.of_kernel(kernel)

    def block(self, block: ir.Block) -> ir.Block:
        return self._merge_stores(self._merge_loads([map_blocks(stmt, self.block) for stmt in block]))

    def _memory_of(self, array: str) -> object:
        """The same for arrays that may overlap."""
        return self._arrays[array].layout.alias_group or array

    def _form(self, array: str, index: ir.Expr) -> Linear | None:
        decl = self._arrays[array]
        usable = decl.space == "global" and decl.layout.aligned and self._values.is_stable(index)
        return self._values.linear(index) if usable else None

    def _runs(self, array: str, terms: _Terms, constants: Iterable[int]) -> Iterator[range]:
        size, left = self._arrays[array].element.size, set(constants)
        width = min(VECTOR_BYTES // size, self._values.terms_multiple(Linear(terms, 0)))
        while width > 1 and width * size >= 4:
            for start in sorted(left):
                if start % width == 0 and left.issuperset(run := range(start, start + width)):
                    left.difference_update(run)
                    yield run
            width //= 2

    def _merge_loads(self, block: list[ir.Stmt]) -> list[ir.Stmt]:
        # Loads are grouped by `epoch`, which changes wherever their memory may have.
        groups: defaultdict[tuple[str, _Terms, int], _Group] = defaultdict(lambda: defaultdict(list))
        last_write: dict[object, int] = {}
        last_boundary = -1
        for position, stmt in enumerate(block):
            evaluated_once = () if isinstance(stmt, ir.While) else operands(stmt)
            for node in (node for operand in evaluated_once for node in certain_nodes(operand)):
                if isinstance(node, ir.Load) and (form := self._form(node.array, node.args[0])):
                    epoch = max(last_boundary, last_write.get(self._memory_of(node.array), -1))
                    groups[node.array, form.terms, epoch][form.constant].append((position, node.args[0]))
            if _is_boundary(stmt):
                last_boundary = position
            elif isinstance(stmt, WRITES):
                last_write[self._memory_of(stmt.array)] = position
        before: defaultdict[int, list[ir.Stmt]] = defaultdict(list)
        loaded: defaultdict[int, dict[ir.Expr, ir.Expr]] = defaultdict(dict)
        for (array, terms, _), group in groups.items():
            type = self._arrays[array].element.computed
            for run in self._runs(array, terms, group):
                results = tuple(
                    self._names.var(f"~{hint_of(array)}_{lane}", type) for lane in range(len(run))
                )
                earliest = min(run, key=lambda constant: group[constant][0][0])
                first, index = group[earliest][0]
                before[first].append(
                    ir.LoadRun(results, array, _minus(index, earliest - run.start), span=block[first].span)
                )
                for var, constant in zip(results, run, strict=True):
                    for position, index in group[constant]:
                        loaded[position][ir.Load(array, (index,), type)] = var
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(block):
            result += (*before[position], _with_loads_replaced(stmt, loaded[position]))
        return result

    def _merge_stores(self, block: list[ir.Stmt]) -> ir.Block:
        """A run is written where its last store was, so nothing between may touch that memory."""
        finished: list[tuple[str, _Terms, dict[int, int]]] = []
        open_groups: dict[object, tuple[str, _Terms, dict[int, int]]] = {}
        for position, stmt in enumerate(block):
            for memory in (
                list(open_groups) if _is_boundary(stmt) else map(self._memory_of, read_arrays((stmt,)))
            ):
                open_groups.pop(memory, None)
            if isinstance(stmt, WRITES):
                memory = self._memory_of(stmt.array)
                group = open_groups.pop(memory, None)
                if isinstance(stmt, ir.Store) and (form := self._form(stmt.array, stmt.indices[0])):
                    if group is None or group[:2] != (stmt.array, form.terms) or form.constant in group[2]:
                        finished.append(group := (stmt.array, form.terms, {}))
                    group[2][form.constant] = position
                    open_groups[memory] = group
        replaced: dict[int, list[ir.Stmt]] = {}
        for array, terms, positions in finished:
            for run in self._runs(array, terms, positions):
                stores = {positions[c]: s for c in run if isinstance(s := block[positions[c]], ir.Store)}
                values = tuple(self._names.var("~value", store.value.type) for store in stores.values())
                for (position, store), var in zip(stores.items(), values, strict=True):
                    replaced[position] = [ir.Assign(var, store.value, span=store.span)]
                first = stores[positions[run.start]]
                replaced[max(stores)].append(ir.StoreRun(array, first.indices[0], values, span=first.span))
        return tuple(new for position, stmt in enumerate(block) for new in replaced.get(position, (stmt,)))


def _minus(index: ir.Expr, amount: int) -> ir.Expr:
    return op("sub", index, amount) if amount else index


def _with_loads_replaced(stmt: ir.Stmt, loaded: dict[ir.Expr, ir.Expr]) -> ir.Stmt:
    if not loaded:
        return stmt
    return map_operands(stmt, lambda operand: rewrite(operand, lambda node: loaded.get(node, node)))
