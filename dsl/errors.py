"""Source positions, and the error that points at one."""

from __future__ import annotations

import builtins
import re
from dataclasses import dataclass, field

from numpy.linalg import LinAlgError


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one source line. Lines count from 1; columns from 0, in characters."""

    file: str = ""
    line: int = 0
    start: int = 0
    end: int = 0
    text: str = field(default="", compare=False)

    @property
    def file_name(self) -> str:
        """The file without its folders, so that output is the same on every machine."""
        return re.split(r"[/\\]", self.file)[-1]

    def __str__(self) -> str:
        return f"{self.file or '<unknown>'}:{self.line}"


NOWHERE = Span()


class CompileError(Exception):
    """A kernel that can't be compiled: where, why, and what to do."""

    __module__ = "fourfold"

    def __init__(self, message: str, span: Span = NOWHERE, hint: str = "") -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint
        self.callers: list[str] = []

    def __str__(self) -> str:
        span = self.span
        lines = [f"{span}: {self.message}" if span.line else self.message]
        if span.text:
            # Tabs are kept so that the caret lines up at any tab width.
            margin = re.sub(r"[^\t]", " ", span.text[: span.start])
            lines += [f"    {span.text}", f"    {margin}{'^' * max(1, span.end - span.start)}"]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines + self.callers)


class UnsupportedError(CompileError):
    """A valid kernel that one target or device can't express."""


def error_class(name: str) -> type[Exception] | None:
    """The error that `ff.fail` may name: a built-in one that takes a bare message, or `LinAlgError`."""
    if name == "LinAlgError":
        return LinAlgError
    found = getattr(builtins, name, None)
    usable = isinstance(found, type) and issubclass(found, Exception)
    return found if usable and not name.startswith(("Unicode", "ExceptionGroup", "Stop")) else None
