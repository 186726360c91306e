"""What editors and type checkers see of a `Ufunc`, whose own `__call__` takes any number of operands."""

from __future__ import annotations

from typing import Any, Protocol

from fourfold import lang as ff


class _Op(Protocol):
    def kernel(self, *dtypes: Any) -> ff.Kernel: ...


class Unary(_Op, Protocol):
    """A function of each element. See docs/elementwise.md."""

    def __call__(self, x: Any, /, *, out: Any = None) -> Any: ...


class Comparison(Protocol):
    """Compares two arrays or numbers, which broadcast. See docs/elementwise.md."""

    def __call__(self, a: Any, b: Any, /, *, out: Any = None) -> Any: ...


class Binary(_Op, Protocol):
    """A function of two arrays or numbers, which broadcast. See docs/elementwise.md."""

    def __call__(self, a: Any, b: Any, /, *, out: Any = None) -> Any: ...


class Ternary(_Op, Protocol):
    """A function of three arrays or numbers, which broadcast. See docs/elementwise.md."""

    def __call__(self, a: Any, b: Any, c: Any, /, *, out: Any = None) -> Any: ...
