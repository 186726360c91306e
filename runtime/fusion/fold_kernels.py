"""The kernels of reductions and scans. Each folds one axis in chunks, and no block waits for another.

Either a thread walks along a chunk by itself, or a block shares one. Operands keep their order unless the
function is declared commutative, and flags stand in for an identity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...dsl.types import Type
from ..kernel import Kernel
from .binding import Inputs, array_of
from .folding import Fold
from .writer import Writer, subscript


@dataclass(frozen=True)
class Form:
    """All that a kernel's text depends on, but for the fold.

    It takes its inputs, any carries, and its outputs; then the axis's length, the steps in a chunk, the count
    for `finish`, and for each of `index_axes` what it adds to the index. A reduction's outputs and a scan's
    carries have an element for each chunk.
    """

    scans: bool
    rank: int
    along: int
    input_axes: tuple[tuple[int, ...], ...]
    index_axes: tuple[int, ...]
    # Whether it reads a call's arguments, rather than states.
    is_first: bool
    # The types that it writes, or None if it writes states.
    results: tuple[Type, ...] | None
    has_carries: bool
    # The threads that share a chunk; 0 if each has its own.
    block: int
    # In each step, a thread takes `depth` runs along the axis. A run is `lanes` neighbours on the last axis.
    lanes: int
    depth: int
    # Whether the chunks of a block's reduction fill the axis exactly, so that nothing needs a test.
    is_exact: bool


def kernel_for(fold: Fold, form: Form) -> Kernel:
    if form not in fold.kernels:
        text = _Text(fold, form)
        (text.walk if not form.block else text.scan_in_block if form.scans else text.reduce_in_block)()
        fold.kernels[form] = text.writer.kernel(form.block or None)
    return fold.kernels[form]


class _Text:
    def __init__(self, fold: Fold, form: Form) -> None:
        self._fold, self._form = fold, form
        arguments = fold.arguments if form.is_first else fold.later_arguments
        name = f"{fold.recipe.name}_{'scan' if form.scans else 'reduce'}"
        self.writer = writer = Writer(name, (each.name for each in arguments if each.kind != "const"))
        self._inputs, self._ff = Inputs(writer, arguments), writer.ff
        self._carries = self._arrays("carries", fold.state_types if form.has_carries else ())
        self._outs = self._arrays("out", form.results or fold.state_types)
        self._length, self._steps, self._count, *self._weights = (
            writer.parameter(writer.fresh(hint), int)
            for hint in ("length", "steps", "count", *["index_step"] * len(form.index_axes))
        )
        self._ids = writer.positions("block_id" if form.block else "global_id", form.rank)
        self._chunk = self._ids[form.along]
        # The scans of totals that give the carries are always inclusive.
        self._is_exclusive = fold.recipe.exclusive and form.scans and form.is_first

    def _arrays(self, hint: str, types: Sequence[Type]) -> list[str]:
        return [self.writer.parameter(self.writer.fresh(hint), array_of(each)) for each in types]

    def _at(self, position: str, lane: int = 0) -> list[str]:
        """The indices at a position along the axis. Only a walk has lanes on another."""
        at = [position if axis == self._form.along else each for axis, each in enumerate(self._ids)]
        if not self._form.block and self._form.lanes > 1:
            at[-1] = f"{at[-1]} * {self._form.lanes} + {lane}"
        return at

    def _states(self, places: Sequence[Sequence[str]]) -> list[str]:
        """All loads come first, so that nothing keeps them from merging into vectors."""
        fold, form, writer = self._fold, self._form, self.writer
        loaded = [self._inputs.loaded(form.input_axes, at) for at in places]
        if not form.is_first:
            return [writer.let("state", fold.state(writer, each[: len(fold.state_types)])) for each in loaded]
        states = []
        for at, values in zip(places, loaded, strict=True):
            terms = (
                f"({at[axis]}) * {weight}"
                for axis, weight in zip(form.index_axes, self._weights, strict=True)
            )
            states.append(fold.mapped(writer, [" + ".join(terms) or "0"] * fold.recipe.indexed + values))
        return states

    def _carry(self, lane: int = 0) -> str:
        """What came before this chunk. The first gets a value that it must not use."""
        if not self._carries:
            return self._fold.blank_state(self.writer)
        at = self._at(f"{self._ff}.max({self._chunk} - 1, 0)", lane)
        return self._fold.state(self.writer, [subscript(array, at) for array in self._carries])

    def _both(self, a: str, b: str) -> str:
        return self._fold.combined(self.writer, a, b)

    def _after(self, condition: str, earlier: str, later: str) -> str:
        return f"{self._both(earlier, later)} if {condition} else {later}"

    def _or_identity(self, condition: str, state: str | None) -> str:
        identity = self._fold.identity_state(self.writer)
        return f"{state} if {condition} else {identity}" if state else identity

    def _tree(self, states: Sequence[str]) -> str:
        return self._fold.tree(self.writer, states)

    def _store(self, places: Sequence[Sequence[str]], states: Sequence[str]) -> None:
        fold, form, paths = self._fold, self._form, self._fold.state_paths
        if form.results:
            own = "" if self._is_exclusive else " + 1"
            counts = [at[form.along] + own if form.scans else self._count for at in places]
            states = [fold.finished(self.writer, *pair) for pair in zip(states, counts, strict=True)]
            paths = fold.result_paths
        for out, path in zip(self._outs, paths, strict=True):
            for at, state in zip(places, states, strict=True):
                self.writer.line(f"{subscript(out, at)} = {state}{path}")

    def walk(self) -> None:
        writer, depth, lanes = self.writer, self._form.depth, range(self._form.lanes)
        start = writer.let("start", f"{self._chunk} * {self._steps} * {depth}")
        stop = writer.let("stop", f"{self._ff}.min({start} + {self._steps} * {depth}, {self._length})")
        totals = [writer.let("total", self._fold.blank_state(self.writer)) for _ in lanes]
        carries = [writer.let("carry", self._carry(lane)) for lane in lanes if self._carries]
        step, position = writer.fresh("step"), writer.fresh("position")
        with writer.block(f"for {step} in range({self._chunk} * {self._steps}, {stop} // {depth})"):
            self._step([f"{step} * {depth} + {k}" for k in range(depth)], start, totals, carries)
        if depth > 1:
            with writer.block(f"for {position} in range({stop} // {depth} * {depth}, {stop})"):
                self._step([position], start, totals, carries)
        if not self._form.scans:
            self._store([self._at(self._chunk, lane) for lane in lanes], totals)

    def _step(
        self, positions: Sequence[str], start: str, totals: Sequence[str], carries: Sequence[str]
    ) -> None:
        writer, lanes = self.writer, len(totals)
        places = [self._at(position, lane) for position in positions for lane in range(lanes)]
        states, has_begun = self._states(places), writer.let("has_begun", f"{positions[0]} > {start}")
        if not self._form.scans:
            for lane, total in enumerate(totals):
                writer.line(f"{total} = {self._after(has_begun, total, self._tree(states[lane::lanes]))}")
            return
        prefixes = []
        for k, state in enumerate(states):
            total = totals[k % lanes]
            # A sum that started from the carry would lose each small term to rounding.
            whole = self._after(f"{self._chunk} > 0", carries[k % lanes], total) if carries else total
            if self._is_exclusive:
                opening = self._or_identity(f"{self._chunk} > 0", carries[k % lanes] if carries else None)
                prefixes.append(
                    writer.let("prefix", f"({whole}) if {has_begun} else {opening}" if k < lanes else whole)
                )
            writer.line(f"{total} = {self._after(has_begun if k < lanes else 'True', total, state)}")
            if not self._is_exclusive:
                prefixes.append(writer.let("prefix", whole))
        self._store(places, prefixes)

    def _run(self, run: str) -> list[list[str]]:
        return [self._at(f"{run} * {self._form.lanes} + {lane}") for lane in range(self._form.lanes)]

    def _load_runs(self, runs: Sequence[str], count: str) -> list[list[str]]:
        """A run past the end reads the last one again, so that no load is under a branch."""
        inside = [self.writer.let("inside", f"{self._ff}.min({run}, {count} - 1)") for run in runs]
        states, lanes = self._states([at for run in inside for at in self._run(run)]), self._form.lanes
        return [states[k : k + lanes] for k in range(0, len(states), lanes)]

    def _leftovers(self, total: str, count: str) -> None:
        """Take in, one by one, the last few elements, which make no whole run."""
        writer, position = self.writer, self.writer.fresh("position")
        with (
            writer.block(f"if {self._chunk} == {self._ff}.grid_size({self._form.along}) - 1"),
            writer.block(f"for {position} in range({count} * {self._form.lanes}, {self._length})"),
        ):
            (state,) = self._states([self._at(position)])
            if self._is_exclusive:
                self._store([self._at(position)], [total])
            writer.line(f"{total} = {self._both(total, state)}")
            if self._form.scans and not self._is_exclusive:
                self._store([self._at(position)], [total])

    def reduce_in_block(self) -> None:
        writer, ff, block, depth = self.writer, self._ff, self._form.block, self._form.depth
        thread = writer.let("thread", f"{ff}.thread_id()")
        count = writer.let("runs", f"{self._length} // {self._form.lanes}")
        own_step, run_step = (1, block) if self._fold.recipe.commutative else (depth, 1)
        first = writer.let("first", f"{self._chunk} * {block * depth} + {thread} * {own_step}")
        runs = [f"{first} + {k * run_step}" for k in range(depth)]
        if self._form.is_exact:
            own = self._tree(self._states([at for run in runs for at in self._run(f"({run})")]))
            combine = writer.outside("combine", self._fold.positional)
            total = writer.let("total", f"{ff}.block_reduce({own}, {combine})")
        else:
            total = self._total_of_ragged(runs, first, count)
        with writer.block(f"if {thread} == 0"):
            if self._form.lanes > 1 and not self._form.is_exact:
                self._leftovers(total, count)
            self._store([self._at(self._chunk)], [total])

    def _total_of_ragged(self, runs: Sequence[str], first: str, count: str) -> str:
        writer, loaded = self.writer, self._load_runs(runs, count)
        total = writer.let("total", self._tree(loaded[0]))
        for run, states in zip(runs[1:], loaded[1:], strict=True):
            writer.line(f"{total} = {self._both(total, self._tree(states))} if {run} < {count} else {total}")
        joined = writer.outside("joined", self._fold.joined)
        writer.line(f"{total} = {self._ff}.block_reduce(({first} < {count}, {total}), {joined})[1]")
        return total

    def scan_in_block(self) -> None:
        writer, ff, block, depth = self.writer, self._ff, self._form.block, self._form.depth
        # The reduction before this read the last chunks last, so those may still be in the cache.
        self._chunk = writer.let("chunk", f"{ff}.grid_size({self._form.along}) - 1 - {self._chunk}")
        thread = writer.let("thread", f"{ff}.thread_id()")
        count = writer.let("runs", f"{self._length} // {self._form.lanes}")
        slots = self._fold.slots(writer, block)
        carry, step = writer.let("carry", self._carry()), writer.fresh("step")
        with writer.block(
            f"for {step} in range({self._chunk} * {self._steps}, ({self._chunk} + 1) * {self._steps})"
        ):
            firsts = [writer.let("first", f"({step} * {depth} + {k}) * {block}") for k in range(depth)]
            for first, states in zip(
                firsts, self._load_runs([f"{f} + {thread}" for f in firsts], count), strict=True
            ):
                self._scan_runs(states, first, thread, count, slots, carry)
        if self._form.lanes > 1:
            with writer.block(f"if {thread} == 0"):
                self._leftovers(carry, count)

    def _scan_runs(
        self, states: list[str], first: str, thread: str, count: str, slots: list[str], carry: str
    ) -> None:
        """One run of each thread, from the run `first`. It leaves the total so far in `carry`."""
        writer, ff, fold = self.writer, self._ff, self._fold
        joined, run = writer.outside("joined", fold.joined), writer.let("run", f"{first} + {thread}")
        for k in range(1, len(states)):
            states[k] = writer.let("part", self._both(states[k - 1], states[k]))
        so_far = writer.let("so_far", f"{ff}.block_scan(({run} < {count}, {states[-1]}), {joined})[1]")
        previous, last = fold.previous_and_last(writer, slots, thread, so_far)
        with writer.block(f"if {run} < {count}"):
            before = writer.let("before", f"{joined}(({first} > 0, {carry}), ({thread} > 0, {previous}))[1]")
            prefixes = [self._after(f"{run} > 0", before, state) for state in states]
            if self._is_exclusive:
                prefixes = [self._or_identity(f"{run} > 0", before), *prefixes[:-1]]
            self._store(self._run(run), [writer.let("prefix", each) for each in prefixes])
        writer.line(f"{carry} = {joined}(({first} > 0, {carry}), ({first} < {count}, {last}))[1]")
