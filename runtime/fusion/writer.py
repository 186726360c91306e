"""Writing a kernel as Python text, which then takes the same path as one that a user wrote."""

from __future__ import annotations

import contextlib
import itertools
import keyword
import linecache
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...dsl import language
from ..kernel import Kernel, kernel

# The file name of each text.
_TEXTS: dict[str, str] = {}
_NUMBERS = itertools.count()


class Writer:
    """One function. No name that it hands out is a keyword, or hides another."""

    def __init__(self, name: str, reserved: Iterable[str] = ()) -> None:
        self._name = name if name.isidentifier() and not keyword.iskeyword(name) else "fused"
        self._taken = {self._name, *reserved}
        self._annotations: dict[str, Any] = {}
        self._lines: list[str] = []
        self._depth = 1
        # The language takes the names of a module of its own to be fixed.
        self._namespace: dict[str, Any] = {"__name__": __name__}
        self.ff = self.outside("ff", language)

    def fresh(self, hint: str) -> str:
        hint = hint if hint.isidentifier() else "value"
        candidates = itertools.chain([hint], (f"{hint}_{count}" for count in itertools.count(1)))
        name = next(each for each in candidates if each not in self._taken and not keyword.iskeyword(each))
        self._taken.add(name)
        return name

    def outside(self, hint: str, value: Any) -> str:
        """A name by which the text can read a Python object."""
        name = next((name for name, known in self._namespace.items() if known is value), None)
        self._namespace[name := name or self.fresh(hint)] = value
        return name

    def parameter(self, name: str, annotation: Any = None) -> str:
        """`name` is either reserved or fresh."""
        self._annotations[name] = annotation
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text + "\n")

    def let(self, hint: str, value: str) -> str:
        self.line(f"{(name := self.fresh(hint))} = {value}")
        return name

    def positions(self, query: str, rank: int) -> list[str]:
        """A variable for each axis, with a builtin such as `global_id`."""
        return [self.let("ijklmnpq"[axis], f"{self.ff}.{query}({axis})") for axis in range(rank)]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self) -> Callable[..., Any]:
        lines = [f"def {self._name}({', '.join(self._annotations)}):\n", *self._lines]
        text = "".join(lines)
        # Only the part after the slash shows in shaders, so they don't depend on the order of compilation.
        file = _TEXTS.setdefault(text, f"<{next(_NUMBERS)}>/<fused {self._name}>")
        linecache.cache[file] = len(text), None, lines, file
        exec(compile(text, file, "exec"), self._namespace)
        function: Callable[..., Any] = self._namespace[self._name]
        function.__annotations__ = {
            name: each for name, each in self._annotations.items() if each is not None
        }
        return function

    def kernel(self, block: int | None = None, fast_math: bool = False, doc: str | None = None) -> Kernel:
        function = self.function()
        function.__doc__ = doc
        return kernel(block=block, fast_math=fast_math)(function)


def subscript(array: str, indices: Iterable[str]) -> str:
    return f"{array}[{', '.join(indices) or '()'}]"
