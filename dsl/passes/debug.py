"""Settling `assert` and `print` for a device, which can report a failure but can't print."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..traverse import expand


def resolve_debug(kernel: ir.Kernel, keep_assertions: bool) -> ir.Kernel:
    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Debug):
            return stmt.body if keep_assertions else ()
        return () if isinstance(stmt, ir.Print) else (stmt,)

    return replace(kernel, body=expand(kernel.body, rule))
