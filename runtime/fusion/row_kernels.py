"""The kernels of reductions and scans that another host can launch: they fold rows, of any length.

All that a call decides from shapes is worked out in the kernel, so a launch needs only its grid.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal

from ...dsl.types import Type
from ..kernel import Kernel
from .binding import Inputs, array_of
from .folding import Fold
from .writer import Writer, subscript

# In a step, each of a block's threads takes a run of neighbours.
_BLOCK, _RUN = 256, 4
_STEP = _BLOCK * _RUN

Stage = Literal["whole", "first", "second"]


def row_kernel(fold: Fold, scans: bool, stage: Stage, per_row: Collection[str]) -> Kernel:
    """`per_row` names the arrays that have one element for each row. The others are matrices."""
    text = _Text(fold, scans, stage, per_row)
    if stage == "first":
        text.total_of_part()
    elif scans:
        text.scan()
    else:
        text.reduce()
    return text.writer.kernel(_BLOCK, doc=text.doc())


class _Text:
    """A total is a pair of a flag and a state, as `Fold.joined` takes them."""

    def __init__(self, fold: Fold, scans: bool, stage: Stage, per_row: Collection[str]) -> None:
        self._fold, self._scans, self._stage = fold, scans, stage
        self._reads_inputs = scans or stage != "second"
        arguments = (
            fold.arguments if self._reads_inputs else [fold.arguments[k] for k in fold.shared_with_finish]
        )
        name = f"{fold.recipe.name}_{'scan' if scans else 'reduce'}"
        self.writer = writer = Writer(name, (each.name for each in arguments if each.kind != "const"))
        self._inputs, self._ff = Inputs(writer, arguments), writer.ff
        arrays = [each.name for each in arguments if each.kind == "each"]
        self._axes = [(0,) if each in per_row else (0, 1) for each in arrays]
        self._matrices = [each for each in arrays if each not in per_row]
        self._per_row = [each for each in arrays if each in per_row]
        self._parts = self._arrays("parts", () if stage == "whole" else fold.state_types)
        self._outs = self._arrays("out", () if stage == "first" else fold.results)
        self._joined = writer.outside("joined", fold.joined)
        self._row = writer.let("row", f"{self._ff}.block_id(0)")
        self._thread = writer.let("thread", f"{self._ff}.thread_id()")
        if self._reads_inputs:
            self._length = writer.let("length", f"{self._matrices[0]}.shape[1]")
        else:
            self._length = writer.parameter(writer.fresh("length"), int)

    def _arrays(self, hint: str, types: Sequence[Type]) -> list[str]:
        return [self.writer.parameter(self.writer.fresh(hint), array_of(each)) for each in types]

    def doc(self) -> str:
        name, is_split = self._fold.recipe.name, self._stage != "whole"
        shapes = {
            "(rows, length)": self._matrices + (self._outs if self._scans else []),
            "(rows, chunks)": self._parts,
            "(rows,)": self._per_row + ([] if self._scans else self._outs),
        }
        grid = "(rows, chunks)" if is_split and self._reads_inputs else "rows"
        opening = f"The {self._stage} of two stages of " if is_split else ""
        lines = [
            f"{opening}{name} along each row. Launch {grid} blocks.",
            "",
            *(f"{', '.join(arrays)}: of shape {shape}." for shape, arrays in shapes.items() if arrays),
        ]
        if is_split:
            lines.append("Any number of chunks from 1 works; about 1024 / rows fills a GPU.")
        if not self._reads_inputs:
            lines.append(f"{self._length}: that of the rows that the first stage read.")
        return "\n".join(lines)

    def _states(self, positions: Sequence[str]) -> list[str]:
        """All loads come first, so that nothing keeps them from merging into vectors."""
        loaded = [self._inputs.loaded(self._axes, (self._row, position)) for position in positions]
        return [
            self._fold.mapped(self.writer, [position] * self._fold.recipe.indexed + values)
            for position, values in zip(positions, loaded, strict=True)
        ]

    def _nothing(self, hint: str) -> str:
        return self.writer.let(hint, f"False, {self._fold.blank_state(self.writer)}")

    def _extend(self, total: str, later: str) -> None:
        self.writer.line(f"{total} = {self._joined}({total}, {later})")

    def _steps(self) -> tuple[str, str]:
        """How many a row has, and how many of them a chunk takes."""
        count = self.writer.let("steps", f"({self._length} + {_STEP - 1}) // {_STEP}")
        if not self._parts:
            return count, count
        chunks = f"{self._parts[0]}.shape[1]"
        return count, self.writer.let("share", f"({count} + {chunks} - 1) // {chunks}")

    def _own_steps(self) -> str:
        count, share = self._steps()
        if not self._parts:
            return f"range({count})"
        chunk = f"{self._ff}.block_id(1)"
        return f"range({chunk} * {share}, {self._ff}.min(({chunk} + 1) * {share}, {count}))"

    def _run(self, step: str) -> tuple[str, list[str], str]:
        """A thread's run: whether it is whole, its positions if so, and else the range of them."""
        first = self.writer.let("first", f"({step} * {_BLOCK} + {self._thread}) * {_RUN}")
        positions = [f"{first} + {k}" for k in range(_RUN)]
        return f"{first} + {_RUN} <= {self._length}", positions, f"range({first}, {self._length})"

    def _total_of_run(self, is_whole: str, positions: Sequence[str], rest: str) -> str:
        writer, own, position = self.writer, self._nothing("own"), self.writer.fresh("position")
        with writer.block(f"if {is_whole}"):
            writer.line(f"{own} = True, {self._fold.tree(writer, self._states(positions))}")
        with writer.block("else"), writer.block(f"for {position} in {rest}"):
            self._extend(own, f"(True, {self._states([position])[0]})")
        return own

    def _total_of_inputs(self) -> str:
        total, step = self._nothing("total"), self.writer.fresh("step")
        in_any_order = self._fold.recipe.commutative
        with self.writer.block(f"for {step} in {self._own_steps()}"):
            own = self._total_of_run(*self._run(step))
            self._extend(total, own if in_any_order else self._of_block(own))
        return self._of_block(total) if in_any_order else total

    def _total_of_parts(self, count: str) -> str:
        writer, own, part = self.writer, self._nothing("own"), self.writer.fresh("part")
        each = writer.let("each", f"({count} + {_BLOCK - 1}) // {_BLOCK}")
        stop = f"{self._ff}.min(({self._thread} + 1) * {each}, {count})"
        with writer.block(f"for {part} in range({self._thread} * {each}, {stop})"):
            state = self._fold.state(writer, [subscript(array, (self._row, part)) for array in self._parts])
            self._extend(own, f"(True, {state})")
        return self._of_block(own)

    def _of_block(self, own: str) -> str:
        return self.writer.let("total", f"{self._ff}.block_reduce({own}, {self._joined})")

    def _or_identity(self, total: str) -> str:
        return f"{total}[1] if {total}[0] else {self._fold.identity_state(self.writer)}"

    def _store(self, at: Sequence[str], results: Sequence[str]) -> None:
        for out, path in zip(self._outs, self._fold.result_paths, strict=True):
            for place, result in zip(at, results, strict=True):
                self.writer.line(f"{out}[{place}] = {result}{path}")

    def total_of_part(self) -> None:
        total = self._total_of_inputs()
        with self.writer.block(f"if {self._thread} == 0"):
            for array, path in zip(self._parts, self._fold.state_paths, strict=True):
                self.writer.line(f"{array}[{self._row}, {self._ff}.block_id(1)] = {total}[1]{path}")

    def reduce(self) -> None:
        writer = self.writer
        if self._parts:
            count, share = self._steps()
            # The last chunks may have had nothing left to take.
            total = self._total_of_parts(
                writer.let("used", f"({count} + {share} - 1) // {self._ff}.max({share}, 1)")
            )
        else:
            total = self._total_of_inputs()
        with writer.block(f"if {self._thread} == 0"):
            if self._fold.recipe.identity is None:
                with writer.block(f"if not {total}[0]"):
                    error = writer.outside("ValueError", ValueError)
                    writer.line(f"{self._ff}.fail({error}, 'there is nothing to reduce')")
            state = f"{total}[1]" if self._fold.recipe.identity is None else self._or_identity(total)
            self._store([self._row], [self._fold.finished(writer, writer.let("state", state), self._length)])

    def scan(self) -> None:
        writer, ff, fold = self.writer, self._ff, self._fold
        slots, step, position = fold.slots(writer, _BLOCK), writer.fresh("step"), writer.fresh("position")
        carry = self._total_of_parts(f"{ff}.block_id(1)") if self._parts else self._nothing("carry")
        with writer.block(f"for {step} in {self._own_steps()}"):
            is_whole, positions, rest = run = self._run(step)
            so_far = writer.let("so_far", f"{ff}.block_scan({self._total_of_run(*run)}, {self._joined})[1]")
            previous, last = fold.previous_and_last(writer, slots, self._thread, so_far)
            before = writer.let("before", f"{self._joined}({carry}, ({self._thread} > 0, {previous}))")
            with writer.block(f"if {is_whole}"):
                self._store_prefixes(before, positions)
            with writer.block("else"), writer.block(f"for {position} in {rest}"):
                self._store_prefixes(before, [position])
            self._extend(carry, f"(True, {last})")

    def _store_prefixes(self, total: str, positions: Sequence[str]) -> None:
        """`total` is that of all before the first position, and is brought up to date."""
        writer, fold, results = self.writer, self._fold, []
        for position, state in zip(positions, self._states(positions), strict=True):
            if fold.recipe.exclusive:
                results.append(
                    fold.finished(writer, writer.let("prefix", self._or_identity(total)), position)
                )
            self._extend(total, f"(True, {state})")
            if not fold.recipe.exclusive:
                results.append(fold.finished(writer, writer.let("prefix", f"{total}[1]"), f"{position} + 1"))
        self._store([f"{self._row}, {position}" for position in positions], results)
