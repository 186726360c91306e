"""The validator: passes, emitters and the interpreter may assume all that it checks.

Variables, arrays and functions are three namespaces, and each function has variables of its own.
"""

from __future__ import annotations

from .. import ir
from ..analysis.shapes import Shapes, has_tiles
from ..analysis.uniformity import Uniformity
from ..traverse import contains
from .body import MAX_DEPTH, Body, Callee
from .header import Header

__all__ = ["MAX_DEPTH", "validate"]


def validate(kernel: ir.Kernel) -> None:
    """Raise CompileError for the first thing in the kernel that is ill-formed."""
    Header(kernel).check()
    arrays = kernel.arrays
    callees: dict[str, Callee] = {}
    for function in kernel.functions:
        body = Body(kernel, arrays, callees, function)
        body.check()
        callees[function.name] = Callee(function, body.height)
    Body(kernel, arrays, callees, None).check()
    if contains(kernel.body, ir.Barrier, ir.Collective) and (error := Uniformity(kernel).first_violation()):
        raise error
    if has_tiles(kernel):
        Shapes(kernel).check()
