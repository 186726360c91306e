"""Choosing how a target multiplies tiles."""

from __future__ import annotations

from dataclasses import dataclass

from ...dsl import ir
from ...dsl.analysis.shapes import has_tiles
from ...dsl.passes.bounds_checks import add_bounds_checks
from ...dsl.passes.debug import resolve_debug
from ..manifest import TensorMap
from ..targets import Target


@dataclass(frozen=True)
class Extras:
    """What a lowering asks of the launch."""

    tensor_maps: tuple[TensorMap, ...] = ()
    # Threads after the block's own, which fetch for it and take no part in its barriers.
    producers: int = 0
    # If not 0, each group runs block after block, and this many groups are best.
    resident_groups: int = 0
    # Whether there are dots, and they use nothing of a particular device.
    portable_dots: bool = False


def lower_tiles_for(kernel: ir.Kernel, target: Target, checked: bool) -> tuple[ir.Kernel, Extras]:
    if not has_tiles(kernel):
        return kernel, Extras()
    from ...dsl.tiles.context import Abilities
    from ...dsl.tiles.engine import Engine
    from ...dsl.tiles.lowering import lower_with
    from ...dsl.tiles.plan import Plan
    from ...dsl.tiles.prepare import prepare
    from .ampere import AsyncEngine, MmaEngine
    from .cpu import CpuEngine
    from .hopper import HopperEngine
    from .metal import MetalEngine

    kernel = resolve_debug(kernel, keep_assertions=checked)
    kernel = prepare(add_bounds_checks(kernel) if checked else kernel)
    width = target.subgroup_width if target.subgroups else 0
    abilities = Abilities(target.max_shared_bytes, width, target.cpu, target.multiprocessors)
    available: dict[type[Engine], bool] = {
        HopperEngine: target.architecture == 90,
        MmaEngine: target.architecture >= 80,
        AsyncEngine: target.architecture >= 80,
        MetalEngine: target.simdgroup_matrices,
        CpuEngine: target.cpu,
        Engine: True,
    }
    kind = next(k for k, exists in available.items() if exists and k.suits(Plan(kernel, k.rounds_operands)))
    kernel, engine = lower_with(kind, kernel, abilities)
    if isinstance(engine, HopperEngine):
        return kernel, Extras(tuple(engine.tensor_maps), engine.producers, engine.resident_groups)
    return kernel, Extras(portable_dots=kind is Engine and bool(engine.plan.dots))
