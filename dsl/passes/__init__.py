"""The optimisation passes, in order. Each takes a valid kernel and gives one that means the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from .. import ir
from ..tiles import lower_tiles
from .bounds_checks import add_bounds_checks
from .coarsen import coarsen
from .common_subexpressions import reuse_common_subexpressions
from .dead_code import remove_dead_code
from .debug import resolve_debug
from .flatten import flatten
from .hoist import hoist_invariants
from .hold import hold_in_registers
from .simplify import follow_copies, simplify
from .split import split_deep_expressions
from .tidy import tidy
from .unroll import unroll
from .vectorize import vectorize
from .widen_loops import widen_loops

Pass = Callable[[ir.Kernel], ir.Kernel]


@dataclass(frozen=True)
class Options:
    # Check every access and keep assertions.
    checked: bool = False
    # Shape loops for a CPU compiler's vectoriser, not for a GPU's memory system.
    cpu: bool = False
    # Lay marked loops out straight, instead of leaving that to the driver.
    unroll: bool = False
    # Divides the last extent of every launch.
    grid_multiple: int = 1


def clean_up(kernel: ir.Kernel) -> ir.Kernel:
    return remove_dead_code(simplify(kernel))


def pipeline(options: Options) -> dict[str, Pass]:
    passes: dict[str, Pass | None] = {
        "debug": functools.partial(resolve_debug, keep_assertions=options.checked),
        "split": split_deep_expressions,
        "bounds_checks": add_bounds_checks if options.checked else None,
        "tiles": lower_tiles,
        "simplify": clean_up,
        "coarsen": functools.partial(coarsen, cpu=options.cpu, grid_multiple=options.grid_multiple),
        # These two need indices by axis, and `hold` needs to see the loads that `widen_loops` lines up.
        "widen_loops": widen_loops,
        "hold": None if options.cpu else hold_in_registers,
        "unroll": unroll if options.unroll else None,
        "flatten": lambda kernel: clean_up(flatten(kernel)),
        "vectorize": vectorize,
        "common_subexpressions": reuse_common_subexpressions,
        "hoist": hoist_invariants,
        "tidy": lambda kernel: tidy(remove_dead_code(follow_copies(kernel))),
    }
    return {name: step for name, step in passes.items() if step is not None}


def optimize(kernel: ir.Kernel, options: Options, last: str | None = None) -> ir.Kernel:
    """Run the passes, up to and including the one called `last`."""
    for name, step in pipeline(options).items():
        kernel = step(kernel)
        if name == last:
            break
    return kernel
