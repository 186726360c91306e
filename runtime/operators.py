"""NumPy's operators and methods, for device arrays. The op library does their work."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .array import DeviceArray


class Operations(dict[str, Callable[..., Any]]):
    """What needs kernels, by name. The layers above depend on this one, so they fill it in."""

    # Loads one that is not here yet.
    find: Callable[[str], Callable[..., Any]]

    def __missing__(self, name: str) -> Callable[..., Any]:
        self[name] = found = self.find(name)
        return found


OPERATIONS = Operations()


def _is_operand(value: Any) -> bool:
    return isinstance(value, numbers.Number | list | tuple) or hasattr(value, "__array__")


def _binary(name: str, is_reflected: bool = False) -> Callable[[Any, Any], DeviceArray]:
    def method(self: Any, other: Any) -> Any:
        try:
            return OPERATIONS[name](other, self) if is_reflected else OPERATIONS[name](self, other)
        except TypeError:
            if _is_operand(other):
                raise
        return NotImplemented

    return method


def _in_place(name: str) -> Callable[[Any, Any], DeviceArray]:
    return lambda self, other: OPERATIONS[name](self, other, out=self)


def _three_ways(name: str) -> tuple[Callable[[Any, Any], DeviceArray], ...]:
    return _binary(name), _binary(name, is_reflected=True), _in_place(name)


def _method(name: str) -> Callable[..., DeviceArray]:
    def method(self: Any, /, *args: Any, **named: Any) -> Any:
        # `np.var(x)` and its kin call the method, and pass this whether or not they were given it.
        if named.get("dtype", name) is None:
            del named["dtype"]
        return OPERATIONS[name](self, *args, **named)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`ff.ops.{name}` of this array."
    return method


class Operators:
    __slots__ = ()
    # NumPy's operators then leave the work to these.
    __array_ufunc__ = None

    __add__, __radd__, __iadd__ = _three_ways("add")
    __sub__, __rsub__, __isub__ = _three_ways("subtract")
    __mul__, __rmul__, __imul__ = _three_ways("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _three_ways("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_ways("floor_divide")
    __mod__, __rmod__, __imod__ = _three_ways("remainder")
    __pow__, __rpow__, __ipow__ = _three_ways("power")
    __matmul__, __rmatmul__, __imatmul__ = _three_ways("matmul")
    __and__, __rand__, __iand__ = _three_ways("bitwise_and")
    __or__, __ror__, __ior__ = _three_ways("bitwise_or")
    __xor__, __rxor__, __ixor__ = _three_ways("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _three_ways("left_shift")
    __rshift__, __rrshift__, __irshift__ = _three_ways("right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "invert"))

    sum, mean, prod, var, std = map(_method, ("sum", "mean", "prod", "var", "std"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, argsort = map(_method, ("cumsum", "cumprod", "argsort"))
    clip, round, take, repeat = map(_method, ("clip", "round", "take", "repeat"))
    conj = conjugate = _method("conj")

    def __divmod__(self, other: Any) -> tuple[DeviceArray, DeviceArray]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[DeviceArray, DeviceArray]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __contains__(self, value: Any) -> bool:
        return _is_operand(value) and bool(OPERATIONS["equal"](self, value).any())

    def sort(self, axis: int = -1, descending: bool = False) -> None:
        """Sort in place."""
        OPERATIONS["sort"](self, operator.index(axis), descending, out=self)
