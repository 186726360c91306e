"""Random differentiable kernels, as Python source.

Values are squashed wherever they are stored, so that they stay of moderate size.
"""

import random

THREADS, BLOCKS, COLUMNS = 4, 2, 3
SIZE = THREADS * BLOCKS
_UNARY = (
    "ff.sin({})", "ff.tanh({})", "ff.exp(ff.cos({}))", "ff.atan({})", "ff.abs({})", "(-{})", "ff.erf({})",
    "ff.sqrt(1.5 + ff.sin({}))", "ff.log(2.0 + ff.tanh({}))", "({} ** 2)", "ff.max({}, 0.1)",
    "ff.clamp({}, -0.4, 0.7)", "ff.floor({})", "({} % 0.77)",
)  # fmt: skip
_BINARY = (
    "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2.0 + ff.cos({})))", "ff.min({}, {})",
    "ff.fmax({}, {})", "ff.hypot({}, 1.5 + ff.sin({}))", "ff.pow(1.5 + ff.sin({}), ff.tanh({}))",
)  # fmt: skip
_VARIABLES = ("a", "b", "c")


class _Writer:
    def __init__(self, rng, functions, in_kernel, cooperative=False):
        self.rng, self.functions, self.in_kernel, self.cooperative = rng, functions, in_kernel, cooperative
        self.counters, self.lines, self.names = [], [], 0
        # Most programs leave out the arrays that are read back, whose values may be refused.
        self.scratch = [name for name in ("state", "large", "shared") if in_kernel and rng.random() < 0.3]

    def integer(self, uniform=False):
        own = ("i",) if self.in_kernel and not uniform else ()
        return self.rng.choice([*self.counters, *self.counters, *own, "n", "1", "2"])

    def column(self):
        return self.rng.choice(["0", "1", f"{self.integer()} % {COLUMNS}"])

    def leaf(self):
        choices = [*_VARIABLES, *_VARIABLES, f"small[{self.column()}]"]
        if self.in_kernel:
            choices += "x[i]", f"w[(i + {self.integer()}) % {SIZE}]", f"w[{self.column()}]", "scale"
        if "state" in self.scratch:
            choices.append(f"state[i, {self.column()}]")
        if "large" in self.scratch:
            choices.append(f"large[{self.column()}]")
        return self.rng.choice(choices)

    def value(self, depth=2):
        rng, roll = self.rng, self.rng.random()
        if depth <= 0 or roll < 0.15:
            return self.leaf()
        a, b = self.value(depth - 1), self.value(depth - 1)
        if roll < 0.4:
            return rng.choice(_UNARY).format(a)
        if roll < 0.48:
            return f"({a} if {self.condition()} else {b})"
        if roll < 0.56 and self.functions:
            name = rng.choice(self.functions)
            callee = rng.choice([name, name, f"ff.grad({name})", f"ff.grad({name}, 1)"])
            return f"{callee}({a}, {b}, {self.integer()})"
        return rng.choice(_BINARY).format(a, b)

    def condition(self, uniform=False):
        counting = (
            f"({self.integer(uniform)} + n // 2) % {self.rng.choice((2, 3))} == {self.rng.choice((0, 1))}"
        )
        if uniform:
            return counting
        comparing = f"{self.leaf()} > {self.rng.uniform(-0.5, 0.5):.3f}"
        return self.rng.choice([counting, comparing, comparing, f"({counting} or {comparing})"])

    def emit(self, indent, *lines):
        self.lines += ["    " * indent + line for line in lines]

    def block(self, indent, together, in_loop):
        """`together` is whether all threads of the block get here, and so whether they must stay so."""
        for _ in range(self.rng.randint(1, 3) if indent > 1 else self.rng.randint(2, 6)):
            roll = self.rng.random()
            if roll < 0.17 and indent < 4:
                self.branch(indent, together, in_loop)
            elif roll < 0.34 and indent < 4 and len(self.counters) < 2:
                self.loop(indent, together)
            elif roll < 0.44:
                self.jump(indent, together, in_loop)
            elif roll < 0.6 and together:
                self.cooperate(indent)
            else:
                self.emit(indent, self.simple())

    def simple(self):
        (first, second), column = self.rng.sample(_VARIABLES, 2), self.column()
        value = f"ff.sin({self.value()})"
        places = [first, first, first, f"small[{column}]"]
        places += [
            f"{name}[{'i, ' * (name == 'state')}{column}]" for name in self.scratch if name != "shared"
        ]
        choices = [f"{place} {sign} {value}" for place in places for sign in ("=", "+=")]
        choices += f"{first}, {second} = {second}, {value}", f"{first} = {second}", f"{first} = 0.25"
        if self.in_kernel:
            choices += [f"out[i, {column}] = {value}"] * 3 + [f"ff.atomic_add(sums, {column}, {value})"]
        return self.rng.choice(choices)

    def branch(self, indent, together, in_loop):
        uniform = together and self.rng.random() < 0.5
        self.emit(indent, f"if {self.condition(uniform)}:")
        # A jump under a divergent branch would part the threads of a loop that must keep them together.
        in_loop = in_loop and (uniform or not together)
        self.block(indent + 1, uniform, in_loop)
        if self.rng.random() < 0.5:
            self.emit(indent, "else:")
            self.block(indent + 1, uniform, in_loop)

    def loop(self, indent, together):
        uniform = together and self.rng.random() < 0.6
        self.names += 1
        counter, count = f"k{self.names}", f"({self.integer(uniform)} + {self.rng.randint(0, 4)}) % 6"
        form = self.rng.randrange(5)
        if form < 3:
            self.emit(
                indent, f"for {counter} in range({(count, f'{count}, 0, -1', f'1, {count} * 2, 2')[form]}):"
            )
        else:
            also = f" and {self.leaf()} < 0.9" if form == 4 and not uniform else ""
            self.emit(indent, f"{counter} = 0", f"while {counter} < {count}{also}:", f"    {counter} += 1")
        self.counters.append(counter)
        self.block(indent + 1, uniform, True)
        self.counters.pop()

    def jump(self, indent, together, in_loop):
        jumps = ["break", "continue"] * in_loop
        if not self.in_kernel:
            jumps.append(f"return ff.sin({self.value(1)})")
        elif together or not self.cooperative:
            jumps.append("return")
        line = self.rng.choice(jumps) if jumps else "pass"
        self.emit(indent, f"if {self.condition(together)}:", f"    {line}")

    def cooperate(self, indent):
        target, value = self.rng.choice(_VARIABLES), self.value(1)
        if "shared" in self.scratch and self.rng.random() < 0.6:
            read = f"{target} += shared[(t + {self.integer()}) % {THREADS}]"
            self.emit(indent, f"shared[t] = ff.sin({value})", "ff.barrier()", read, "ff.barrier()")
            return
        call = self.rng.choice(
            [
                "sum({})",
                "max({})",
                "min({})",
                "scan({})",
                f"broadcast({{}}, {self.integer(True)} % {THREADS})",
            ]
        )
        self.emit(indent, f"{target} = ff.block_{call.format(value)}", f"{target} = ff.sin({target})")


def program(seed):
    """The source of a module whose kernel is called `kernel`, and whether its threads cooperate."""
    rng, lines, functions = random.Random(seed), [], []
    for number in range(rng.choice((0, 1, 1, 2))):
        writer = _Writer(rng, functions[:] if rng.random() < 0.3 else [], in_kernel=False)
        writer.emit(0, "@ff.func", f"def f{number}(a: f64, b: f64, n: i32) -> f64:")
        writer.emit(1, "c = ff.sin(a * b)", f"small = ff.local(f64, {COLUMNS})")
        writer.block(1, False, False)
        lines += *writer.lines, f"    return ff.sin({writer.value()})"
        functions.append(f"f{number}")
    cooperative = rng.random() < 0.35
    writer = _Writer(rng, functions, True, cooperative)
    arrays = ", ".join(f"{name}: Array[f64]" for name in ("x", "w", "state", "out", "sums"))
    writer.emit(0, f"@ff.kernel(block={THREADS})", f"def kernel({arrays}, scale: f64, n: i32):")
    writer.emit(1, "i = ff.global_id()", "a, b, c = x[i], w[i], scale")
    writer.emit(1, f"small, large = ff.local(f64, {COLUMNS}), ff.local(f64, 40)")
    if cooperative:
        writer.emit(1, "t = ff.thread_id()", f"shared = ff.shared(f64, {THREADS})")
    # So that `state` is written even where a constant condition makes the kernel return early.
    writer.emit(1, "if n == 4:", "    state[i, 2] += b")
    writer.block(1, cooperative, False)
    writer.emit(1, "out[i, 2] = a * b + c", "state[i, 2] += a", f"ff.atomic_add(sums, 0, {writer.value()})")
    return "\n".join([*lines, *writer.lines, ""]), cooperative
