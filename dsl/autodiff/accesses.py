"""Which accesses to memory may touch one element, and which elements belong to one thread.

It assumes that there is no data race. So two threads meet at a written element only across a barrier.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from .. import ir
from ..analysis.usage import assignment_counts, variables_in
from ..analysis.values import Values
from ..build import FALSE, literal
from ..traverse import blocks, contains, substitute
from .regions import Loop, to_plain

# An enclosing branch or loop, and the number of its block.
_Level = tuple[ir.Stmt, int]


@dataclass(frozen=True, eq=False)
class Access:
    """A load, which is an assignment, or a write. Clearing an array has no `indices`."""

    stmt: ir.Stmt
    array: str
    indices: tuple[ir.Expr, ...]
    position: int
    path: tuple[_Level, ...]

    @property
    def writes(self) -> bool:
        return not isinstance(self.stmt, ir.Assign)

    def is_in(self, outer: ir.Stmt) -> bool:
        return any(stmt is outer for stmt, _ in self.path)


def _walk(block: ir.Block, path: tuple[_Level, ...]) -> Iterator[tuple[ir.Stmt, tuple[_Level, ...]]]:
    for stmt in block:
        yield stmt, path
        for side, inner in enumerate(blocks(stmt)):
            yield from _walk(inner, (*path, (stmt, side)))


def _shared_depth(a: Access, b: Access) -> int:
    same = [x is y and i == j for (x, i), (y, j) in zip(a.path, b.path, strict=False)]
    return [*same, False].index(False)


def _covers(write: Access, load: Access) -> bool:
    """Whether this is an earlier store to the same element, perhaps in whole loops of the same ranges."""
    depth = _shared_depth(write, load)
    counters = {stmt.bounds: stmt.counter for stmt, _ in load.path[depth:] if isinstance(stmt, Loop)}
    same: dict[ir.Expr, ir.Expr] = {}
    for stmt, _ in write.path[depth:]:
        if not isinstance(stmt, Loop) or stmt.leaves != FALSE or not counters.get(stmt.bounds):
            return False
        same[stmt.counter[0]] = counters[stmt.bounds][0]
    indices = tuple(substitute(index, same) for index in write.indices)
    return isinstance(write.stmt, ir.Store) and write.position < load.position and indices == load.indices


class Accesses:
    """The accesses in a kernel's regions."""

    def __init__(self, kernel: ir.Kernel, regions: ir.Block) -> None:
        self._kernel, self._arrays = kernel, kernel.arrays
        self._values = Values.of(kernel, to_plain(regions), kernel.scalars)
        self._has_barriers = contains(regions, ir.Barrier)
        self._loops: dict[ir.Expr, Loop] = {}
        self._assigned: dict[int, set[ir.Var]] = {}
        self.to: defaultdict[str, list[Access]] = defaultdict(list)
        for position, (stmt, path) in enumerate(_walk(regions, ())):
            if isinstance(stmt, Loop):
                self._loops.update(dict.fromkeys(stmt.counter, stmt))
                self._assigned[id(stmt)] = set(assignment_counts((stmt,)))
            elif isinstance(stmt, ir.Assign) and isinstance(load := stmt.value, ir.Load):
                self.to[load.array].append(Access(stmt, load.array, load.args, position, path))
            elif isinstance(stmt, ir.Store | ir.Atomic | ir.Clear):
                self.to[stmt.array].append(
                    Access(stmt, stmt.array, getattr(stmt, "indices", ()), position, path)
                )
        self.of = {id(access.stmt): access for listed in self.to.values() for access in listed}
        self.owned = {array for array in self.to if self._is_owned(array)}

    def writes(self, array: str) -> list[Access]:
        return [access for access in self.to[array] if access.writes]

    def loads(self, array: str) -> list[Access]:
        return [access for access in self.to[array] if not access.writes]

    def may_follow(self, first: Access, second: Access) -> bool:
        """Whether `second` may come to an element after `first` has."""
        depth = _shared_depth(first, second)
        loops = (stmt for stmt, _ in first.path[:depth] if isinstance(stmt, Loop))
        if any(self.may_meet_across(loop, first, second) for loop in loops):
            return True
        rests = first.path[depth:], second.path[depth:]
        exclusive = all(rests) and rests[0][0][0] is rests[1][0][0]
        return first.position < second.position and not exclusive and not self._differ(first, second)

    def _stays_in_thread(self, array: str) -> bool:
        return not self._has_barriers or array in self.owned

    def _distances(self, a: Access, b: Access) -> Iterator[tuple[frozenset[tuple[ir.Expr, int]], int]]:
        """For each axis where the indices differ by a constant: the terms that they share, and its size."""
        for pair in zip(a.indices, b.indices, strict=False):
            x, y = map(self._values.linear, pair)
            if x.terms == y.terms:
                yield x.terms, abs(x.constant - y.constant)

    def _differ(self, a: Access, b: Access) -> bool:
        in_thread = self._stays_in_thread(a.array)
        return any(distance and (in_thread or not terms) for terms, distance in self._distances(a, b))

    def may_meet_across(self, loop: Loop, a: Access, b: Access) -> bool:
        """Whether two accesses in a loop may come to one element in different passes."""
        for terms, distance in self._distances(a, b) if self._stays_in_thread(a.array) else ():
            moving = [(term, n) for term, n in terms if variables_in(term) & self._assigned[id(loop)]]
            if len(moving) == 1 and moving[0][0] in loop.counter and distance < abs(moving[0][1]):
                return False
        return True

    def follows_a_store(self, load: Access) -> bool:
        """Whether the thread has certainly stored to the element before."""
        return any(_covers(write, load) for write in self.writes(load.array))

    def _is_owned(self, array: str) -> bool:
        """Whether an element's indices tell which thread accesses it."""
        kernel, space = self._kernel, self._arrays[array].space
        if space == "local":
            return True
        clues = [
            {(axis, clue) for axis, index in enumerate(access.indices) if (clue := self._clue(index))}
            for access in self.to[array]
        ]
        told = {query for _, (query, _) in set.intersection(*clues)}
        wanted = [
            ir.Query("thread_id", axis)
            for axis, size in enumerate(kernel.block)
            if kernel.cooperative and size > 1
        ]
        wanted += [ir.Query("block_id", axis) for axis in range(kernel.grid_rank) if space == "global"]
        return all(query in told or ir.Query("global_id", query.axis) in told for query in wanted)

    def _clue(self, index: ir.Expr) -> tuple[ir.Query, Hashable] | None:
        """The position of the thread that an index gives away, and the way to work it out."""
        terms, constant = self._values.linear(index)
        if len(terms) != 1:
            return None
        ((term, factor),) = terms
        way = abs(factor), factor > 0, constant // abs(factor)
        if (loop := self._loops.get(term)) is not None:
            start, _, step = map(self._values.resolve, loop.bounds)
            strides = step == literal(math.prod(self._kernel.block)) and start == ir.Query("thread_id")
            term = start if strides else term
        return (term, way) if isinstance(term, ir.Query) else None
