"""Storage on the targets that have pointers, where a run is one access through a cast."""

from __future__ import annotations

from collections.abc import Sequence

from ...dsl import ir
from ...dsl.analysis.usage import read_arrays
from ...dsl.build import cast, op
from ...dsl.traverse import statements
from ...dsl.types import BOOL, U8, U16, U32, Type, machine_vector
from .machine import Variable, component, vector_of
from .storage import Storage, pack, unpack


def _stored_as(element: Type) -> Type:
    return U8 if element is BOOL else U16 if element.is_narrow and element.is_float else element


class PointerStorage(Storage):
    def __init__(self, kernel: ir.Kernel, starts_early: bool) -> None:
        super().__init__(kernel)
        # A compiler may move accesses through a restricted pointer across a barrier.
        has_barrier = any(isinstance(s, ir.Barrier) and s.orders_global for s in statements(kernel.body))
        # NVRTC 13 may merge a load from a restricted read-only array with one from an array that changes,
        # and send both through a cache that misses the change.
        read = read_arrays(kernel.body)
        rereads = any(
            a.space == "global" and self.is_written(n) and n in read for n, a in self.arrays.items()
        )
        for name, array in self.arrays.items():
            group, written = array.layout.alias_group, self.is_written(name)
            types = {other.element for other in self.arrays.values() if other.layout.alias_group == group}
            widest = max(self.load_widths[name] | self.store_widths[name], default=1)
            self.variables[name] = Variable(
                _stored_as(array.element),
                array.space,
                self.length_of(array),
                written,
                restrict=not (group or starts_early)
                and not (has_barrier if written else rereads)
                and name not in self.with_atomics,
                volatile=bool(group) and len(types) > 1,
                alignment=widest * array.element.size if widest > 1 else 0,
            )

    def keeps_runs(self, name: str) -> bool:
        """A narrow run is reached as words, so no element that changes may be reached both ways."""
        array, widths = self.arrays[name], self.load_widths[name] | self.store_widths[name]
        if not array.element.is_narrow or self.variables[name].volatile:
            return not self.variables[name].volatile
        # Barriers keep the writing and the reading of a staged tile apart.
        is_one_way = array.space == "shared" or len(widths) == 1 or widths == {1, array.layout.owned_run}
        return not array.layout.alias_group and (is_one_way or not self.is_written(name))

    def load(self, name: str, index: ir.Expr) -> ir.Expr:
        element = self.arrays[name].element
        stored = ir.Load(name, (index,), _stored_as(element))
        if element is BOOL:
            return op("ne", stored, 0)
        if element.is_narrow and element.is_float:
            return op(f"decode_{element}", cast(stored, U32))
        return cast(stored, element.computed)

    def store(self, name: str, index: ir.Expr, value: ir.Expr) -> ir.Block:
        element = self.arrays[name].element
        if element.is_narrow and element.is_float:
            value = op(f"encode_{element}", value)
        return (ir.Store(name, (index,), cast(value, _stored_as(element))),)

    def load_run(self, name: str, index: ir.Expr, count: int) -> tuple[list[ir.Stmt], list[ir.Expr]]:
        element = self.arrays[name].element
        word = U32 if element.is_narrow else element
        run = self.run_variable(name, machine_vector(word.name, count * element.size // word.size))
        words = [component(run, k) for k in range(run.type.lanes)]
        return [ir.Assign(run, ir.Load(name, (index,), run.type))], unpack(words, element)

    def store_run(self, name: str, index: ir.Expr, values: Sequence[ir.Expr]) -> ir.Block:
        element = self.arrays[name].element
        return (ir.Store(name, (index,), vector_of(pack(values, element, element))),)
