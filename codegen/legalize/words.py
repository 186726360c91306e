"""Storage on WGSL, where a binding is an array of one type: 32-bit words, vectors of them, or atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...dsl import ir
from ...dsl.build import bitcast, cast, integer_of, literal, op
from ...dsl.types import BOOL, U32, machine_vector
from ..targets import Target
from .machine import Variable, component, vector_of
from .storage import Storage, from_bits, pack, plus, to_bits, unpack


def _divided(index: ir.Expr, by: int) -> ir.Expr:
    return index if by == 1 else op("shr_in_range", index, by.bit_length() - 1)


class WordStorage(Storage):
    """The arrays of one binding are all reached through the variable of its first.

    A load or store with a second index reaches one component of a vector.
    """

    def __init__(self, kernel: ir.Kernel, bindings: Sequence[Sequence[str]], target: Target) -> None:
        super().__init__(kernel)
        self._stores_components = target.component_stores
        self._home = {name: name for name in self.arrays} | {n: names[0] for names in bindings for n in names}
        for home in dict.fromkeys(self._home.values()):
            array, members = self.arrays[home], [name for name in self.arrays if self._home[name] == home]
            if array.space == "global":
                self.variables[home] = self._binding([name for name in members if self._is_used(name)])
            else:
                atomic = home in self.with_atomics
                # NVIDIA's driver loses bools that threads share.
                as_bits = array.element is BOOL or (atomic and array.element.is_float)
                type = U32 if as_bits else array.element.computed
                lanes = 1 if atomic or array.element.is_narrow else min(self.store_widths[home], default=1)
                lanes = min(lanes, *(width for width in self.load_widths[home] if width > 1), lanes)
                length = self.length_of(array) // lanes
                self.variables[home] = Variable(
                    machine_vector(type.name, lanes), array.space, length, atomic=atomic
                )

    def _is_used(self, name: str) -> bool:
        return bool(self.load_widths[name]) or self.is_written(name)

    def _binding(self, names: list[str]) -> Variable:
        arrays = [self.arrays[name] for name in names]
        # A store of less than a word, or than a vector, may rewrite all of it.
        stored = [min(self._stored_bytes(array), default=16) for array in arrays]
        atomic = any(name in self.with_atomics for name in names) or min(stored, default=4) < 4
        runs = [
            width * array.element.size
            for array in arrays
            for width in self.load_widths[array.name] | self.store_widths[array.name]
            if width > 1
        ]
        lanes = 1 if atomic or not runs else min(runs if self._stores_components else runs + stored) // 4
        word = arrays[0].element if len(arrays) == 1 else U32
        adds_floats = any(self.with_atomics.get(name) == "global_add" for name in names)
        if word.is_narrow or (atomic and word.is_float and not adds_floats):
            word = U32
        writable = any(map(self.is_written, names))
        return Variable(machine_vector(word.name, lanes), "global", 0, writable, atomic)

    def _stored_bytes(self, array: ir.ArrayDecl) -> list[int]:
        return [
            max(width, array.layout.owned_run) * array.element.size for width in self.store_widths[array.name]
        ]

    def keeps_runs(self, name: str) -> bool:
        return True

    def _word(self, name: str, index: ir.Expr) -> ir.Load:
        home = self._home[name]
        variable = self.variables[home]
        lanes, fixed = variable.type.lanes, integer_of(index)
        # A literal index out of bounds stops the shader compiling, even where it is never reached.
        if fixed is not None and not 0 <= fixed < (variable.length * lanes or 2**31):
            index = literal(0)
        indices = (index,) if lanes == 1 else (_divided(index, lanes), op("bitand", index, lanes - 1))
        return ir.Load(home, indices, variable.type.scalar)

    def _place(self, name: str, index: ir.Expr) -> tuple[ir.Load, ir.Expr]:
        """A narrow element's word, and the bit that it starts at."""
        element = self.arrays[name].element
        count = 4 // element.size
        shift = cast(op("mul", op("bitand", index, count - 1), element.bits), U32)
        return self._word(name, _divided(index, count)), shift

    def _is_packed(self, name: str) -> bool:
        return self.arrays[name].space == "global" and self.arrays[name].element.is_narrow

    def load(self, name: str, index: ir.Expr) -> ir.Expr:
        element = self.arrays[name].element
        if self._is_packed(name):
            return from_bits(*self._place(name, index), element)
        word = self._word(name, index)
        return op("ne", word, 0) if element is BOOL else bitcast(word, element.computed)

    def store(self, name: str, index: ir.Expr, value: ir.Expr) -> ir.Block:
        element = self.arrays[name].element
        if not self._is_packed(name):
            word = self._word(name, index)
            if element is BOOL:
                value = cast(value, U32)
            elif element.is_narrow:
                value = from_bits(to_bits(value, element), 0, element)
            return (ir.Store(word.array, word.args, bitcast(value, word.type)),)
        at, shift, bits = self.names.var("~at"), self.names.var("~shift", U32), self.names.var("~bits", U32)
        word, first_bit = self._place(name, at)
        setup = (
            ir.Assign(at, index),
            ir.Assign(shift, first_bit),
            ir.Assign(bits, op("shl_in_range", to_bits(value, element), shift)),
        )
        others = op("invert", op("shl_in_range", 2**element.bits - 1, shift))
        if not self.variables[word.array].atomic:
            return *setup, ir.Store(word.array, word.args, op("bitor", op("bitand", word, others), bits))
        clear = ir.Atomic((), "and", word.array, word.args, (others,))
        return *setup, clear, replace(clear, op="or", args=(bits,))

    def _vector_index(self, name: str, index: ir.Expr) -> ir.Expr:
        return _divided(
            index, 4 * self.variables[self._home[name]].type.lanes // self.arrays[name].element.size
        )

    def load_run(self, name: str, index: ir.Expr, count: int) -> tuple[list[ir.Stmt], list[ir.Expr]]:
        home, element = self._home[name], self.arrays[name].element
        type, first = self.variables[home].type, self._vector_index(name, index)
        parts = [self.run_variable(name, type) for _ in range(count * element.size // (4 * type.lanes))]
        fetch: list[ir.Stmt] = [
            ir.Assign(v, ir.Load(home, (plus(first, k),), type)) for k, v in enumerate(parts)
        ]
        return fetch, unpack([component(part, k) for part in parts for k in range(type.lanes)], element)

    def store_run(self, name: str, index: ir.Expr, values: Sequence[ir.Expr]) -> ir.Block:
        home = self._home[name]
        type, first = self.variables[home].type, self._vector_index(name, index)
        words = pack(values, self.arrays[name].element, type.scalar)
        parts = [vector_of(words[k : k + type.lanes]) for k in range(0, len(words), type.lanes)]
        if len(parts) == 1:
            return (ir.Store(home, (first,), parts[0]),)
        # Each value may read what an earlier part overwrites.
        held = [self.names.var("~part", type) for _ in parts]
        stores = (ir.Store(home, (plus(first, k),), var) for k, var in enumerate(held))
        return *map(ir.Assign, held, parts), *stores

    def atomic(self, stmt: ir.Atomic) -> ir.Atomic:
        word = self._word(stmt.array, stmt.indices[0])
        return replace(stmt, array=word.array, indices=word.args)
