"""Seeded random programs. Valid ones must do what Python does, and nonsense must be a CompileError."""

# ruff: noqa: SIM905

import enum
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
from conformance import check_like_python, load_module

import fourfold as ff
from fourfold.dsl.frontend.kernel import compile_kernel


class Programs:
    """Functions of two i32 that always end, and never overflow. Those with two results are inlined."""

    def __init__(self, seed):
        self.rng, self.helpers, self.loops = random.Random(seed), [], 0

    def expression(self, depth=2):
        if not depth or self.rng.random() < 0.2:
            return self.rng.choice(["a", "b", "c", "d", "t[0]", "t[1]", "0", "1", "-3", "7"])
        forms = [
            *(
                "{0} + {1}",
                "{0} - {1}",
                "{0} * {1} % 97",
                "{0} // ({1} | 1)",
                "{0} % -5",
                "{0} & {1}",
                "-{0}",
            ),
            *("{0} >> 1", "min({0}, {1})", "{0} < {1}", "{0} <= {1} != {2}", "not {0}", "{0} and {1}"),
            *("{0} or {1}", "{0} if {1} else {2}", "{0} in ({1}, 1)", "({0}, {1})[{2} & 1]", *self.helpers),
        ]
        return f"({self.rng.choice(forms).format(*(self.expression(depth - 1) for _ in range(3)))})"

    def block(self, depth, result, in_loop=False):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            lines += self.statement(depth, result, in_loop)
        if self.rng.random() < 0.3:
            leave = "return " + result.format(self.expression(), self.expression())
            lines.append(self.rng.choice([leave, *("break", "continue") * in_loop]))
        return ["    " + line for line in lines]

    def statement(self, depth, result, in_loop):
        name, other = self.rng.sample("abcd", 2)
        value = f"{self.expression()} % 101"
        kind = self.rng.randrange(9 if depth else 4)
        if kind < 4:
            swap, pair = f"{name}, {other} = {other}, {value}", f"t = t[1], {value}"
            return [(f"{name} = {value}", f"{name} = {self.rng.randint(-2, 5)}", swap, pair)[kind]]
        if kind < 7:
            lines = [f"if {self.expression()}:", *self.block(depth - 1, result, in_loop)]
            return lines if kind < 6 else [*lines, "else:", *self.block(depth - 1, result, in_loop)]
        self.loops += 1
        fuel = f"fuel{self.loops}"
        head = self.rng.choice(
            [
                [f"for {name} in range({value} % 4):"],
                [f"for {name} in ff.unroll(range(2)):"],
                [f"{fuel} = 3", f"while {fuel} and {self.expression()}:", f"    {fuel} -= 1"],
                [f"{fuel} = 0", "while True:", f"    {fuel} += 1", f"    if {fuel} > 2: break"],
            ]
        )
        return [*head, *self.block(depth - 1, result, True)]

    def function(self, name, result, depth):
        lines = ["@ff.func", f"def {name}(a, b):", "    c, d, t = 1, 0, (2, 3)"]
        for _ in range(3):
            lines += ["    " + line for line in self.statement(depth, result, False)]
        return "\n".join([*lines, "    return " + result.format("a + 2 * b + t[0]", "c - 3 * d + t[1]"), ""])

    def module(self, count):
        helpers = [
            self.function("pure", "({0} + {1}) % 101", 1),
            self.function("pair", "{0} % 101, {1} % 101", 2),
        ]
        self.helpers = ["pure({0} + 0, {1} + 0)", "sum(pair({0} + 0, {1} + 0))"]
        return "\n".join([*helpers, *(self.function(f"f{n}", "{0} + {1}", 2) for n in range(count))])


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_do_what_python_does(device, tmp_path, seed):
    module = load_module(tmp_path / "programs.py", Programs(seed).module(4))
    check_like_python([getattr(module, f"f{n}") for n in range(4)])


class Point(NamedTuple):
    x: ff.f32
    y: ff.i32


@ff.func
def identity(value=None):
    return value


@ff.func
def either(a, b):
    if ff.global_id():
        return a
    return b


OUTSIDE = {
    **{"math": math, "Point": Point, "identity": identity, "either": either, "table": np.arange(3)},
    **{
        "listed": [1, [2]],
        "mapping": {"a": 1},
        "Colour": enum.IntEnum("Colour", "RED"),
        "origin": Point(0, 1),
    },
}
ATOMS = """
    i i i x[i] x[i] n[i] u[i] v p t x n u raw local 0 1 -1 2 0.5 -0.0 1e300 2**31 2**70 10**400 math.nan
    True None 'a' b'' 1j ... () (1,2) (x,i) ((),) (i>0) ff.i64(i) ff.f64(i) round(x[i]) (1if(i)else(2))
    (.5if(n[i])else(2**40)) f32 ff.u8 ff.f16 ff.u64 bool ff.vec2 Point ValueError identity either max ff.exp
    ff.barrier math table listed mapping Colour.RED origin x.shape x.dtype p._replace type(t) Array
""".split()
CALLEES = """
    abs all any bool divmod float int len max min pow print round sum type range math.floor math.log
    math.pow math.hypot f32 ff.u8 ff.bf16 ff.u64 ff.vec2 ff.vector Point identity either p._replace type(t)
    type(v) ff.dot ff.normalize ff.clamp ff.sign ff.floor ff.sqrt ff.clz ff.mulhi ff.dot4_i8 ff.isnan
    ff.bitcast ff.load ff.local ff.shared ff.fail ff.global_id ff.block_size ff.block_sum ff.block_scan
    ff.block_reduce ff.block_broadcast ff.subgroup_shuffle ff.subgroup_ballot ff.atomic_add
    ff.atomic_compare_exchange ff.unroll
""".split()
OPERATORS = [*"+ - * / // % ** << >> & | ^ == != < is in and or".split(), "if i else", "if n[i] else"]
STATEMENTS = [
    *(
        "y = {0}",
        "x[i] = {0}",
        "u[i] += {0}",
        "raw[{0}] = {1}",
        "v.x = {0}",
        "{0}[{1}] = {2}",
        "{0}.x += {1}",
    ),
    *("a, b = {0}", "y: {0} = {1}", "assert {0}, {1}", "return {0}", "while {0}: t = {1}", "local[0] = {0}"),
    *("for y in {0}: z = y + {1}", "for y in range({0}, {1}): pass", "for y in ff.unroll({0}): pass"),
    *("y = {0}\n    if i: y = {1}\n    z = y * {2}", "y = 0\n    while i: y = identity(y) + {0}"),
]
NONSENSE = """\
@ff.kernel
def k(x: Array[f32], n: Array[i32], u: Array[ff.u32], raw: Array[ff.u8], v: ff.vec2, p: Point):
    i, t, local = ff.global_id(), (1, x[0]), ff.local(Point, 2)
    {}
"""


def nonsense(rng, depth):
    if not depth:
        return f"({rng.choice(ATOMS)})"
    a, b, c = (nonsense(rng, rng.randrange(depth)) for _ in range(3))
    call = f"{rng.choice(CALLEES)}({', '.join([a, b, c][: rng.choice([0, 1, 1, 1, 2, 2, 2, 3])])})"
    others = [
        f"(-{a})",
        f"(~{a})",
        f"(not {a})",
        f"{a}[{b}]",
        f"{a}[{b}:{c}]",
        f"{a}.x",
        f"(*{a}, {b})",
        f"{a}({b})",
    ]
    return rng.choice([call, call, f"({a} {rng.choice(OPERATORS)} {b})", rng.choice(others)])


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_nonsense_is_a_compile_error_and_nothing_else(tmp_path):
    rng, accepted = random.Random(0), 0
    for number in range(1000):
        statement = rng.choice(STATEMENTS).format(*(nonsense(rng, rng.randrange(3)) for _ in range(3)))
        kernel = load_module(tmp_path / f"k{number}.py", NONSENSE.format(statement), **OUTSIDE).k
        try:
            compile_kernel(kernel.definition)
            accepted += 1
        except ff.CompileError as error:
            assert error.span.line, statement
    assert accepted > 50
