"""Lowering tiles to what threads do.

A tile that only loads and arithmetic define is *virtual*: each use computes the elements that it needs.
Any other is *held* in registers. All held tiles of a kernel lie on one grid of threads, so that none ever
has to be rearranged. A dot's operands are *staged* through shared memory, ahead of time in a loop.
"""

from __future__ import annotations

from .. import ir
from ..analysis.shapes import has_tiles


def lower_tiles(kernel: ir.Kernel) -> ir.Kernel:
    """The portable form, which assumes nothing of a device."""
    if not has_tiles(kernel):
        return kernel
    from .context import Abilities
    from .engine import Engine
    from .lowering import lower_with
    from .prepare import prepare

    return lower_with(Engine, prepare(kernel), Abilities())[0]
