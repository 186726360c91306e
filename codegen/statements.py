"""The statement printer. It declares each variable in the innermost block that holds all its uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..dsl import ir
from ..dsl.analysis.usage import assignment_counts, exits_of, is_endless, variables_in
from ..dsl.build import integer_of, literal
from ..dsl.errors import NOWHERE
from ..dsl.passes.coarsen import CPU_LANES
from ..dsl.traverse import blocks, operands, targets
from ..dsl.types import BOOL
from .expressions import Binds, Expressions, Text
from .legalize.loops import literal_passes
from .namer import Namer, comment_lines
from .spelling import spelling_of_op

INDENT = "    "
# A statement's position: its index in each enclosing block, with the number of each nested block between.
_Path = tuple[int, ...]
_LINE_LENGTH = 100
_UPDATES = ("+", "-", "*", "/")


def _declarations(body: ir.Block, known: Iterable[ir.Expr]) -> defaultdict[_Path, list[ir.Var]]:
    """The variables to declare at each statement."""
    first: dict[ir.Var, _Path] = {}
    skipped = set(known)

    def visit(block: ir.Block, outer: _Path) -> None:
        for position, stmt in enumerate(block):
            path = (*outer, position)
            if isinstance(stmt, ir.For):
                skipped.add(stmt.var)
            read = sorted(variables_in(*operands(stmt)), key=lambda var: var.name)
            for var in (*targets(stmt), *read):
                if var not in skipped:
                    first[var] = _first_in_common_block(first.get(var, path), path)
            for number, inner in enumerate(blocks(stmt)):
                visit(inner, (*path, number))

    visit(body, ())
    found: defaultdict[_Path, list[ir.Var]] = defaultdict(list)
    for var, path in first.items():
        found[path].append(var)
    return found


def _first_in_common_block(earlier: _Path, later: _Path) -> _Path:
    depth = 1
    while depth < min(len(earlier), len(later)) and earlier[: depth + 1] == later[: depth + 1]:
        depth += 2
    return earlier[:depth]


def instruction_name(form: tuple[str | int, ...]) -> str:
    return "_".join(("ff", *map(str, form)))


def format_body(body: ir.Block, expressions: Expressions, namer: Namer) -> str:
    return "\n".join(_Printer(body, expressions).block(body, (), namer))


class _Printer:
    def __init__(self, body: ir.Block, expressions: Expressions) -> None:
        self._text, self._dialect = expressions, expressions.dialect
        self._declared_at = _declarations(body, expressions.names)
        self._assignments = assignment_counts(body)
        self._last_span = NOWHERE

    def block(self, block: ir.Block, outer: _Path, namer: Namer) -> list[str]:
        lines: list[str] = []
        for position, stmt in enumerate(block):
            path = (*outer, position)
            declared = self._declared_at.get(path, [])
            # A statement that gives one variable its value declares it too.
            own = targets(stmt) if len(targets(stmt)) == 1 and not stmt.BLOCKS else []
            for var in declared:
                self._text.names[var] = namer.issue(var.name)
                if var not in own:
                    lines.append(f"{self._declaration(var, self._text(literal(0, var.type)), False)};")
            comment = self._source_comment(stmt)
            new = list(self._statement(stmt, path, namer, bool(own) and own[0] in declared))
            new[new[0].startswith("#")] += comment
            lines += new
        return [INDENT + line for line in lines]

    def _source_comment(self, stmt: ir.Stmt) -> str:
        span, last = stmt.span, self._last_span
        if not span.line or (span.file, span.line) == (last.file, last.line):
            return ""
        self._last_span = span
        return f"  // {' '.join(comment_lines(span.file_name))}:{span.line}"

    def _declaration(self, var: ir.Var, value: Text, constant: bool) -> str:
        pattern = self._dialect.constant if constant else self._dialect.variable
        return pattern.format(type=self._text.type_name(var.type), name=self._text.names[var], value=value)

    def _assignment(self, var: ir.Var, value: Text, declares: bool) -> str:
        if declares:
            return f"{self._declaration(var, value, self._assignments[var] == 1)};"
        return f"{self._text(var)} = {value};"

    def _update(self, place: ir.Expr, value: ir.Expr) -> str:
        """`place = value`, as `place += ...` where that says the same."""
        text = self._text
        if isinstance(value, ir.Op) and value.args[0] == place:
            symbol = spelling_of_op(text.target, value, fast_math=False)
            if symbol in _UPDATES and (symbol != "/" or value.type.is_integer):
                return f"{text(place)} {symbol}= {text(value.args[1])};"
        return f"{text(place)} = {text(value)};"

    def _statement(self, stmt: ir.Stmt, path: _Path, namer: Namer, declares: bool) -> Iterator[str]:
        text = self._text
        match stmt:
            case ir.Assign():
                yield (
                    self._assignment(stmt.var, text(stmt.value), True)
                    if declares
                    else self._update(stmt.var, stmt.value)
                )
            case ir.Store():
                yield from self._store(stmt)
            case ir.Atomic():
                yield from self._atomic(stmt, namer, declares)
            case ir.Instruction():
                yield self._instruction(stmt, declares)
            case ir.Collective():
                call = text.spell(stmt.op, [text(arg) for arg in stmt.args], stmt.args[0].type)
                yield self._assignment(stmt.results[0], call, declares)
            case ir.Barrier():
                yield f"{text.spell('barrier' if stmt.orders_global else 'shared_barrier', [], BOOL)};"
            case ir.If():
                yield from self._branch(stmt, path, namer)
            case ir.For() | ir.While():
                yield from self._loop(stmt, path, namer.inner())
            case ir.Return():
                yield " ".join(("return", *(text(value).text for value in stmt.values))) + ";"
            case _:
                yield {ir.Break: "break;", ir.Continue: "continue;"}[type(stmt)]

    def _store(self, stmt: ir.Store) -> Iterator[str]:
        text, value = self._text, stmt.value
        if text.variables[stmt.array].atomic:
            yield f"atomicStore({text.atomic_pointer(stmt.array, stmt.indices, value.type)}, {text(value)});"
            return
        place = ir.Load(stmt.array, stmt.indices, value.type)
        line = self._update(place, value)
        if len(line) <= _LINE_LENGTH or not isinstance(value, ir.Op) or value.op != "vector":
            yield line
            return
        *leading, last = (text(component) for component in value.args)
        yield f"{text(place)} = {text.spell('vector', [], value.type).text.removesuffix(')')}"
        yield from (f"{INDENT}{component.at_least(Binds.SUM)}," for component in leading)
        yield f"{INDENT}{last}"
        yield ");"

    def _instruction(self, stmt: ir.Instruction, declares: bool) -> str:
        """A lone result is returned. Several are passed by reference."""
        text, args = self._text, [*(stmt.results if len(stmt.results) > 1 else ()), *stmt.args]
        pointer = (
            [f"&{text.place(stmt.array, stmt.indices, text.variables[stmt.array].type)}"]
            if stmt.indices
            else []
        )
        text.instructions.add(stmt.form)
        call = Text(
            f"{instruction_name(stmt.form)}({', '.join([*pointer, *(text(arg).text for arg in args)])})"
        )
        return self._assignment(stmt.results[0], call, declares) if len(stmt.results) == 1 else f"{call};"

    def _atomic(self, stmt: ir.Atomic, namer: Namer, declares: bool) -> Iterator[str]:
        text, type = self._text, (*stmt.args, *stmt.results)[0].type
        args = [text.atomic_pointer(stmt.array, stmt.indices, type), *map(text, stmt.args)]
        if stmt.op == "try_exchange":
            keys = "pointer", "expected", "value", "found", "exchanged"
            parts = dict(zip(keys, (*args, *map(text, stmt.results)), strict=True))
            attempt = namer.issue("attempt")
            yield from (line.format(**parts, attempt=attempt) for line in self._dialect.try_exchange)
            return
        call = text.spell(f"atomic_{stmt.op}", args, type)
        yield self._assignment(stmt.results[0], call, declares) if stmt.results else f"{call};"

    def _branch(self, stmt: ir.If, path: _Path, namer: Namer) -> Iterator[str]:
        yield f"if {self._dialect.condition.format(self._text(stmt.condition))} {{"
        yield from self.block(stmt.then, (*path, 0), namer.inner())
        inner = (*path, 1, 0)
        if (
            len(stmt.otherwise) == 1
            and isinstance(stmt.otherwise[0], ir.If)
            and inner not in self._declared_at
        ):
            lines = self._branch(stmt.otherwise[0], inner, namer)
            yield f"}} else {next(lines)}"
            yield from lines
            return
        if stmt.otherwise:
            yield "} else {"
            yield from self.block(stmt.otherwise, (*path, 1), namer.inner())
        yield "}"

    def _runs_over_lanes(self, loop: ir.For) -> bool:
        """No variable may be carried, as the hint would let a compiler regroup a sum."""
        return literal_passes(loop) == CPU_LANES and self._text.names.keys().isdisjoint(
            assignment_counts(loop.body)
        )

    def _loop(self, loop: ir.For | ir.While, path: _Path, namer: Namer) -> Iterator[str]:
        text, dialect = self._text, self._dialect
        if isinstance(loop, ir.While):
            test = f"while {dialect.condition.format(text(loop.condition))}"
            # WGSL refuses a `loop` with no way out, and browsers warn of any code after one with no break.
            ends_by_jump = is_endless(loop) and ir.Break in exits_of(loop.body)
            yield f"{dialect.endless_loop if ends_by_jump else test} {{"
        else:
            name = text.names[loop.var] = namer.issue(loop.var.name)
            step = integer_of(loop.step) or 0
            sign, size = ("-", literal(-step, loop.var.type)) if step < 0 else ("+", loop.step)
            advance = f"{name}{sign * 2}" if abs(step) == 1 else f"{name} {sign}= {text(size)}"
            test = f"{name} {'>' if step < 0 else '<'} {text(loop.stop).at_least(Binds.SUM)}"
            if loop.unroll and text.target.unroll_pragma:
                yield "#pragma unroll"
            elif text.target.cpu and self._runs_over_lanes(loop):
                yield f"#pragma clang loop vectorize_width(16) interleave_count({CPU_LANES // 16})"
            yield f"for ({self._declaration(loop.var, text(loop.start), False)}; {test}; {advance}) {{"
        yield from self.block(loop.body, (*path, 0), namer)
        yield "}"
