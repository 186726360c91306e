"""Seeded random expressions and programs, with the interpreter as the judge."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from pass_harness import check_passes, parse, random_view

from fourfold.dsl import ir, ops
from fourfold.dsl.analysis.values import Values
from fourfold.dsl.build import literal
from fourfold.dsl.passes.rules import RULES
from fourfold.dsl.passes.simplify import simplify
from fourfold.dsl.traverse import subexpressions
from fourfold.dsl.types import BOOL, F32, I32, I64, U32, U64
from fourfold.runtime.interpreter.batch import Batch
from fourfold.runtime.interpreter.machine import Machine

INTEGERS = (I32, U32, I64, U64)
INPUTS = {type: [ir.Var(f"{name}_{type}", type) for name in "xy"] for type in (*INTEGERS, F32, BOOL)}
KERNEL = ir.Kernel("k", tuple(ir.ScalarParam(v, v.name) for pair in INPUTS.values() for v in pair), ())
THREADS = 256
EDGES = (0, 0, 1, 1, 2, 3, 4, 7, 8, 15, 31, 32, 63, 64, 255, -1, -2, -8, 2**31 - 1, 2**31, 2**63 - 1, 2**63)
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 3e9, np.inf, -np.inf, np.nan)
OPERATIONS = {
    "integer": "add sub mul floordiv mod min max bitand bitand bitor bitxor shl shr neg abs invert clamp",
    "float": "add sub mul floordiv mod min max neg abs clamp",
    "bool": "and or not bitand bitor bitxor",
}
EXACT = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs}


def random_expression(rng, type, depth):
    def child(of=type):
        return random_expression(rng, of, depth - rng.choice((1, 1, 2)))

    if depth <= 0:
        if rng.random() < 0.45:
            return literal(rng.choice(FLOATS if type is F32 else (0, 1) if type is BOOL else EDGES), type)
        var = rng.choice(INPUTS[type])
        if type.is_integer and rng.random() < 0.5:
            return ir.Op("bitand", (var, literal(rng.choice((3, 12, 31, 255)), type)), type)
        return var
    kind = rng.random()
    if kind < 0.08:
        return ir.Op("select", (child(BOOL), child(), child()), type)
    if kind < 0.2:
        source = rng.choice(list(INPUTS))
        same_size = BOOL not in (source, type) and source.size == type.size
        name = "bitcast" if same_size and rng.random() < 0.5 else "cast"
        return ir.Op(name, (ir.Op(name, (child(),), source) if kind < 0.14 else child(source),), type)
    if kind < 0.23 and type is I32:
        return ir.Op(rng.choice(("popcount", "clz", "ctz")), (child(rng.choice(INTEGERS)),), I32)
    if kind < 0.3 and type.is_integer:
        shifted = child()
        for _ in range(2):
            shifted = ir.Op(rng.choice(("add", "sub")), (shifted, literal(rng.choice(EDGES), type)), type)
        return shifted
    if type is BOOL and kind < 0.7:
        compared = rng.choice((*INTEGERS, F32))
        return ir.Op(
            rng.choice(("lt", "le", "eq", "ne", "ge", "gt")), (child(compared), child(compared)), BOOL
        )
    name = rng.choice(OPERATIONS["integer" if type.is_integer else type.kind].split())
    return ir.Op(name, tuple(child() for _ in range(ops.OPS[name].arity)), type)


class Judge(Machine):
    """Notes the threads that overflow, which is a fault, or that break the promise of an operation."""

    def __init__(self):
        super().__init__(KERNEL, Batch(KERNEL, (THREADS,), 0, THREADS), {}, print)
        rng = np.random.default_rng(0)
        for var in KERNEL.scalars:
            pool = FLOATS if var.type is F32 else [var.type.wrap(v) for v in (*EDGES, *range(-9, 40))]
            self._frame.variables[var.name] = rng.choice(np.array(pool, var.type.dtype), THREADS)

    def judge(self, expr):
        """The values, and the threads for which they are defined."""
        self.defined = np.ones(THREADS, bool)
        with np.errstate(all="ignore"):
            return np.broadcast_to(self.evaluate(expr, None), THREADS), self.defined

    def operate(self, node, operands, mask):
        result, fine = super().operate(node, operands, mask), True
        if node.type.is_signed and node.op in EXACT:
            fine = EXACT[node.op](*(np.atleast_1d(x).astype(object) for x in operands)) == np.atleast_1d(
                result
            )
        elif node.type.is_signed and node.op == "floordiv":
            fine = (operands[0] != node.type.bounds[0]) | (operands[1] != -1)
        elif node.op in ("quot", "rem"):
            fine = (operands[0] >= 0) & (operands[1] > 0)
        elif node.op in ("shl_in_range", "shr_in_range"):
            fine = (operands[1] >= 0) & (operands[1] < node.type.bits)
        self.defined &= fine if mask is None else fine | ~mask
        return result

    def assert_equivalent(self, before, after, by):
        (wanted, defined), (got, still_defined) = self.judge(before), self.judge(after)
        same = got == wanted
        if before.type is F32:
            same = (got.view(np.uint32) == wanted.view(np.uint32)) | (np.isnan(got) & np.isnan(wanted))
        assert after.type is before.type
        assert (same & still_defined)[defined].all(), f"{by} turns {before} into {after}"


def random_expressions(seed, count):
    rng = random.Random(seed)
    return [random_expression(rng, rng.choice((I32, *INPUTS)), rng.randint(1, 4)) for _ in range(count)]


def shifted_sums():
    """(x * factor + extra) >> 2, which random expressions seldom are."""
    for type, factor, extra in itertools.product(INTEGERS, (1, 2, 4, 12, 16), (-1, 1, 2, 3, 4)):
        product = ir.Op("mul", (INPUTS[type][0], literal(factor, type)), type)
        total = ir.Op("add", (product, literal(extra, type)), type)
        yield ir.Op("shr_in_range", (total, literal(2, type)), type)


def test_every_rule_keeps_values():
    judge, values, fired = Judge(), Values.of(KERNEL), Counter()
    for node in dict.fromkeys(subexpressions(*random_expressions(1, 2500), *shifted_sums())):
        for rule in RULES.get(getattr(node, "op", ""), ()):
            if (better := rule(node, values)) is not None:
                fired[rule] += 1
                judge.assert_equivalent(node, better, rule.__name__)
    assert [rule.__name__ for rules in RULES.values() for rule in rules if fired[rule] < 10] == []


def test_rules_keep_values_together():
    judge = Judge()
    for expr in random_expressions(2, 1500):
        kernel = ir.Kernel("k", KERNEL.params, (ir.Print(("", ""), (expr,)),))
        judge.assert_equivalent(expr, simplify(kernel).body[0].values[0], "simplify")


def test_ranges_hold():
    judge, values = Judge(), Values.of(KERNEL)
    for node in dict.fromkeys(subexpressions(*random_expressions(3, 1500))):
        if node.type.is_integer:
            known, (results, defined) = values.range(node), judge.judge(node)
            for value in set(results[defined].tolist()):
                assert known.low <= value <= known.high and value % known.multiple == 0, (node, known)


def test_loop_counter_ranges_hold():
    rng = random.Random(4)
    for _ in range(300):
        choices = [(rng.randint(-9, 9), rng.randint(-9, 9)) for _ in range(3)]
        bounds = [ir.Op("select", (INPUTS[BOOL][0], *map(literal, pair)), I32) for pair in choices]
        counter = ir.Var("i", I32)
        known = Values.of(KERNEL, (ir.For(counter, *bounds, ()),), KERNEL.scalars).range(counter)
        for start, stop, step in zip(*choices, strict=True):
            for value in range(start, stop, step) if step else ():
                assert known.low <= value <= known.high and value % known.multiple == 0, (choices, known)


class Program:
    """Writes race-free .ffir: a thread touches `a` and `c` only `at` its own place. Values stay small."""

    def __init__(self, seed, at, loops):
        self.rng, self.at, self.loops, self.counters, self.count = random.Random(seed), at, loops, [], 0

    def value(self, depth=2):
        pick, at = self.rng.choice, self.at
        if depth and self.rng.random() < 0.6:
            return (
                f"({self.value(depth - 1)} {pick(('+', '-', '^', '&', '%', '//'))} {self.value(depth - 1)})"
            )
        loads = f"a[{at}]", f"b[{at}]", f"b[{at} + {pick((1, 4, 16))}]", f"c[{at}]"
        return pick((*loads, "u", "v", "u", "v", "n", at, "1", "4", *self.counters))

    def condition(self):
        compared = f"{self.value(1)} {self.rng.choice(('<', '>=', '=='))} {self.value(1)}"
        return self.rng.choice(
            (compared, compared, f"{self.at} < n", f"{self.at} >= n or {compared}", "1 < 2")
        )

    def block(self, depth, jumps):
        return "\n".join(self.statement(depth, jumps) for _ in range(self.rng.randint(1, 3)))

    def statement(self, depth, jumps):
        kind, pick = self.rng.random(), self.rng.choice
        if kind < 0.3 and depth:
            otherwise = f" else {{\n{self.block(depth - 1, jumps)}\n}}" if kind < 0.12 else ""
            return f"if {self.condition()} {{\n{self.block(depth - 1, jumps)}\n}}{otherwise}"
        if kind < 0.37 and jumps:
            return f"if {self.condition()} {{\n{pick(jumps)}\n}}"
        if kind < 0.55 and depth and self.loops:
            self.count += 1
            bounds = pick(
                ("unroll(0, 3, 1)", "range(0, 1, 1)", "range(3, 0, -2)", f"range(0, {self.value(1)} & 3, 1)")
            )
            self.counters.append(f"j{self.count}")
            body = self.block(depth - 1, ("break", "continue", *jumps))
            return f"for {self.counters.pop()} in {bounds} {{\n{body}\n}}"
        target = pick(("u", "v", "u", "v", f"a[{self.at}]", f"c[{self.at}]"))
        return f"{target} = {pick((self.value(0), f'({self.value()} & 1023)'))}"


def check_program(seed, header, body, grid):
    rng = np.random.default_rng(seed)
    kernel = parse(f"kernel k(a: i32[?], b: i32[?], c: u8[?], out: i32[?], n: i32) {header} {{\n{body}\n}}")
    views = [random_view(rng, dtype, (61,)) for dtype in (np.int32, np.int32, np.uint8, np.int32)]
    check_passes(kernel, views, [int(rng.integers(20, 45))], grid)


@pytest.mark.parametrize("seed", range(60))
def test_random_independent_threads(seed):
    program = Program(seed, "i", loops=seed % 2)
    middle = "\n".join(program.block(2, ("return",)) for _ in range(2))
    check_program(seed, "", f"i = global_id()\nu = 3\nv = i\n{middle}\na[i] = a[i] + u - v", (43,))


@pytest.mark.parametrize("seed", range(30))
def test_random_shared_loops(seed):
    lines = ["acc = thread_id()"]
    for number in range(2):
        program = Program(2 * seed + number, f"col{number}", loops=False)
        body = f"u = b[{program.at}]\nv = 1\n{program.block(1, ())}\nacc = acc + u - v"
        lines.append(f"for {program.at} in range(thread_id(), n, 4) {{\n{body}\n}}")
    lines.append("total = block_sum(acc)\nout[thread_id()] = total")
    check_program(seed, "cooperative block=4", "\n".join(lines), (1,))
