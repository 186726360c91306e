"""Arguments that can change between the replays of a graph."""

from __future__ import annotations

import functools
import numbers
import os
import sys
from typing import Any, NoReturn

import numpy as np

from ..dsl.types import U32, Type, as_type
from . import steps


class Scalar:
    """A number that a kernel's scalar parameter takes. A graph passes the value that it has at each replay.

    It has no arithmetic, as the result could not follow it.
    """

    _type: Type

    def __init__(self, value: Any) -> None:
        self.set(value)

    def set(self, value: Any) -> None:
        """Give it the value that later launches and replays get."""
        from .checks import checked_number

        self._value = checked_number("the value of an ff.scalar", str(self._type), value)

    def _unknown(self, *other: object) -> NoReturn:
        raise TypeError("an ff.scalar changes between replays, so only a kernel may read it")

    __bool__ = __float__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"ff.scalar({self._type}, {self._value!r})"


@functools.cache
def _class_of(element: Type) -> type[Scalar]:
    """Plans are found by the classes of their scalars, and ops tell integers from floats as Python does."""
    made = type("Scalar", (Scalar,), {"_type": element})
    (numbers.Real if element.is_float else numbers.Integral).register(made)
    return made


def scalar(dtype: Any, value: Any = 0) -> Scalar:
    """An argument whose value `.set(...)` can change between the replays of a graph."""
    if (found := as_type(dtype)) is None:
        raise TypeError(f"ff.scalar takes a type such as ff.i32 or ff.f32, not {dtype!r}")
    return _class_of(found)(value)


class _FreshWord(Scalar):
    """It has a new value whenever it is read, and so at each replay."""

    _type = U32

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> int:
        if name != "_value":
            raise AttributeError(name)
        return int.from_bytes(os.urandom(4))


def fresh_words(op: str, name: str, count: int) -> tuple[Any, ...]:
    """Random `u32` arguments for a kernel, in place of the seed `name`. A graph draws them at each replay."""
    if steps.observers and steps.recorder.get():
        return tuple(_FreshWord() for _ in range(count))
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{op}: a PyTorch graph would repeat the same draws at each replay; "
            f"give '{name}' to accept that, or record it with ff.capture()"
        )
    return tuple(memoryview(os.urandom(4 * count)).cast("I"))


def scalars_in(value: Any) -> list[Scalar]:
    if isinstance(value, tuple | list):
        return [found for item in value for found in scalars_in(item)]
    return [value] if isinstance(value, Scalar) else []


def snapshot(value: Any) -> Any:
    """An argument that later changes to a list or NumPy array don't reach."""
    if isinstance(value, tuple | list):
        return tuple(map(snapshot, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def current(value: Any) -> Any:
    """An argument with each `Scalar` in it replaced by its value."""
    if isinstance(value, tuple | list):
        return tuple(map(current, value))
    return value._value if isinstance(value, Scalar) else value
