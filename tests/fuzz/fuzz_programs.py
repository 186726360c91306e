"""Random cases. A case is a module's text: a kernel, the buffers that it works on, and its launch.

Drivers take long to compile anything, so a case packs several programs into its kernel. They share its
launch and its inputs, and each writes arrays of its own.
"""

import math
import random
import re
from typing import NamedTuple

from fuzz_expressions import BY_SUBGROUP, BY_THREAD, UNIFORM, Cell, Expressions, Scope, Variable, type_of
from fuzz_numbers import TYPES, Undefined
from fuzz_python import DTYPES, evaluate
from fuzz_statements import COMBINERS, Statements, indented

# For each family: its share of the cases, and the programs in each. Streams are what `coarsen` takes, and
# rows what `widen_loops` and `hold` take. Those passes judge a whole kernel, so theirs hold few programs.
# PoCL's compile time is exponential in a kernel's branches around barriers, so blocks hold few as well.
FAMILIES = {"stream": (3, (1, 1, 2)), "rows": (2, (1, 1, 2)), "threads": (3, (18,)), "blocks": (2, (3, 5))}
_BLOCKS = (1, 2, 3, 4, 6, 8, 8, 12, 16, 16, 24, 32, 32, 33, 48, 64, 64, 96, (2, 4), (3, 5), (4, 2, 4))


class Argument(NamedTuple):
    name: str
    annotation: str
    value: str


class Program(NamedTuple):
    functions: list[str]
    body: list[str]


class Case(NamedTuple):
    text: str
    # Each program as a case by itself.
    programs: tuple[str, ...]


def _dtype(element):
    return "bfloat16" if element == "bf16" else f"np.{DTYPES[element]}"


def _mentioned(name, text):
    return re.search(rf"\b{name}\b", text)


class _Builder:
    def __init__(self, rng, family=None):
        # The device chooses the size of a subgroup, so a kernel that has them reports it.
        self.rng, self.arguments = rng, [Argument("subgroup_size", "Array[i32]", "subgroup_size")]
        self.buffers = {"subgroup_size": "np.zeros(1, np.int32)"}
        shares = [share for share, _ in FAMILIES.values()]
        self.family = family = family or rng.choices(list(FAMILIES), shares)[0]
        wide = rng.choice((*[()] * 14, ("i64", "u64"), ("i64", "u64", "f64", "w64")))
        self.make = Expressions(rng, wide, with_nan=rng.random() < 0.2)
        self.subgroups = family == "blocks" and rng.random() < 0.5
        self.aliases = rng.random() < (0.5 if family in ("threads", "blocks") else 0.1)
        # The share of arrays that are not plainly dense and aligned.
        self.awkward = rng.choice((0, 0.3, 0.7) if family in ("threads", "blocks") else (0, 0, 0, 0.3))
        self.block, self.threads = None, 0
        self.prologue, variables = self._cooperate() if family in ("rows", "blocks") else self._go_alone()
        self.scope = Scope(
            (*variables, *self._scalars()), self._inputs(), UNIFORM if self.block else BY_THREAD
        )

    @property
    def widest_subgroup(self):
        return min(32, self.threads & -self.threads) if self.subgroups else 1

    def _go_alone(self):
        rng = self.rng
        length = rng.choice((1, 7, 16, 35, 64, 67, 80, 131) if self.family == "stream" else (5, 13, 16, 19))
        self.block_option = rng.choice(("", "", "", "", "(block=32)"))
        if rng.random() < 0.75:
            self.grid, self.shape, self.index = f"threads={length}", (length,), "i"
            return ["i = ff.global_id()"], [Variable("i", "i32", small=True)]
        self.shape, self.index = (2, min(length, 67)), "row, i"
        self.grid = f"threads={self.shape}"
        ids = [Variable(name, "i32", small=True) for name in ("row", "i")]
        return ["row, i = ff.global_id(0), ff.global_id(1)"], ids

    def _cooperate(self):
        rng, in_rows = self.rng, self.family == "rows"
        self.block = rng.choice((2, 4, 8, 8, 12, 16, 32) if in_rows else _BLOCKS)
        extents = self.block if isinstance(self.block, tuple) else (self.block,)
        self.threads, self.block_option = math.prod(extents), f"(block={self.block})"
        blocks = rng.randint(1, 2 if in_rows else max(1, min(5, 64 // self.threads)))
        self.grid, row, thread = f"blocks={blocks}", "ff.block_id()", "ff.thread_id()"
        if blocks == 4:
            self.grid, row = "blocks=(2, 2)", "ff.block_id(0) * 2 + ff.block_id(1)"
        for axis, extent in list(enumerate(extents))[1:]:
            thread = f"({thread}) * {extent} + ff.thread_id({axis})"
        is_flat = len(extents) == 1 and blocks != 4
        lines = [
            f"row, t = {row}, {thread}",
            "i = " + ("ff.global_id()" if is_flat else f"row * {self.threads} + t"),
        ]
        if in_rows:
            self.shape, self.index = (blocks, rng.choice((3, 8, 16, 16, 21, 32, 48, 80, 80, 144))), "row, col"
        else:
            self.shape, self.index = (blocks * self.threads,), "i"
        return lines, [Variable(n, "i32", BY_THREAD * (n != "row"), small=True) for n in ("row", "t", "i")]

    def _scalars(self):
        for number, kind in enumerate(("i32", self.rng.choice(self.make.kinds))):
            value = self.make.number(type_of(kind), kind[0] == "w")
            self.arguments.append(Argument(f"s{number}", type_of(kind), repr(value)))
            yield Variable(f"s{number}", kind, UNIFORM)

    def _inputs(self):
        kinds = ("i32", *self.rng.choices(self.make.kinds, k=2))
        cells = [self.array(f"x{k}", kind, self.shape, index=self.index) for k, kind in enumerate(kinds)]
        if self.rng.random() < 0.3:
            padded = self.array("padded", "i32", (*self.shape[:-1], self.shape[-1] + 16))
            cells += (padded._replace(index=f"{self.index} + {k}") for k in self.rng.sample((0, 1, 4, 16), 2))
        if self.family == "rows":
            cells[2] = self.array("weight", kinds[-1], self.shape[1:], index="col")
        if self.family != "stream" or self.rng.random() < 0.3:
            kind = self.rng.choice(("i32", self.rng.choice(self.make.kinds)))
            cells.append(self.array("table", kind, (11,), extents=("len(table)",), level=UNIFORM))
        return tuple(cells)

    def _view(self, shape):
        """How many elements a buffer needs, and how to take an array of this shape out of it."""
        size, length = math.prod(shape), shape[-1]
        reshape = f".reshape{shape}" if len(shape) > 1 else ""
        views = [(size + skip + 2, f"[{skip}:{skip + size}]{reshape}") for skip in (1, 2, 4, 16)]
        views += (size * 2, f"[1::2]{reshape}"), (size, f"[::-1]{reshape}")
        if len(shape) > 1:
            for pitch in (length + 1, length + 16 - length % 16):
                views.append((shape[0] * pitch, f".reshape({shape[0]}, {pitch})[:, :{length}]"))
            views.append((size, f".reshape{shape[::-1]}.T"))
        return (
            self.rng.choice(views) if self.rng.random() < self.awkward else (size + 1, f"[:{size}]{reshape}")
        )

    def array(self, name, kind, shape, element=None, **access):
        element = element or Statements(self.make).element(kind)
        size, view = self._view(shape)
        data = [self.make.number(element, kind[0] == "w") for _ in range(min(size, 41))]
        if element in ("f16", "bf16"):
            data = [TYPES[element].convert(value) for value in data]
            data = [value if self.make.with_nan or math.isfinite(value) else 1.0 for value in data]
        self.buffers[name] = f"np.resize(np.array({data}, {_dtype(element)}), {size})"
        self.arguments.append(Argument(name, f"Array[{element}]", name + view))
        return Cell(name, element, kind, **access)

    def alias(self, cell):
        """Another argument in the same buffer: the same elements, parts of them, or those in between."""
        view, element, kind = self.arguments[-1].value, cell.element, cell.kind
        if "[1::2]" in view:
            view = view.replace("[1::2]", self.rng.choice(("[::2]", "[1::2]")))
        elif kind[0] in "iu" and "[::-1]" not in view and not view.endswith(".T"):
            bits = TYPES[element].bits
            element = self.rng.choice([n for n, t in TYPES.items() if not t.is_float and t.bits <= bits])
            parts, kind = bits // TYPES[element].bits, TYPES[element].computed.__name__
            view += f".view({_dtype(element)})[..., {self.rng.randrange(parts)}::{parts}]"
        self.arguments.append(Argument(f"{cell.name}_alias", f"Array[{element}]", view))
        return Cell(f"{cell.name}_alias", element, kind, cell.index, writable=self.rng.random() < 0.7)

    def function(self, name):
        rng, statements = self.rng, Statements(self.make, straight=self.family == "stream")
        kinds, results = (
            rng.choices(self.make.kinds, k=2),
            rng.choices(self.make.kinds, k=rng.choice((1, 1, 2))),
        )
        leave = "return " + ", ".join(f"{{{kind}}}" for kind in results)
        parameters = tuple(Variable(n, kind, assignable=True) for n, kind in zip("ab", kinds, strict=True))
        lines, scope = statements.block(Scope(parameters, exits=((leave, BY_THREAD),) * 2), 1, 2)
        lines.append(self.make.fill(leave, scope, "i32", 1))
        self.make.functions.append((name, kinds, results))
        return "\n".join([f"def {name}(a, b):", *indented(lines)])

    def program(self, tag):
        rng, self.make.functions = self.rng, []
        functions = [self.function(f"helper_{tag}")] if rng.random() < 0.25 else []
        statements = Statements(self.make, self.threads, self.family == "stream", self.subgroups)
        out = self.array(
            f"out_{tag}", rng.choice(self.make.kinds), self.shape, index=self.index, writable=True
        )
        cells = [out._replace(atomic=out.element in ("i32", "u32", "f32") and rng.random() < 0.4)]
        # Metal binds 30 buffers, and arrays that overlap can't be packed into one.
        if self.aliases and tag < 12 and rng.random() < 0.6:
            cells.append(self.alias(out))
        if rng.random() < 0.2:
            kind = rng.choice([kind for kind in self.make.kinds if kind != "bool"])
            total = self.array(f"total_{tag}", kind, (3,), type_of(kind), extents=("3",))
            statements.totals.append((total, rng.choice(statements.operations(kind))))
        scope = self.scope.plus(cells=cells).but(exits=(("return", self.scope.control),))
        lines, scope = (self._rows if self.family == "rows" else self._statements)(statements, scope, out)
        if self.family != "stream" or rng.random() < 0.7:
            lines += self._digest(scope, tag)
        return Program(functions, [*self.prologue, *statements.declarations, *lines])

    def _statements(self, statements, scope, out):
        rng, lines, is_stream = self.rng, [], self.family == "stream"
        if is_stream and rng.random() < 0.3:
            self.arguments.append(Argument(limit := f"{out.name}_limit", "i32", str(self.shape[-1] - 3)))
            lines += f"if i >= {limit}:", "    return"
        first, scope = statements.declare(scope, 0)
        rest, scope = statements.block(
            scope, rng.randint(1, 2) if is_stream else rng.randint(2, 3), 2 - is_stream
        )
        lines += first + rest
        if self.threads and rng.random() < 0.3:
            # From here on, some threads may have left.
            level = BY_SUBGROUP if self.subgroups else BY_THREAD
            lines += f"if {statements.condition(scope, level)}:", "    return"
            rest, scope = statements.block(scope.but(control=level, exits=(("return", level),)), 1, 1)
            lines += rest
        # A last store could hide what earlier ones wrote.
        if not re.search(rf"{out.name}\[[^]]*\] \S?= ", "\n".join(lines)):
            lines += statements.store(scope, 0, out)[0]
        return lines, scope

    def _rows(self, statements, scope, out):
        """Passes over a row that the threads share out, which mostly can't tell which thread takes what."""
        rng, lines, cells = self.rng, [], scope.cells
        scope = scope.but(cells=tuple(cell for cell in cells if not cell.index))
        statements.straight, statements.threads, passes = True, 0, rng.choice((1, 2, 2, 3))
        for number in range(passes):
            inside = scope if rng.random() < 0.1 else scope.up_to(UNIFORM)
            inside = inside.plus(Variable("col", "i32", small=True)).but(
                cells=cells, control=BY_THREAD, exits=()
            )
            body = []
            if rng.random() < 0.7:
                # Only loads that every pass makes can be widened.
                read = rng.sample([cell for cell in cells if cell.index], 2)
                body = [f"{cell.kind}_{k} = {cell.name}[{cell.index}]" for k, cell in enumerate(read)]
                loaded = (Variable(f"{cell.kind}_{k}", cell.kind) for k, cell in enumerate(read))
                inside = inside.plus(*loaded).but(cells=scope.cells)
            more, inside = statements.block(inside, rng.random() < 0.4, 1)
            body += more
            streamed = f"x0[row, col] ^ {statements.value(inside, 'i32')}"
            if number == passes - 1 or rng.random() < 0.2:
                body += statements.store(inside.plus(Variable(f"({streamed})", "i32")), 0, out)[0]
            kind, name = rng.choice(("i32", "u32", "f32")), statements.fresh("partial")
            operation = rng.choice(("sum", "sum", "min", "max"))
            term = rng.choice((statements.term(inside, kind, operation), f"{kind}(i8({streamed}) >> 2)"))
            body.append(
                f"{name} += {term}" if operation == "sum" else f"{name} = {operation}({name}, {term})"
            )
            stop = rng.choice((*["x0.shape[1]"] * 4, "x0.shape[1] - (s0 & 7)", str(self.shape[1])))
            start = rng.choice((*["t"] * 19, f"{self.threads - 1} - t"))
            lines += (
                f"{name} = {kind}({99 if operation == 'min' else -9})",
                f"for col in range({start}, {stop}, {self.threads}):",
                *indented(body),
            )
            lines.append(f"{name}_all = ff.block_{operation}({name})")
            scope = scope.plus(Variable(f"{name}_all", kind, UNIFORM, True))
            scope = scope.plus(Variable(name, kind, assignable=True)) if rng.random() < 0.1 else scope
        return lines, scope

    def _digest(self, scope, tag):
        """A store that depends on every variable."""
        forms = {"f": "u32(i32({0} * 256))", "w": "u32(i32({0})) + ({0} > 0.3)"}
        terms = [
            f"u32({v.text} ^ {v.text} >> 32)" if v.kind[1:] == "64" and v.kind[0] in "iu" else
            forms.get(v.kind[0], "u32({0})").format(v.text)
            for v in scope.variables
            if v.assignable
        ]  # fmt: skip
        in_rows = self.family == "rows"
        self.array(f"digest_{tag}", "u32", (self.shape[0] * self.threads,) if in_rows else self.shape)
        value = " ^ ".join(f"({term}) * {2 * k + 1}" for k, term in enumerate(terms))
        return [f"digest_{tag}[{'i' if in_rows else self.index}] = {value}"]

    def text(self, programs):
        """All but the last program are device functions, and that one is the rest of the kernel."""
        functions, body = [function for program in programs for function in program.functions], []
        for number, program in enumerate(programs[:-1]):
            text = "\n".join(indented(program.body))
            call = f"program{number}({', '.join(a.name for a in self.arguments if _mentioned(a.name, text))})"
            functions.append(f"def {call}:\n{text}")
            body.append(call)
        body += programs[-1].body
        if self.subgroups:
            body = [*self.prologue, "if i == 0:", "    subgroup_size[0] = ff.subgroup_size()", *body]
        everything = "\n".join([*functions, *body])
        functions += (text for name, text in COMBINERS.items() if _mentioned(name, everything))
        used = [argument for argument in self.arguments if _mentioned(argument.name, everything)]
        values = ", ".join(argument.value for argument in used)
        buffers = {name: text for name, text in self.buffers.items() if _mentioned(name, values)}
        parameters = ", ".join(f"{argument.name}: {argument.annotation}" for argument in used)
        definitions = [
            *(f"@ff.func\n{function}" for function in functions),
            "\n".join([f"@ff.kernel{self.block_option}", f"def fuzzed({parameters}):", *indented(body)]),
            "def buffers():\n    return dict(" + ", ".join(map("=".join, buffers.items())) + ")",
            f"def launch(kernel, {', '.join(buffers)}):\n    kernel({values}, {self.grid})",
        ]
        return "\n\n".join(definitions) + "\n"


def generate(seed, number, family=None):
    """The case with this number in a seed's campaign. CPython has run each of its programs with no fault."""
    rng = random.Random(f"{seed}/{number}")
    while True:
        builder, programs = _Builder(rng, family), {}
        wanted = rng.choice(FAMILIES[builder.family][1])
        for tag in range(4 * wanted):
            program = builder.program(tag)
            try:
                evaluate(alone := builder.text([program]), builder.widest_subgroup)
            except Undefined:
                continue
            programs[alone] = program
            if len(programs) == wanted:
                return Case(builder.text(list(programs.values())), tuple(programs))
