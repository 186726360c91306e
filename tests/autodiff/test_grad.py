"""`ff.grad` and the derivative rules, against PyTorch's autograd in f64."""

import itertools
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch

import fourfold as ff
from fourfold import Array, Const, f32, f64
from fourfold.dsl import ir
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.ops import OPS
from fourfold.dsl.traverse import expressions
from fourfold.dsl.types import F32

_IN_TORCH = {
    "min": torch.minimum,
    "max": torch.maximum,
    "mod": torch.remainder,
    "floordiv": lambda a, b: (a / b).floor(),
    "fma": lambda a, b, c: a * b + c,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
}


@ff.func
def apply(name: Const[str], function, a, b, c):
    if name == "add":
        return a + b
    if name == "sub":
        return a - b
    if name == "mul":
        return a * b
    if name == "div":
        return a / b
    if name == "mod":
        return a % b
    if name == "floordiv":
        return a // b
    if name == "neg":
        return -a
    if OPS[name].arity == 1:
        return function(a)
    return function(a, b) if OPS[name].arity == 2 else function(a, b, c)


@ff.func
def apply_in_loop(name: Const[str], function, a, b, c, passes):
    for _ in range(passes):
        a = apply(name, function, a, b, c)
    return a


@ff.kernel
def all_slopes(x: Array[f64], out: Array[f64], NAME: Const[str], FUNCTION: Const):
    i = ff.global_id()
    a, b, c = x[0, i], x[1, i], x[2, i]
    out[0, 0, i], out[0, 1, i], out[0, 2, i] = ff.grad(apply, (2, 3, 4))(NAME, FUNCTION, a, b, c)
    # A loop takes the other mode.
    out[1, 0, i], out[1, 1, i], out[1, 2, i] = ff.grad(apply_in_loop, (2, 3, 4))(NAME, FUNCTION, a, b, c, 1)


_FLOAT_OPS = [
    name
    for name, info in OPS.items()
    if info.accepts(F32) and info.result is None and name != "select" and "cast" not in name
]


@pytest.mark.parametrize("name", _FLOAT_OPS)
def test_every_float_operation_at_kinks_and_between(name):
    points = np.array(list(itertools.product([-2.5, -1.0, -0.3, 0.0, 0.3, 1.0, 1.7, 2.0], repeat=3))).T
    x = torch.tensor(points, requires_grad=True)
    value = (_IN_TORCH.get(name) or getattr(torch, name))(*x[: OPS[name].arity])
    expected = torch.autograd.grad(value.sum(), x)[0].numpy()
    found = np.zeros((2, *points.shape))
    with ff.device("interpreter"):
        all_slopes(points, found, name, getattr(ff, name, None), threads=points.shape[1])
    smooth = np.isfinite(value.detach().numpy()) & np.isfinite(expected).all(0)
    assert smooth.sum() >= 128
    for mode in found:
        np.testing.assert_allclose(mode[:, smooth], expected[:, smooth], rtol=1e-12, atol=1e-15)


@ff.func
def silu(x: f32) -> f32:
    return x / (1.0 + ff.exp(-x))


@ff.func
def power(x, n):
    result = 1.0
    while n > 0:
        result *= x
        n -= 1
    return result


@ff.func
def root_of_positive(x):
    return ff.sqrt(max(x, 0.0)) + (ff.log(x) if x > 0.0 else 0.0)


@ff.func
def quantise(x):
    return ff.round(x * 4.0) / 4.0


@quantise.derivative
def straight_through(x):
    return 1.0 if abs(x) < 1.0 else 0.0


@ff.kernel
def slopes(x: Array[f32], out: Array[f32]):
    i = ff.global_id()
    out[0, i] = ff.grad(silu)(x[i])
    out[1, i] = ff.grad(ff.grad(silu))(x[i])
    out[2, i] = ff.grad(ff.grad(power))(x[i], i % 6)
    out[3, i] = ff.grad(root_of_positive)(x[i])
    out[4, i] = ff.grad(quantise)(x[i]) + quantise(x[i])


def test_derivatives_in_a_kernel(device):
    x, found = np.random.default_rng(0).normal(size=50).astype(np.float32), np.zeros((5, 50), np.float32)
    slopes(x, found, threads=50)
    x, n = x.astype(np.float64), np.arange(50) % 6
    s = 1 / (1 + np.exp(-x))
    expected = [
        s + x * s * (1 - s),
        s * (1 - s) * (2 + x * (1 - 2 * s)),
        n * (n - 1) * x ** (n - 2),
        np.where(x > 0, 0.5 / np.sqrt(abs(x)) + 1 / x, 0),
        (abs(x) < 1) + np.round(x * 4) / 4,
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


class Spring(NamedTuple):
    stiffness: f32
    rest: f32


@ff.func
def energy(end: ff.vec2, spring: Spring, scale=0.5):
    return scale * spring.stiffness * (ff.length(end) - spring.rest) ** 2


def test_on_the_host():
    assert ff.grad(power)(1.1, 3) == pytest.approx(3 * 1.1**2, rel=1e-15)
    assert ff.grad(ff.grad(ff.grad(power)))(2, n=5) == 240
    assert pickle.loads(pickle.dumps(ff.grad(silu)))(0.0) == 0.5
    along_end, along_spring = ff.grad(energy, (0, 1))(ff.vec2(3, 4), Spring(2.0, 1.0))
    assert (along_end.x, along_end.y) == pytest.approx((4.8, 6.4))
    assert along_spring == Spring(8, -8)


@ff.func
def uses_old_values(x, passes):
    factor, total, order = 2.0, 0.0, ff.local(ff.i32, 3)
    for _ in range(passes):
        term = x * factor
        factor += 1.0
        order[order[0]] = 2
        total += term * (1 + order[2])
    return total


def test_a_slope_keeps_a_value_that_is_overwritten():
    assert ff.grad(uses_old_values)(1.0, 2) == 2 * 1 + 3 * 3


def test_a_rule_may_call_its_function_and_may_come_late():
    @ff.func
    def coarse_exp(x, unused):
        return ff.floor(ff.exp(x))

    @ff.kernel
    def use(x: Array[f32], out: Array[f32]):
        out[0] = 3.0 * coarse_exp(x[0], 1)

    def gradient():
        x, dx = np.full(1, 2, np.float32), np.zeros(1, np.float32)
        use.backward(x, x.copy(), grads={"x": dx, "out": np.ones_like(x)}, threads=1)
        return dx[0]

    with ff.device("interpreter"):
        assert gradient() == 0

        @coarse_exp.derivative
        def _(x, unused):
            return coarse_exp(x, unused), None

        assert gradient() == 3 * math.floor(math.exp(2))
    assert ff.grad(ff.grad(ff.grad(coarse_exp)))(2.0, 0) == math.floor(math.exp(2))


def test_derived_code_is_lean():
    @ff.func
    def gate(a, b):
        return silu(a) * b + 2.0 * a + f32(ff.f16(b))

    @ff.kernel
    def both(a: Array[f32], b: Array[f32]):
        a[0], b[0] = ff.grad(gate, (0, 1))(a[0], b[0])

    nodes = [
        node for node in expressions(compile_kernel(both.definition).kernel.body) if isinstance(node, ir.Op)
    ]
    assert [node.op for node in nodes].count("exp") == 1
    factors = [arg for node in nodes if node.op == "mul" for arg in node.args]
    assert not any(isinstance(factor, ir.Literal) and factor.value in (0, 1) for factor in factors)
    assert ff.grad(gate, 1)(0.0, 0.3) == 1


@ff.func
def halve_bits(x: f32) -> f32:
    return ff.bitcast(ff.bitcast(x, ff.i32) - (1 << 23), f32)


@ff.func
def pair(x):
    return x, x


@ff.func
def through_table(x):
    table = ff.local(f32, 100)
    table[3] = x
    return table[3]


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (halve_bits, "through the bits of a float", "ff.bitcast"),
        (pair, "returns one float, but pair.. gives a tuple of 2", "def pair"),
        (through_table, "can't follow a derivative through this array", "table[3] = x"),
    ],
)
def test_what_has_no_derivative_is_refused(function, message, line):
    with pytest.raises(ff.CompileError, match=message) as caught:
        ff.grad(function)(1.0)
    assert line in caught.value.span.text


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"decorated with @ff\.func"):
        ff.grad(math.sin)
    with pytest.raises(ValueError, match="argnum=2 is out of range"):
        ff.grad(power, 2)
    with pytest.raises(ff.CompileError, match="needs a float for 'n', not i32"):
        ff.grad(power, 1)(1.0, np.int32(2))
    with pytest.raises(TypeError, match="must take the arguments"):
        silu.derivative(power)
