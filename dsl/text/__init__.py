"""The IR's text form, `.ffir`. docs/ir.md describes it."""

from __future__ import annotations

from .. import ir
from .printer import format_kernels

__all__ = ["format_kernels", "parse_kernels"]


def parse_kernels(text: str, file: str = "<ffir>") -> list[ir.Kernel]:
    """The validated kernels of a text. Any other text is a CompileError that points into it."""
    # Importing lark is slow, and most programs never read IR.
    from .reader import read_kernels

    return read_kernels(text, file)
