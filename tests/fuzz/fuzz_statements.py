"""Random statements. Each method gives lines, and the scope after them."""

import itertools

from fuzz_expressions import BY_SUBGROUP, BY_THREAD, UNIFORM, Cell, Scope, Variable, type_of
from fuzz_numbers import TYPES

# Associative, but the order of their operands matters.
COMBINERS = {
    "first_odd": "def first_odd(a, b):\n    return a if a & 1 else b",
    "compose": "def compose(a, b):\n    return a[0] * b[0], a[1] * b[0] + b[1]",
}
_NARROW = {"i32": ("i8", "u8", "i16", "u16"), "f32": ("f16", "bf16"), "w32": ("f16", "bf16")}
_RANGES = (
    *("{i32} % 5", "{i32} & 3, {i32} % 7", "{i32} % 9, {i32} % 3, -2", "3", "5, -2, -3", "{u32} % 4"),
    *("{i32} % 4, 9, {i32} % 3 + 2", "{i32} % 7, {i32} % 7, 2 if {bool} else -1", "{v} >> 30, {v} & 3"),
)
# Bounds at which a counter that is stepped before it is tested would overflow.
_EDGE_RANGES = (
    *("$T($HIGH) - {T} % 7, $HIGH, 3", "$T($LOW) + {T} % 7, $LOW, -2", "{T}, {T}, $HIGH // 2 + 1"),
    *("{T}, {T}, {T} | $HIGH // 2 + 1", "$T($HIGH) - 2, $HIGH, {T} % 4 + 1", "{T}, {T}, $T($LOW) | {T} & 1"),
)


def indented(lines):
    return ["    " + line for line in lines or ["pass"]]


class Statements:
    """`threads` is the size of a block, if its threads cooperate. `straight` leaves out loops and scratch."""

    def __init__(self, expressions, threads=0, straight=False, subgroups=False):
        self.make, self.rng, self.names = expressions, expressions.rng, itertools.count()
        self.threads, self.straight, self.subgroups = threads, straight, subgroups
        # What has to stand at the top of the program, and the arrays that threads only accumulate into.
        self.declarations, self.totals = [], []

    def fresh(self, stem):
        return f"{stem}{next(self.names)}"

    def value(self, scope, kind, level=BY_THREAD):
        return self.make.of(scope.up_to(level), kind, self.rng.choice((1, 1, 2, 2, 2, 3)))

    def element(self, kind):
        return self.rng.choice((type_of(kind), self.rng.choice(_NARROW.get(kind, (type_of(kind),)))))

    def level(self, scope):
        """A level for a new variable or condition."""
        if not self.threads:
            return BY_THREAD
        return max(scope.control, self.rng.choice((UNIFORM, UNIFORM, 2 - self.subgroups, BY_THREAD)))

    def block(self, scope, count, depth):
        lines = []
        for _ in range(count):
            weights = {self.declare: 1, self.assign: 4, self.store: 3, self.atomic: 1, self.unpack: 1}
            if depth:
                weights[self.branch] = 3
            if depth and not self.straight:
                weights |= {self.loop: 3, self.local: 1}
            if self.threads and scope.control == UNIFORM:
                weights |= {self.block_operation: 4, self.exchange: 3 * bool(depth)}
            if self.subgroups and scope.control <= BY_SUBGROUP:
                weights[self.subgroup_operation] = 7
            new, scope = self.rng.choices(list(weights), list(weights.values()))[0](scope, depth)
            lines += new
        return lines, scope

    def inner(self, scope, depth):
        lines, scope = self.block(scope, self.rng.choice((1, 1, 2)), depth - 1)
        # Or its new variables would be dead.
        if lines[-1].split()[0] in (each.text for each in scope.variables[-1:]):
            lines += self.assign(scope, 0, scope.variables[-1])[0]
        return lines

    def define(self, scope, kind, value, level):
        """Give a value to an old variable, or to a new one."""
        level = max(level, scope.control)
        old = [v for v in scope.variables if v.assignable and v.kind == kind and v.level >= level]
        if old and self.rng.random() < 0.5:
            return [f"{self.rng.choice(old).text} = {value}"], scope
        variable = Variable(self.fresh(kind[0]) + "_", kind, level, True)
        return [f"{variable.text} = {value}"], scope.plus(variable)

    def declare(self, scope, depth):
        kind, level = self.rng.choice(self.make.kinds), self.level(scope)
        return self.define(scope, kind, self.value(scope, kind, level), level)

    def update(self, scope, place, kind, level=BY_THREAD):
        operators = {"i": (*["^="] * 9, "|=", "%=", "&="), "u": (*["+=", "-=", "^="] * 3, "*=", "//=", ">>=")}
        operators |= {"f": ("+=", "-="), "b": ("^=", "|="), "w": ("=",)}
        operator = self.rng.choice(operators[kind[0]]) if self.rng.random() < 0.75 else "="
        return f"{place} {operator} {self.value(scope, kind, level)}"

    def assign(self, scope, depth, source=None):
        least = max(scope.control, source.level if source else UNIFORM)
        choices = [v for v in scope.variables if v.assignable and v.level >= least and v != source]
        if not choices:
            return self.store(scope, depth)
        target = self.rng.choice(choices)
        return [self.update(Scope((source, target)) if source else scope, *target[:3])], scope

    def unpack(self, scope, depth):
        ours = [v for v in scope.variables if v.assignable and v.level == BY_THREAD]
        if functions := [f for f in self.make.functions if len(f[2]) == 2]:
            function = self.rng.choice(functions)
            pair = [Variable(self.fresh(kind[0]) + "_", kind, BY_THREAD, True) for kind in function[2]]
            call = self.make.call(scope, function, 1)
            return [f"{pair[0].text}, {pair[1].text} = {call}"], scope.plus(*pair)
        if not (pairs := [(a, b) for a, b in itertools.permutations(ours, 2) if a.kind == b.kind]):
            return self.assign(scope, depth)
        a, b = self.rng.choice(pairs)
        return [f"{a.text}, {b.text} = {b.text}, {self.value(scope, a.kind)}"], scope

    def store(self, scope, depth, cell=None):
        if not (cells := [cell] if cell else [each for each in scope.cells if each.writable]):
            return self.declare(scope, depth)
        cell = self.rng.choice(cells)
        return [self.update(scope, f"{cell.name}[{self.make.place(scope, cell)}]", cell.kind)], scope

    def operations(self, kind, *others):
        arithmetic = ("min", "max") if kind[0] == "w" else ("add", "min", "max")
        return (*arithmetic, *(("and", "or", "xor") if kind[0] in "iu" else ()), *others)

    def term(self, scope, kind, operation):
        """An operand that can be added to many others."""
        if operation in ("add", "sum", "scan") and kind[0] == "i":
            return f"{kind}({self.make.small(scope, 2)})"
        return self.value(scope, kind)

    def accumulate(self, scope, cell, operation):
        index, term = self.make.place(scope, cell), self.term(scope, cell.kind, operation)
        return f"ff.atomic_{operation}({cell.name}, ({index}), {term})"

    def atomic(self, scope, depth):
        """Threads that meet on an element ignore what they find, as it depends on their order."""
        own = [cell for cell in scope.cells if cell.atomic]
        if self.totals and scope.cells and not (own and self.rng.random() < 0.5):
            return [self.accumulate(scope, *self.rng.choice(self.totals))], scope
        if not own:
            return self.assign(scope, depth)
        cell = self.rng.choice(own)
        if cell.kind[0] in "iu" and self.rng.random() < 0.25:
            expected = self.make.fill(f"{cell.name}[{cell.index}] ^ {{bool}}", scope, cell.kind, 1)
            operands = f"{cell.name}, ({cell.index}), {expected}, {self.value(scope, cell.kind)}"
            call = f"ff.atomic_compare_exchange({operands})"
        else:
            call = self.accumulate(scope, cell, self.rng.choice(self.operations(cell.kind, "exchange")))
        return self.define(scope, cell.kind, call, BY_THREAD)

    def condition(self, scope, level):
        if level == BY_SUBGROUP and self.rng.random() < 0.6:
            return self.make.fill("(ff.subgroup_id() ^ {i32}) % 3 != 0", scope.up_to(level), "i32", 0)
        return self.make.of(scope.up_to(level), "bool", self.rng.choice((1, 1, 2)))

    def leave(self, scope):
        """Perhaps a statement that leaves, to end a branch."""
        exits = [form for form, level in scope.exits if scope.control <= level]
        if not exits or self.rng.random() < (0.4 if len(exits) > 1 else 0.8):
            return []
        return [self.make.fill(self.rng.choice(exits), scope, "i32", 1)]

    def branch(self, scope, depth):
        level, lines = self.level(scope), []
        inside = scope.but(control=level)
        for word in self.rng.choice((["if"], ["if"], ["if", "else"], ["if", "elif"], ["if", "elif", "else"])):
            lines.append("else:" if word == "else" else f"{word} {self.condition(scope, level)}:")
            leave = [] if word == "else" else self.leave(inside)
            lines += indented(
                leave if leave and self.rng.random() < 0.5 else self.inner(inside, depth) + leave
            )
        return lines, scope

    def loop(self, scope, depth):
        rng, level, name = self.rng, self.level(scope), self.fresh("k")
        known, counter, roll = scope.up_to(level), Variable(name, "i32", level, small=True), rng.random()
        if roll < 0.45:
            form = rng.choice(_RANGES)
            head = [f"for {name} in range({self.make.fill(form, known, 'i32', 0)}):"]
            counter = Variable(name, "u32", level) if "u32" in form else counter
        elif roll < 0.62:
            kind = rng.choice(self.make.integers)
            form = rng.choice([form for form in _EDGE_RANGES if TYPES[kind].low or "$LOW" not in form])
            head = [f"for {name} in range({self.make.fill(form, known, kind, 0)}):"]
            counter = Variable(name, kind, level)
        elif roll < 0.7:
            head, counter = [f"for {name} in ff.unroll(range(2)):"], counter._replace(text=f"i32({name})")
            depth = 1
        elif roll < 0.88:
            test = f"while {name} > 0 and {self.condition(scope, level)}:"
            head = [f"{name} = i32(3)", test, f"    {name} -= 1"]
        else:
            head = [f"{name} = i32(0)", "while True:", *indented([f"{name} += 1", f"if {name} > 2: break"])]
        returns = [each for each in scope.exits if "return" in each[0]]
        inside = scope.plus(counter).but(
            control=level, exits=(*returns, ("break", level), ("continue", level))
        )
        return [*head, *indented(self.inner(inside, depth) + self.assign(inside, 0)[0])], scope

    def local(self, scope, depth):
        kind, shape = self.rng.choice(self.make.kinds), self.rng.choice(((1,), (3,), (4,), (5,), (2, 3)))
        cell = Cell(self.fresh("own"), self.element(kind), kind, "", tuple(map(str, shape)), writable=True)
        scope = scope.plus(cells=[cell])
        stores = [line for _ in range(2) for line in self.store(scope, depth, cell)[0]]
        read, scope = self.define(scope, kind, self.make.load(scope, cell), BY_THREAD)
        return [f"{cell.name} = ff.local({cell.element}, {shape})", *stores, *read], scope

    def reduction(self, scope, prefix, level, *others):
        kind = self.rng.choice([kind for kind in self.make.kinds if kind != "bool"])
        operation = self.rng.choice(("min", "max", *(() if kind[0] == "w" else ("sum", "sum", *others))))
        call = f"ff.{prefix}_{operation}({self.term(scope, kind, operation)})"
        return self.define(scope, kind, call, BY_THREAD if operation == "scan" else level)

    def block_operation(self, scope, depth):
        roll, kind = self.rng.random(), self.rng.choice(self.make.kinds)
        if roll < 0.5:
            return self.reduction(scope, "block", UNIFORM, "scan")
        if roll < 0.7:
            source = self.make.index(scope.up_to(UNIFORM), str(self.threads))
            return self.define(
                scope, kind, f"ff.block_broadcast({self.value(scope, kind)}, {source})", UNIFORM
            )
        name, level = self.rng.choice((("reduce", UNIFORM), ("scan", BY_THREAD)))
        operands = self.rng.choice(("({u32}, first_odd)", "(({u32} | 1, {u32}), compose)[1]"))
        return self.define(scope, "u32", f"ff.block_{name}{self.make.fill(operands, scope, 'u32', 1)}", level)

    def subgroup_operation(self, scope, depth):
        roll, kind = self.rng.random(), self.rng.choice(self.make.kinds)
        if roll < 0.4:
            return self.reduction(scope, "subgroup", BY_SUBGROUP)
        if roll < 0.65:
            return self.define(scope, "u32", f"ff.subgroup_ballot({self.value(scope, 'bool')})", BY_SUBGROUP)
        lane = self.make.fill(self.rng.choice(("{i32}", "ff.subgroup_lane() + 1", "3")), scope, "i32", 1)
        return self.define(scope, kind, f"ff.subgroup_shuffle({self.value(scope, kind)}, {lane})", BY_THREAD)

    def exchange(self, scope, depth):
        """Threads write their own elements and then, between two barriers, read each other's."""
        rng, kind, size = self.rng, self.rng.choice(self.make.kinds), self.threads
        flat = [cell for cell in scope.cells if cell.writable and cell.index == "i"]
        if flat and rng.random() < 0.3:
            cell = rng.choice(flat)
            other = f"i - t + ({self.make.index(scope.but(cells=()), str(size))})"
            lines, theirs = self.store(scope, 0, cell)[0], Cell(*cell[:3], other)
            inside = scope.but(
                cells=tuple(each._replace(writable=False, atomic=False) for each in scope.cells)
            )
        else:
            theirs, inside = Cell(self.fresh("shared"), self.element(kind), kind, "", (str(size),)), scope
            self.declarations.append(f"{theirs.name} = ff.shared({theirs.element}, {size})")
            slot = rng.choice(("t", f"{size - 1} - t", f"(t + 3) % {size}"))
            lines = [f"{theirs.name}[{slot}] = {self.value(scope, kind)}"]
            if theirs.element in ("i32", "u32", "f32") and rng.random() < 0.5:
                lines += "ff.barrier()", self.accumulate(scope, theirs, rng.choice(self.operations(kind)))
        read, after = self.define(inside, theirs.kind, self.make.load(scope, theirs), BY_THREAD)
        between = self.block(after.plus(cells=[theirs]).but(exits=()), rng.randint(0, 1), depth - 1)[0]
        return [*lines, "ff.barrier()", *read, *between, "ff.barrier()"], after.but(cells=scope.cells)
