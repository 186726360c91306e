"""The maths builtins, which also work on the host. On vectors, all but the last four go componentwise."""

# A builtin is declared by its signature and docstring. `ops.OPS` has its meaning.
# mypy: disable-error-code="empty-body"

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, overload

import numpy as np

from . import ops, types
from .definitions import func
from .vectors import Vector, componentwise

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cbrt",
    "ceil",
    "clamp",
    "clz",
    "copysign",
    "cos",
    "cosh",
    "cross",
    "ctz",
    "dot",
    "dot4_i8",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "fmod",
    "hypot",
    "isfinite",
    "isinf",
    "isnan",
    "length",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "min",
    "mulhi",
    "normalize",
    "popcount",
    "pow",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Real = TypeVar("_Real", float, Vector[float])
_Number = TypeVar("_Number", int, float, Vector[float])
# To the front end, a bare `float` would mean f32.
_AnyFloat = Annotated[float, "of the components' type"]


class Builtin:
    """An operation of `ops.OPS` as a function. On vectors it works componentwise."""

    def __init__(self, name: str) -> None:
        self.info, self.__name__ = ops.OPS[name], name

    def __call__(self, *args: Any) -> Any:
        if self.__name__ in ("min", "max") and len(args) != 2:
            return functools.reduce(self, args[0] if len(args) == 1 else args)
        if len(args) != (arity := self.info.arity):
            raise TypeError(f"ff.{self.__name__} takes {arity} argument{'s' * (arity > 1)}, not {len(args)}")
        if any(isinstance(arg, Vector) for arg in args):
            return componentwise(self.__name__, args)
        # Python's integers are i32 here too, unless another operand says otherwise.
        dtype = np.dtype(np.int32) if all(type(arg) is int for arg in args) else np.result_type(*args)
        if self.__name__ in ("floor", "ceil", "trunc", "round") and dtype.kind != "f":
            return args[0]
        if self.info.domain == "float" and dtype.kind != "f":
            dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
        operand_types = self.info.operands or [types.TYPE_OF_DTYPE[dtype]] * len(args)
        operands = [np.asarray(arg, type.dtype) for arg, type in zip(args, operand_types, strict=True)]
        with np.errstate(all="ignore"):
            return ops.evaluate(self.info.name, operands, self.info.result or operand_types[0])

    def __reduce__(self) -> tuple[Callable[[str], Builtin], tuple[str]]:
        return builtin, (self.__name__,)

    def __repr__(self) -> str:
        return f"<ff.{self.__name__}>"


@functools.cache
def builtin(name: str) -> Builtin:
    return Builtin(name)


def _declared(declaration: _Function) -> _Function:
    found = builtin(declaration.__name__)
    vars(found).update(__doc__=declaration.__doc__, __signature__=inspect.signature(declaration))
    return cast(_Function, found)


@_declared
def abs(x: _Number, /) -> _Number:
    """Absolute value."""


@_declared
def sign(x: _Number, /) -> _Number:
    """-1, 0 or 1; NaN for NaN."""


@overload
def min(items: tuple[_Number, ...], /) -> _Number: ...
@overload
def min(a: int, b: int, /, *others: int) -> int: ...
@overload
def min(a: _Real | float, b: _Real | float, /, *others: _Real | float) -> _Real: ...
@_declared
def min(a: Any, /, *others: Any) -> Any:
    """The lesser; NaN if either is NaN."""


@overload
def max(items: tuple[_Number, ...], /) -> _Number: ...
@overload
def max(a: int, b: int, /, *others: int) -> int: ...
@overload
def max(a: _Real | float, b: _Real | float, /, *others: _Real | float) -> _Real: ...
@_declared
def max(a: Any, /, *others: Any) -> Any:
    """The greater; NaN if either is NaN."""


@overload
def clamp(x: int, low: int, high: int, /) -> int: ...
@overload
def clamp(x: _Real | float, low: _Real | float, high: _Real | float, /) -> _Real: ...
@_declared
def clamp(x: Any, low: Any, high: Any, /) -> Any:
    """min(max(x, low), high)."""


@_declared
def fmin(a: _Real | float, b: _Real | float, /) -> _Real:
    """The lesser, ignoring a NaN."""


@_declared
def fmax(a: _Real | float, b: _Real | float, /) -> _Real:
    """The greater, ignoring a NaN."""


@_declared
def floor(x: _Real, /) -> _Real:
    """Round down, to a float."""


@_declared
def ceil(x: _Real, /) -> _Real:
    """Round up, to a float."""


@_declared
def trunc(x: _Real, /) -> _Real:
    """Round towards zero, to a float."""


@_declared
def round(x: _Real, /) -> _Real:
    """Round to the nearest, ties to even, to a float."""


@_declared
def copysign(a: _Real | float, b: _Real | float, /) -> _Real:
    """The magnitude of a with the sign of b."""


@_declared
def fmod(a: _Real | float, b: _Real | float, /) -> _Real:
    """The exact remainder, with the sign of a."""


@_declared
def fma(a: _Real | float, b: _Real | float, c: _Real | float, /) -> _Real:
    """a * b + c, fused where the device can."""


@_declared
def isnan(x: float, /) -> bool:
    """Whether it is NaN."""


@_declared
def isinf(x: float, /) -> bool:
    """Whether it is infinite."""


@_declared
def isfinite(x: float, /) -> bool:
    """Whether it is neither NaN nor infinite."""


@_declared
def sqrt(x: _Real, /) -> _Real:
    """Square root."""


@_declared
def rsqrt(x: _Real, /) -> _Real:
    """1 / sqrt(x)."""


@_declared
def cbrt(x: _Real, /) -> _Real:
    """Cube root."""


@_declared
def hypot(a: _Real | float, b: _Real | float, /) -> _Real:
    """sqrt(a*a + b*b), without overflow on the way."""


@_declared
def pow(a: _Real | float, b: _Real | float, /) -> _Real:
    """a raised to b."""


@_declared
def exp(x: _Real, /) -> _Real:
    """e to the x."""


@_declared
def exp2(x: _Real, /) -> _Real:
    """2 to the x."""


@_declared
def expm1(x: _Real, /) -> _Real:
    """exp(x) - 1, accurate near 0."""


@_declared
def log(x: _Real, /) -> _Real:
    """Natural logarithm."""


@_declared
def log2(x: _Real, /) -> _Real:
    """Base-2 logarithm."""


@_declared
def log10(x: _Real, /) -> _Real:
    """Base-10 logarithm."""


@_declared
def log1p(x: _Real, /) -> _Real:
    """log(1 + x), accurate near 0."""


@_declared
def sin(x: _Real, /) -> _Real:
    """Sine."""


@_declared
def cos(x: _Real, /) -> _Real:
    """Cosine."""


@_declared
def tan(x: _Real, /) -> _Real:
    """Tangent."""


@_declared
def asin(x: _Real, /) -> _Real:
    """Inverse sine."""


@_declared
def acos(x: _Real, /) -> _Real:
    """Inverse cosine."""


@_declared
def atan(x: _Real, /) -> _Real:
    """Inverse tangent."""


@_declared
def atan2(y: _Real | float, x: _Real | float, /) -> _Real:
    """The angle of the point (x, y)."""


@_declared
def sinh(x: _Real, /) -> _Real:
    """Hyperbolic sine."""


@_declared
def cosh(x: _Real, /) -> _Real:
    """Hyperbolic cosine."""


@_declared
def tanh(x: _Real, /) -> _Real:
    """Hyperbolic tangent."""


@_declared
def asinh(x: _Real, /) -> _Real:
    """Inverse hyperbolic sine."""


@_declared
def acosh(x: _Real, /) -> _Real:
    """Inverse hyperbolic cosine."""


@_declared
def atanh(x: _Real, /) -> _Real:
    """Inverse hyperbolic tangent."""


@_declared
def erf(x: _Real, /) -> _Real:
    """The error function."""


@_declared
def erfc(x: _Real, /) -> _Real:
    """1 - erf(x), accurate for large x."""


@_declared
def popcount(x: int, /) -> int:
    """The number of set bits."""


@_declared
def clz(x: int, /) -> int:
    """Leading zero bits; the width for 0."""


@_declared
def ctz(x: int, /) -> int:
    """Trailing zero bits; the width for 0."""


@_declared
def mulhi(a: int, b: int, /) -> int:
    """The upper half of the double-width product."""


@_declared
def dot4_i8(a: int, b: int, c: int, /) -> int:
    """c + the dot product of 4 packed int8."""


def _on_vectors(definition: _Function) -> _Function:
    """`ff.func`, typed so that every editor shows the parameters."""
    return cast(_Function, func(definition))


@_on_vectors
def dot(a: Vector[Any], b: Vector[Any]) -> _AnyFloat:
    """The dot product of two vectors."""
    return sum(a * b)


@_on_vectors
def cross(a: Vector[Any], b: Vector[Any]) -> Vector[float]:
    """The cross product of two 3-vectors."""
    return type(a)(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


@_on_vectors
def length(v: Vector[Any]) -> _AnyFloat:
    """A vector's Euclidean length."""
    return sqrt(dot(v, v))


@_on_vectors
def normalize(v: Vector[Any]) -> Vector[float]:
    """A vector scaled to length 1."""
    return v / length(v)
