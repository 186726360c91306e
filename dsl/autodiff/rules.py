"""The derivative of every float operation. At a kink it is PyTorch's.

A rule takes a factor `g`, the result `y` and the operands, and gives `g` times the slope along each
operand. As all are scalars, `g` may be an operand's tangent or the result's adjoint.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import ir
from ..build import cast, hint_of, literal, op

# A custom rule reaches the IR as calls to two functions that return their first argument.
# `DETACHED(y)` has no derivative, and `WITH_SLOPE(y, x, slope)` adds `slope` along `x` to that of `y`.
DETACHED, WITH_SLOPE = "~detached", "~with_slope"
# Piecewise constant.
FLAT = frozenset(("floor", "ceil", "trunc", "round", "sign", "floordiv", DETACHED))
# Their slope is exactly zero along an operand that they don't pick.
PICKING = frozenset(("select", "min", "max", "fmin", "fmax", "clamp"))
# Their slope is infinite at an edge of their domain.
STEEP = frozenset(("sqrt", "rsqrt", "cbrt", "pow", "log", "log2", "log10", "asin", "acos", "acosh", "hypot"))


def _is(expr: ir.Expr, number: float) -> bool:
    return isinstance(expr, ir.Literal) and expr.value == number


def _negated(expr: ir.Expr) -> ir.Expr | None:
    return expr.args[0] if isinstance(expr, ir.Op) and expr.op == "neg" else None


def add(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if _is(a, 0) or _is(b, 0):
        return b if _is(a, 0) else a
    return op("sub", a, opposite) if (opposite := _negated(b)) else op("add", a, b)


@dataclass(frozen=True)
class _Term:
    """An expression with operators, which leave out factors of one and terms of zero."""

    expr: ir.Expr

    def _lift(self, other: _Term | float) -> ir.Expr:
        return other.expr if isinstance(other, _Term) else literal(other, self.expr.type)

    def __add__(self, other: _Term | float) -> _Term:
        return _Term(add(self.expr, self._lift(other)))

    def __sub__(self, other: _Term | float) -> _Term:
        return self + -_Term(self._lift(other))

    def __rsub__(self, other: float) -> _Term:
        return _Term(self._lift(other)) - self

    def __neg__(self) -> _Term:
        return _Term(_negated(self.expr) or op("neg", self.expr))

    def __mul__(self, other: _Term | float) -> _Term:
        a, b = self.expr, self._lift(other)
        for factor, rest in ((a, b), (b, a)):
            if _is(factor, 0):
                return _Term(factor)
            if _is(factor, 1) or _is(factor, -1):
                return _Term(rest) if _is(factor, 1) else -_Term(rest)
        return _Term(op("mul", a, b))

    def __truediv__(self, other: _Term | float) -> _Term:
        divisor = self._lift(other)
        return self if _is(divisor, 1) else _Term(op("div", self.expr, divisor))


def _f(name: str, *args: _Term | float) -> _Term:
    return _Term(op(name, *(arg.expr if isinstance(arg, _Term) else arg for arg in args)))


def _where(condition: _Term, then: _Term | float, otherwise: _Term | float) -> _Term:
    chosen = _f("select", condition, then, otherwise).expr
    if isinstance(chosen, ir.Op) and isinstance(condition.expr, ir.Literal):
        return _Term(chosen.args[1 if condition.expr.value else 2])
    return _Term(chosen)


def _extreme(loses: str) -> Callable[..., tuple[_Term, ...]]:
    """A tie shares the derivative."""

    def share(g: _Term, own: _Term, other: _Term) -> _Term:
        return _where(_f(loses, own, other), 0, _where(_f("eq", own, other), g * 0.5, g))

    return lambda g, y, a, b: (share(g, a, b), share(g, b, a))


def _number_extreme(wins: str) -> Callable[..., tuple[_Term, ...]]:
    """A tie goes to the first operand."""

    def rule(g: _Term, y: _Term, a: _Term, b: _Term) -> tuple[_Term, ...]:
        first = _f("or", _f(wins, a, b), _f("isnan", b))
        return _where(first, g, 0), _where(first, 0, g)

    return rule


def _clamp(g: _Term, y: _Term, x: _Term, low: _Term, high: _Term) -> tuple[_Term, ...]:
    return (
        _where(_f("and", _f("ge", x, low), _f("le", x, high)), g, 0),
        _where(_f("and", _f("lt", x, low), _f("lt", low, high)), g, 0),
        _where(_f("or", _f("gt", x, high), _f("lt", high, low)), g, 0),
    )


def _power(g: _Term, y: _Term, base: _Term, exponent: _Term) -> tuple[_Term, ...]:
    less = exponent - 1
    lower = base if _is(less.expr, 1) else base * base if _is(less.expr, 2) else _f("pow", base, less)
    vanishes = _f("eq", base, 0)
    if not _is(vanishes.expr, False):
        vanishes = _f("and", vanishes, _f("ge", exponent, 0))
    return (
        _where(_f("eq", exponent, 0), 0, g * exponent * lower),
        _where(vanishes, 0, g * y * _f("log", base)),
    )


def _angle(g: _Term, y: _Term, a: _Term, b: _Term) -> tuple[_Term, ...]:
    square = a * a + b * b
    scaled = _where(_f("eq", square, 0), 0, g / square)
    return scaled * b, -(scaled * a)


_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

# None stands for an operand that the result has no slope along.
_RULES: dict[str, Callable[..., _Term | tuple[_Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "mod": lambda g, y, a, b: (g, -(g * _f("floordiv", a, b))),
    "fmod": lambda g, y, a, b: (g, -(g * _f("round", (a - y) / b))),
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: g * _f("sign", x),
    "copysign": lambda g, y, a, b: (g * (_f("sign", a) * _f("sign", y)), None),
    "min": _extreme("gt"),
    "max": _extreme("lt"),
    "fmin": _number_extreme("le"),
    "fmax": _number_extreme("ge"),
    "clamp": _clamp,
    "select": lambda g, y, test, a, b: (None, _where(test, g, 0), _where(test, 0, g)),
    "pow": _power,
    "atan2": _angle,
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "sqrt": lambda g, y, x: g * 0.5 / y,
    "rsqrt": lambda g, y, x: g * -0.5 * (y * y * y),
    "cbrt": lambda g, y, x: g / (y * y * 3),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * _LN2 * y,
    "expm1": lambda g, y, x: g * (y + 1),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * _LN2),
    "log10": lambda g, y, x: g / (x * _LN10),
    "log1p": lambda g, y, x: g / (x + 1),
    "sin": lambda g, y, x: g * _f("cos", x),
    "cos": lambda g, y, x: -(g * _f("sin", x)),
    "tan": lambda g, y, x: g * (y * y + 1),
    "asin": lambda g, y, x: g * _f("rsqrt", (1 - x) * (x + 1)),
    "acos": lambda g, y, x: -(g * _f("rsqrt", (1 - x) * (x + 1))),
    "atan": lambda g, y, x: g / (x * x + 1),
    "sinh": lambda g, y, x: g * _f("cosh", x),
    "cosh": lambda g, y, x: g * _f("sinh", x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "asinh": lambda g, y, x: g / _f("hypot", x, 1),
    "acosh": lambda g, y, x: g * _f("rsqrt", x - 1) * _f("rsqrt", x + 1),
    "atanh": lambda g, y, x: g / ((1 - x) * (x + 1)),
    "erf": lambda g, y, x: g * _ERF_SLOPE * _f("exp", -(x * x)),
    "erfc": lambda g, y, x: g * -_ERF_SLOPE * _f("exp", -(x * x)),
    WITH_SLOPE: lambda g, y, value, x, slope: (g, g * slope, None),
}


def name_of(step: ir.Expr) -> str:
    return step.op if isinstance(step, ir.Op) else hint_of(step.function) if isinstance(step, ir.Call) else ""


def rounded_operand(expr: ir.Expr) -> ir.Expr | None:
    """The `x` of `f16(x)` or `bf16(x)`. The derivative passes through the rounding."""
    if isinstance(expr, ir.Op) and expr.op.startswith("decode_"):
        inner = expr.args[0]
        if isinstance(inner, ir.Op) and inner.op == expr.op.replace("decode", "encode"):
            return inner.args[0]
    return None


def sloped_operands(step: ir.Expr) -> dict[int, ir.Expr]:
    """The operands, by position, that a float step has a slope along."""
    if isinstance(step, ir.Var):
        return {0: step}
    if (operand := rounded_operand(step)) is not None:
        return {0: operand}
    name = name_of(step)
    if name in FLAT or not isinstance(step, ir.Op | ir.Call):
        return {}
    args: Sequence[ir.Expr] = step.args[: {"copysign": 1, WITH_SLOPE: 2}.get(name)]
    return {position: arg for position, arg in enumerate(args) if arg.type.is_float}


def chain(step: ir.Expr, result: ir.Expr, position: int, factor: ir.Expr) -> ir.Expr | None:
    """`factor` times the slope of `result = step` along an operand, or None if that is zero."""
    if isinstance(step, ir.Var) or name_of(step) == "cast" or rounded_operand(step) is not None:
        return factor
    assert isinstance(step, ir.Op | ir.Call)
    terms = _RULES[name_of(step)](*map(_Term, (cast(factor, step.type), result, *step.args)))
    term = terms[position] if isinstance(terms, tuple) else terms
    return None if term is None or _is(term.expr, 0) else term.expr
