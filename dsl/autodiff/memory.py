"""Reverse mode for a kernel's arrays and collectives.

Each array that carries a derivative has a twin for its adjoints. A load adds to the twin's element. A store
takes the element, and leaves zero for whatever was there before. Barriers order these as they did the
accesses.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from .. import ir
from ..analysis.usage import loaded_arrays
from ..build import Names, literal, op
from ..errors import CompileError
from .accesses import Access, Accesses
from .activity import Place
from .collectives import THREAD, pull_back
from .regions import Loop
from .reverse import Adjoints, Reverser


class KernelReverser(Reverser):
    def __init__(
        self,
        kernel: ir.Kernel,
        names: Names,
        active: Collection[Place],
        accesses: Accesses,
        twins: Mapping[str, ir.ArrayDecl],
    ) -> None:
        super().__init__(names, active)
        self._accesses, self._twins, self._block_size = accesses, twins, math.prod(kernel.block)
        self._loaded = loaded_arrays(kernel.body)
        written = [array for array in twins if array in active and accesses.writes(array)]
        self._zeroing = {w for array in written for w in accesses.writes(array) if self._hides_something(w)}
        # The arrays through which adjoints pass from one statement to another.
        self._relays = [a for a in written if accesses.loads(a) or self._zeroing.intersection(accesses.to[a])]

    def _hides_something(self, write: Access) -> bool:
        others = self._accesses.to[write.array]
        if self._twins[write.array].space == "global" and write.array in self._loaded:
            return True
        return isinstance(write.stmt, ir.Store) and any(self._accesses.may_follow(o, write) for o in others)

    def start(self) -> Iterator[ir.Stmt]:
        """Zero the twins of shared and local arrays."""
        for twin in self._twins.values():
            if twin.space == "local":
                yield ir.Clear(twin.name)
            elif twin.space == "shared":
                flat, shape = self.names.var("k"), [extent or 0 for extent in twin.shape]
                indices = tuple(
                    op("mod", op("floordiv", flat, math.prod(shape[axis + 1 :])), extent)
                    for axis, extent in enumerate(shape)
                )
                store = ir.Store(twin.name, indices, literal(0, twin.element))
                yield ir.For(flat, THREAD, literal(math.prod(shape)), literal(self._block_size), (store,))
        if any(twin.space == "shared" for twin in self._twins.values()):
            yield ir.Barrier(False)

    def must_run_backwards(self, loop: Loop) -> bool:
        for array in self._relays:
            inside = [access for access in self._accesses.to[array] if access.is_in(loop)]
            if any(self._accesses.may_meet_across(loop, a, b) for a in inside if a.writes for b in inside):
                return True
        return False

    def effect(self, stmt: ir.Stmt, now: ir.Stmt, adjoints: Adjoints) -> Iterator[ir.Stmt]:
        if isinstance(stmt, ir.Barrier) and self._relays:
            yield ir.Barrier(stmt.orders_global)
        elif isinstance(stmt, ir.Collective) and isinstance(now, ir.Collective):
            for position, result in enumerate(stmt.results):
                if result in adjoints:
                    steps, term = pull_back(now, position, adjoints.pop(result), self._block_size, self.names)
                    yield from steps
                    yield from self.accumulate(stmt.args[position], term, adjoints)
        elif isinstance(stmt, ir.Assign) and isinstance(now, ir.Assign) and stmt.var in adjoints:
            assert isinstance(now.value, ir.Load)
            yield self._scatter(now.value, adjoints.pop(stmt.var))
        elif isinstance(stmt, ir.Clear) and stmt.array in self.active:
            yield ir.Clear(self._twins[stmt.array].name)
        elif isinstance(stmt, ir.Store | ir.Atomic) and stmt.array in self.active:
            assert isinstance(now, ir.Store | ir.Atomic)
            yield from self._gather(stmt, now.indices, adjoints)

    def _scatter(self, load: ir.Load, adjoint: ir.Expr) -> ir.Stmt:
        twin = self._twins[load.array].name
        if load.array in self._accesses.owned:
            return ir.Store(twin, load.args, op("add", ir.Load(twin, load.args, load.type), adjoint))
        return ir.Atomic((), "add", twin, load.args, (adjoint,))

    def _gather(
        self, stmt: ir.Store | ir.Atomic, indices: tuple[ir.Expr, ...], adjoints: Adjoints
    ) -> Iterator[ir.Stmt]:
        if isinstance(stmt, ir.Atomic) and stmt.op != "add":
            hint = "of the atomics, only ff.atomic_add has a derivative"
            raise CompileError(f"can't differentiate ff.atomic_{stmt.op}", stmt.span, hint)
        twin, value = self._twins[stmt.array].name, stmt.value if isinstance(stmt, ir.Store) else stmt.args[0]
        adjoint = self.names.var("~d", value.type)
        yield ir.Assign(adjoint, ir.Load(twin, indices, value.type))
        if isinstance(stmt, ir.Store) and self._accesses.of[id(stmt)] in self._zeroing:
            yield ir.Store(twin, indices, literal(0, value.type))
        yield from self.accumulate(value, adjoint, adjoints)
