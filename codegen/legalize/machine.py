"""What legalised IR adds to the IR: a machine's own queries, vectors and variables.

Its other additions are named in `spelling`: the atomics `load`, `uniform_load`, `global_add` (on an f32) and
`try_exchange` (a weak compare-exchange, whose second result tells whether it took place), and a mask operand
for shuffle and ballot.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...dsl import ir
from ...dsl.types import Type, machine_vector

THREAD = ir.Query("machine_thread")
GROUP_X, GROUP_Y, GROUPS_X = ir.Query("group_x"), ir.Query("group_y"), ir.Query("groups_x")
NATIVE_WIDTH = ir.Query("native_width")
STATUS = "~status"


@dataclass(frozen=True)
class Variable:
    """An array as the shader declares it. A load or store of another type reinterprets its memory."""

    type: Type
    space: ir.Space
    length: int = 0
    writable: bool = True
    # Whether every access has to be an atomic one.
    atomic: bool = False
    # What the shader compiler may assume: that no other pointer, or no other thread, reaches this memory.
    restrict: bool = False
    # Set where memory is reached as two types, which C compilers assume that it never is.
    volatile: bool = False
    # In bytes, where accesses are wider than an element.
    alignment: int = 0

    @property
    def padded_bytes(self) -> int:
        return -(-self.length * self.type.size * self.type.lanes // 16) * 16


def component(vector: ir.Expr, index: int) -> ir.Expr:
    return vector if vector.type.lanes == 1 else ir.Op(f"component_{index}", (vector,), vector.type.scalar)


def vector_of(components: Sequence[ir.Expr]) -> ir.Expr:
    type = machine_vector(components[0].type.name, len(components))
    return components[0] if len(components) == 1 else ir.Op("vector", tuple(components), type)
