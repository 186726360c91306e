"""Closing a target's gaps, so that what is left can be printed node for node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...dsl import ir
from ...dsl.analysis.usage import read_arrays, written_arrays
from ...dsl.passes import Options, clean_up, optimize
from ...dsl.passes.merge_copies import merge_copies
from ...dsl.passes.tidy import tidy
from ...dsl.traverse import contains, expressions
from ..manifest import Dispatch, Failure, TensorMap
from ..targets import CUDA, Target
from ..tiles import Extras
from .atomics import lower_atomics
from .barriers import close_barrier_branches, dismiss_spare_lanes, narrow_barriers
from .collectives import lower_collectives
from .early_start import starts_early
from .grid import add_producers, dispatch_of, lower_grid
from .loops import expand_clears, lower_loops
from .machine import NATIVE_WIDTH, Variable
from .operations import lower_operations
from .pointers import PointerStorage
from .status import has_long_loops, lower_failures, watch_loops
from .support import check_depth, check_local_bytes, check_shared_bytes, check_support
from .words import WordStorage


@dataclass(frozen=True)
class Legal:
    kernel: ir.Kernel
    variables: dict[str, Variable]
    dispatch: Dispatch
    failures: tuple[Failure, ...]
    shared_bytes: int
    has_long_loops: bool
    uses_subgroups: bool
    tensor_maps: tuple[TensorMap, ...]
    dynamic_shared: bool
    starts_early: bool


def optimize_for(kernel: ir.Kernel, target: Target, checked: bool, grid_multiple: int) -> ir.Kernel:
    # GPU drivers unroll short loops themselves. A driver that counts passes is spared them.
    return optimize(
        kernel, Options(checked, target.cpu, unroll=target.cuts_loops, grid_multiple=grid_multiple)
    )


def legalize(kernel: ir.Kernel, target: Target, bindings: Sequence[Sequence[str]], extras: Extras) -> Legal:
    """`kernel` is optimised. `bindings` names the arrays in each buffer."""
    check_support(kernel, target)
    is_early = starts_early(kernel, target)
    kernel = lower_collectives(narrow_barriers(kernel), target)
    if kernel.cooperative:
        kernel = clean_up(kernel)
    kernel = expand_clears(close_barrier_branches(kernel) if target.cpu else kernel)
    dispatch = dispatch_of(kernel, target)
    if extras.producers:
        kernel, dispatch = add_producers(kernel, dispatch, extras)
    kernel = lower_grid(lower_loops(kernel), dispatch)
    kernel = clean_up(lower_atomics(kernel, target, () if target.pointers else _sharing(kernel, bindings)))
    is_long = has_long_loops(kernel)
    kernel, failures = lower_failures(watch_loops(kernel) if is_long and target.cuts_loops else kernel)
    storage = PointerStorage(kernel, is_early) if target.pointers else WordStorage(kernel, bindings, target)
    shared_bytes = sum(v.padded_bytes for v in storage.variables.values() if v.space == "shared")
    check_shared_bytes(kernel, shared_bytes, target)
    local_bytes = sum(v.padded_bytes for v in storage.variables.values() if v.space == "local")
    check_local_bytes(kernel, local_bytes, target)
    kernel = merge_copies(tidy(lower_operations(storage.run(), target)))
    kernel = dismiss_spare_lanes(kernel, target)
    check_depth(kernel, target)
    uses_subgroups = contains(kernel.body, ir.Collective) or NATIVE_WIDTH in expressions(kernel.body)
    # Only dynamic shared memory can be large, or aligned as the matrix units need.
    is_dynamic = bool(target.architecture) and (
        shared_bytes > CUDA.max_shared_bytes or contains(kernel.body, ir.Instruction)
    )
    facts = shared_bytes, is_long, uses_subgroups, extras.tensor_maps, is_dynamic, is_early
    return Legal(kernel, storage.variables, dispatch, failures, *facts)


def _sharing(kernel: ir.Kernel, bindings: Sequence[Sequence[str]]) -> set[str]:
    used = read_arrays(kernel.body) | written_arrays(kernel.body)
    return {name for names in bindings if len(used.intersection(names)) > 1 for name in names}
