"""The names that kernels are written with.

The front end recognises these objects. Maths builtins also work on the host; the rest only in a kernel.
To a type checker, integer types are `int` and float types are `float`.
"""

from __future__ import annotations  # noqa: I001

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from . import types
from .maths import (
    abs, acos, acosh, asin, asinh, atan, atan2, atanh, cbrt, ceil, clamp, clz, copysign, cos, cosh, cross,
    ctz, dot, dot4_i8, erf, erfc, exp, exp2, expm1, floor, fma, fmax, fmin, fmod, hypot, isfinite, isinf,
    isnan, length, log, log1p, log2, log10, max, min, mulhi, normalize, popcount, pow, round, rsqrt, sign,
    sin, sinh, sqrt, tan, tanh, trunc,
)  # fmt: skip
from .types import Array
from .vectors import Vector, vector

__all__ = [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "atomic_add", "atomic_and",
    "atomic_compare_exchange", "atomic_exchange", "atomic_max", "atomic_min", "atomic_or", "atomic_xor",
    "barrier", "bf16", "bitcast", "block_broadcast", "block_id", "block_max", "block_min",
    "block_reduce", "block_scan", "block_size", "block_sum", "cbrt", "ceil", "clamp", "clz", "copysign",
    "cos", "cosh", "cross", "ctz", "dot", "dot4_i8", "erf", "erfc", "exp", "exp2", "expm1", "f16",
    "f32", "f64", "fail", "floor", "fma", "fmax", "fmin", "fmod", "global_id", "grid_size", "hypot",
    "i8", "i16", "i32", "i64", "isfinite", "isinf", "isnan", "length", "load", "local", "log", "log1p",
    "log2", "log10", "max", "min", "mulhi", "normalize", "popcount", "pow", "round", "rsqrt", "shared",
    "shared_barrier", "sign", "sin", "sinh", "sqrt", "subgroup_ballot", "subgroup_id", "subgroup_lane",
    "subgroup_max", "subgroup_min", "subgroup_shuffle", "subgroup_size", "subgroup_sum", "tan", "tanh",
    "thread_id", "trunc", "u8", "u16", "u32", "u64", "unroll", "vec2", "vec3", "vec4",
]  # fmt: skip

if TYPE_CHECKING:
    f16 = float
    bf16 = float
    f32 = float
    f64 = float
    i8 = int
    i16 = int
    i32 = int
    i64 = int
    u8 = int
    u16 = int
    u32 = int
    u64 = int
    vec2 = Vector[float]
    vec3 = Vector[float]
    vec4 = Vector[float]
else:
    f16, bf16, f32, f64 = types.F16, types.BF16, types.F32, types.F64
    i8, i16, i32, i64 = types.I8, types.I16, types.I32, types.I64
    u8, u16, u32, u64 = types.U8, types.U16, types.U32, types.U64
    vec2, vec3, vec4 = (vector(f32, length) for length in (2, 3, 4))

_Params = ParamSpec("_Params")
_Value = TypeVar("_Value")
_Index = int | tuple[int, ...]


class Intrinsic:
    """A function that the front end lowers itself. `declaration` gives its signature and documentation."""

    def __init__(self, declaration: Callable[..., Any]) -> None:
        self.name, self.signature = declaration.__name__, inspect.signature(declaration)
        functools.update_wrapper(self, declaration)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"ff.{self.name} only works inside a kernel")

    def __repr__(self) -> str:
        return f"<ff.{self.name}>"


def intrinsic(declaration: Callable[_Params, _Value]) -> Callable[_Params, _Value]:
    return Intrinsic(declaration)


@intrinsic
def global_id(axis: int = 0) -> int:
    """This thread's position in the whole launch. The last axis varies fastest."""


@intrinsic
def block_id(axis: int = 0) -> int:
    """This block's position in `blocks=`."""


@intrinsic
def thread_id(axis: int = 0) -> int:
    """This thread's position in its block."""


@intrinsic
def block_size(axis: int = 0) -> int:
    """The block's extent, a compile-time constant."""


@intrinsic
def grid_size(axis: int = 0) -> int:
    """The launch's `threads=` or `blocks=`."""


@intrinsic
def shared(type: Any, shape: _Index) -> Array[Any]:
    """An array that the threads of a block share. It starts unwritten."""


@intrinsic
def local(type: Any, shape: _Index) -> Array[Any]:
    """An array of this thread's own, zeroed each time the call runs."""


@intrinsic
def barrier() -> None:
    """Wait for the whole block, and make its earlier writes visible to it."""


@intrinsic
def shared_barrier() -> None:
    """A `barrier` that orders only shared memory, and so need not wait for writes to global memory."""


@intrinsic
def block_sum(value: _Value) -> _Value:
    """The sum over the block, in every thread."""


@intrinsic
def block_max(value: _Value) -> _Value:
    """The maximum over the block, in every thread."""


@intrinsic
def block_min(value: _Value) -> _Value:
    """The minimum over the block, in every thread."""


@intrinsic
def block_reduce(value: _Value, func: Callable[[_Value, _Value], _Value]) -> _Value:
    """The block's values folded in thread order by an associative `ff.func`, in every thread."""


@intrinsic
def block_scan(value: _Value, func: Callable[[_Value, _Value], _Value] | None = None) -> _Value:
    """The inclusive prefix sum in thread order, or the prefix fold by an associative `ff.func`."""


@intrinsic
def block_broadcast(value: _Value, thread: int = 0) -> _Value:
    """The value that one thread holds, in every thread. `thread` counts through the whole block."""


@intrinsic
def subgroup_size() -> int:
    """The number of consecutive threads that form a subgroup: a power of two up to 32, set by the device."""


@intrinsic
def subgroup_id() -> int:
    """Which of its block's subgroups this thread is in."""


@intrinsic
def subgroup_lane() -> int:
    """This thread's position in its subgroup."""


@intrinsic
def subgroup_sum(value: _Value) -> _Value:
    """The sum over the subgroup, in every lane."""


@intrinsic
def subgroup_max(value: _Value) -> _Value:
    """The maximum over the subgroup, in every lane."""


@intrinsic
def subgroup_min(value: _Value) -> _Value:
    """The minimum over the subgroup, in every lane."""


@intrinsic
def subgroup_shuffle(value: _Value, lane: int) -> _Value:
    """The value that another lane holds. `lane` is taken modulo the subgroup size."""


@intrinsic
def subgroup_ballot(condition: bool) -> int:
    """A u32 with bit n set if the condition holds in lane n."""


@intrinsic
def atomic_add(array: Array[Any], index: _Index, value: _Value) -> _Value:
    """Add to an element of a global or shared array. Like every atomic, it returns the old value."""


@intrinsic
def atomic_min(array: Array[Any], index: _Index, value: _Value) -> _Value:
    """Lower an element to `value`."""


@intrinsic
def atomic_max(array: Array[Any], index: _Index, value: _Value) -> _Value:
    """Raise an element to `value`."""


@intrinsic
def atomic_and(array: Array[Any], index: _Index, value: int) -> int:
    """Bitwise and into an element."""


@intrinsic
def atomic_or(array: Array[Any], index: _Index, value: int) -> int:
    """Bitwise or into an element."""


@intrinsic
def atomic_xor(array: Array[Any], index: _Index, value: int) -> int:
    """Bitwise exclusive or into an element."""


@intrinsic
def atomic_exchange(array: Array[Any], index: _Index, value: _Value) -> _Value:
    """Replace an element."""


@intrinsic
def atomic_compare_exchange(array: Array[Any], index: _Index, expected: int, value: int) -> int:
    """Replace an element if it equals `expected`. It never fails spuriously."""


@intrinsic
def load(bytes: Array[Any], offset: _Index, type: Any) -> Any:
    """A little-endian value of another type from a u8 array, at any byte offset."""


@intrinsic
def fail(error: type[Exception], message: str) -> None:
    """Have the host raise `error` when it next waits for the device. The thread runs on."""


@intrinsic
def bitcast(value: float, type: Any) -> Any:
    """The same bits as another type. To f16 or bf16, it takes the low 16 bits of an integer."""


def unroll(items: Iterable[_Value]) -> Iterable[_Value]:
    """In `for k in ff.unroll(range(n))`, repeat the body with `k` as a compile-time constant."""
    return items
