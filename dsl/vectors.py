"""Small vectors on the host, where they must compute what they do in a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np

from . import ops
from .types import BOOL, F32, F64, I32, TYPE_OF_DTYPE, Type, as_type

_Component = TypeVar("_Component")


def _operator(name: str, is_reflected: bool = False) -> Any:
    def method(self: Any, *other: Any) -> Any:
        return componentwise(name, (*other, self) if is_reflected else (self, *other))

    return method


class Vector(tuple[_Component, ...]):
    """Two to four numbers of one type, with componentwise arithmetic. It is a value: assignment copies."""

    element: ClassVar[Type]
    length: ClassVar[int]
    __array_ufunc__ = None

    def __new__(cls, *components: Any) -> Self:
        flat = [item for part in components for item in (part if isinstance(part, tuple) else (part,))]
        if len(flat) not in (1, cls.length):
            raise TypeError(f"{cls.__name__} takes 1 or {cls.length} components, not {len(flat)}")
        return super().__new__(cls, map(cls.element, flat * (cls.length // len(flat))))

    def __getattr__(self, name: str) -> Self:
        """A swizzle, such as `v.zyx`."""
        letters = "xyzw"[: self.length]
        if not 1 <= len(name) <= 4 or not set(name) <= set(letters):
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'")
        picked: Any = [self[letters.index(letter)] for letter in name]
        found: Self = picked[0] if len(name) == 1 else _make_vector(self.element, *picked)
        return found

    def _cast(self, to: Type) -> Any:
        return _make_vector(to.computed, *map(to, self))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _make_vector, (self.element, *self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self))})"

    if TYPE_CHECKING:
        x: _Component
        y: _Component
        z: _Component
        w: _Component

        def __setitem__(self, index: int, value: _Component) -> None: ...
        def _binary(self, other: float | tuple[float, ...], /) -> Self: ...
        def _unary(self) -> Self: ...

        __add__ = __mul__ = __rmul__ = _binary  # type: ignore[assignment]
        __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _binary
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __and__ = __rand__ = __or__ = __ror__ = _binary
        __xor__ = __rxor__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _binary
        __neg__ = __pos__ = __abs__ = __invert__ = _unary
    else:
        __add__, __radd__ = _operator("add"), _operator("add", True)
        __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
        __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
        __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
        __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
        __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
        __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
        __and__, __rand__ = _operator("bitand"), _operator("bitand", True)
        __or__, __ror__ = _operator("bitor"), _operator("bitor", True)
        __xor__, __rxor__ = _operator("bitxor"), _operator("bitxor", True)
        __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
        __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
        __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "invert"))

        def __pos__(self) -> Self:
            return self * 1

        def __lt__(self, other: object) -> NoReturn:
            # With a tuple's order, Python's `max` would pick one whole vector, unlike a kernel's.
            raise TypeError("vectors have no order; outside a kernel, use ff.min and ff.max")

        __le__ = __gt__ = __ge__ = __lt__

        def __setattr__(self, name: str, value: object) -> NoReturn:
            raise AttributeError("outside a kernel a vector can't change, so make a new one")


def _make_vector(element: Type, *components: Any) -> Any:
    return vector(element, len(components))(*components)


def vector(element: object, length: int) -> type[Vector[Any]]:
    """The vector type with `length` (2 to 4) components of type `element`."""
    scalar = as_type(element)
    if scalar is None or scalar.computed is not scalar or length not in (2, 3, 4):
        is_narrow = scalar is not None and scalar.computed is not scalar
        hint = f"; give an Array[{scalar}] one more axis instead" if is_narrow else ""
        raise TypeError(
            f"a vector has 2 to 4 components of a computed type, not {length} of {element!r}{hint}"
        )
    return _vector_class(scalar, length)


@functools.cache
def _vector_class(element: Type, length: int) -> type[Vector[Any]]:
    name = f"vec{length}" if element is F32 else f"vector({element}, {length})"
    return type(name, (Vector,), {"element": element, "length": length})


def componentwise(name: str, args: Sequence[Any]) -> Any:
    """An operation of `ops.OPS` on vectors, and on numbers and tuples beside them."""
    lengths = {len(arg) for arg in args if isinstance(arg, tuple)}
    if len(lengths) > 1:
        raise TypeError(f"{' and '.join(map(repr, args))} differ in length")
    length = lengths.pop()
    rows = zip(*(arg if isinstance(arg, tuple) else (arg,) * length for arg in args), strict=True)
    elements = [arg.element if isinstance(arg, Vector) else None for arg in args]
    with np.errstate(all="ignore"):
        results = np.array([_apply(ops.OPS[name], row, elements) for row in rows])
    return _make_vector(TYPE_OF_DTYPE[results.dtype], *results)


def _apply(info: ops.OpInfo, numbers: Sequence[Any], elements: Sequence[Type | None]) -> Any:
    types = [element or _own_type(number) for number, element in zip(numbers, elements, strict=True)]
    if info.name in ("shl", "shr") and types[0] and isinstance(numbers[1], np.integer):
        # The count has no say in the type. Any that is out of range acts like the width.
        count = int(numbers[1])
        numbers, types = (numbers[0], count if 0 <= count < types[0].bits else types[0].bits), types[:1]
    shared = _common_type(numbers, [each for each in types if each])
    if not shared.is_float and info.name in ("floor", "ceil", "trunc", "round"):
        return numbers[0]
    if shared.is_integer and info.name == "pow" and (types[1] or numbers[1] >= 0):
        return np.power(*(np.asarray(number, shared.dtype) for number in numbers))
    if info.domain == "float" and not shared.is_float:
        shared = F64 if shared.size == 8 else F32
    elif shared is BOOL and not info.accepts(BOOL) and info.name not in ("min", "max"):
        shared = I32
    elif shared.is_float and not info.accepts(shared):
        raise TypeError(f"this needs integers, not {shared}")
    pairs = zip(numbers, info.operands or [shared] * len(numbers), strict=True)
    return ops.evaluate(info.name, [np.asarray(n, to.dtype) for n, to in pairs], info.result or shared)


def _own_type(number: Any) -> Type | None:
    """None for what adapts like a literal."""
    if isinstance(number, np.generic) and number.dtype in TYPE_OF_DTYPE:
        return None if number.dtype in (np.float64, np.int64) else TYPE_OF_DTYPE[number.dtype].computed
    if not isinstance(number, int | float):
        raise TypeError(f"a vector combines with numbers, tuples and vectors, not {type(number).__name__}")
    return BOOL if isinstance(number, bool) else None


def _common_type(numbers: Sequence[Any], types: Sequence[Type]) -> Type:
    floats, integers = [t for t in types if t.is_float], [t for t in types if t.is_integer]
    if floats or any(isinstance(number, float) for number in numbers):
        return max(floats, key=lambda each: each.size, default=F32)
    if len({each.kind for each in integers}) > 1:
        raise TypeError(f"{' and '.join(map(str, integers))} can't be mixed, so cast one of them")
    all_bools = all(isinstance(number, bool | np.bool_) for number in numbers)
    return max(integers, key=lambda each: each.size, default=BOOL if all_bools else I32)
