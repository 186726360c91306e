"""A kernel's backward kernel: its forward sweep, pruned to what the reverse sweep needs, and then that."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from .. import ir
from ..analysis.uniformity import Level, Uniformity
from ..analysis.usage import loaded_arrays, written_arrays
from ..build import Names, hint_of, literal
from ..errors import CompileError, Span
from ..passes.dead_code import remove_dead_code
from ..traverse import operands, statements, subexpressions, targets
from ..validate import validate
from .accesses import Accesses
from .activity import Place, active_places
from .collectives import lower_rotations, spell_out_folds
from .functions import without_rules
from .memory import KernelReverser
from .pruning import Need, needed, prune
from .regions import to_plain, to_regions
from .reverse import Adjoints
from .steps import break_into_steps


@dataclass(frozen=True)
class Backward:
    """`kernel` takes the original's arguments, and then the arrays that `gradients` names for them.

    Besides those that were asked for, there is one for each argument that passes a derivative on, by being
    written and read back. `needs_before` has the written arguments that must hold what they did before the
    forward launch, with the line that reads each.
    """

    kernel: ir.Kernel
    gradients: Mapping[str, str]
    needs_before: Mapping[str, Span]


def float_arguments(kernel: ir.Kernel) -> dict[str, ir.ArrayDecl | ir.Var]:
    """The arguments that can have a gradient: arrays of floats, and single floats."""
    found: dict[str, ir.ArrayDecl | ir.Var] = {}
    for param in kernel.params:
        if isinstance(param, ir.ArrayDecl) and param.element.is_float:
            found[param.name] = param
        elif isinstance(param, ir.ScalarParam) and param.var.type.is_float and not param.path:
            found[param.argument] = param.var
    return found


def differentiate(kernel: ir.Kernel, wanted: Collection[str], wide: Collection[str] = ()) -> Backward:
    """`wanted` are some of `float_arguments`. The gradients of those in `wide` are never f16 or bf16."""
    _refuse_tiles(kernel)
    names, written = Names.of_kernel(kernel), written_arrays(kernel.body)
    local = {array.name: array for array in kernel.scratch if array.space == "local"}
    steps = break_into_steps(
        spell_out_folds(kernel, names), names, {f.name: f for f in kernel.functions}, local
    )
    regions, _ = to_regions(steps, names, written)
    forward, accesses = to_plain(regions), Accesses(kernel, regions)
    floats = float_arguments(kernel)
    scalars = {name: var for name, var in floats.items() if name in wanted and isinstance(var, ir.Var)}
    inputs: list[Place] = [*scalars.values(), *loaded_arrays(kernel.body).intersection(wanted)]
    active = active_places(forward, inputs, written.intersection(wanted))
    _refuse_shared_stores(kernel, active)
    twins = {
        name: _twin(place, names, accesses, name in wide)
        for name, place in (floats | {array.name: array for array in kernel.scratch}).items()
        if name in wanted or name in active
    }
    reverser = KernelReverser(kernel, names, active, accesses, twins)
    adjoints: Adjoints = {}
    body = *forward, *reverser.start(), *reverser.block(regions, ChainMap(), adjoints)
    for name, var in scalars.items():
        if var in adjoints:
            body += (ir.Atomic((), "add", twins[name].name, (literal(0),), (adjoints[var],)),)
    kept = _needed(body, forward, accesses, reverser.originals)
    needs_before = dict(_check_reads(kernel, accesses, reverser.originals, kept))
    gradients = {name: twin.name for name, twin in twins.items() if twin.space == "global"}
    backward = replace(
        kernel,
        name=f"{kernel.name}_backward",
        params=(
            *(replace(p, default=None) if isinstance(p, ir.ScalarParam) else p for p in kernel.params),
            *(twins[name] for name in gradients),
        ),
        body=without_rules(prune(body, kept)),
        scratch=(*kernel.scratch, *reverser.scratch, *(t for t in twins.values() if t.space != "global")),
    )
    backward = remove_dead_code(lower_rotations(backward, names))
    backward = replace(backward, doc=_describe(kernel, backward, gradients, needs_before))
    validate(backward)
    return Backward(backward, gradients, needs_before)


def backward_for_export(kernel: ir.Kernel) -> ir.Kernel | None:
    """The backward kernel for all the float arrays in use, if there are both inputs and outputs."""
    _refuse_tiles(kernel)
    floats = float_arguments(kernel).keys()
    inputs, outputs = floats & loaded_arrays(kernel.body), floats & written_arrays(kernel.body)
    return differentiate(kernel, inputs | outputs).kernel if inputs and outputs else None


def _twin(place: ir.ArrayDecl | ir.Var, names: Names, accesses: Accesses, wide: bool) -> ir.ArrayDecl:
    name = names.fresh(f"d_{hint_of(place.name).lstrip('~')}")
    while "." in name:
        # An argument's name must be an identifier.
        name = names.fresh(f"{hint_of(name)}_")
    if isinstance(place, ir.Var):
        return ir.ArrayDecl(name, place.type, (None,))
    # Narrow types have no atomics, and would round a long sum away.
    sums = any(
        place.name not in accesses.owned or accesses.may_follow(load, load)
        for load in accesses.loads(place.name)
    )
    element = place.element.computed if wide or sums or place.space != "global" else place.element
    return replace(place, name=name, element=element, fields=(element,) * len(place.fields))


def _refuse_tiles(kernel: ir.Kernel) -> None:
    for stmt in statements(kernel.body):
        queries = (node.what for node in subexpressions(*operands(stmt)) if isinstance(node, ir.Query))
        if isinstance(stmt, ir.TILE_STATEMENTS) or any(what in ir.COORDINATES for what in queries):
            raise CompileError("can't differentiate tiles", stmt.span, "write the backward kernel yourself")


def _refuse_shared_stores(kernel: ir.Kernel, active: Collection[Place]) -> None:
    """This race often goes unnoticed, as all write one value. Its gradient would be counted for each."""
    if not kernel.cooperative or math.prod(kernel.block) == 1:
        return
    uniformity = Uniformity(kernel)
    common = {name for name, array in kernel.arrays.items() if array.space != "local" and name in active}
    stores = (s for s in statements(kernel.body) if isinstance(s, ir.Store) and s.array in common)
    for stmt in stores:
        if uniformity.control(stmt) == uniformity.of(*stmt.indices) == Level.BLOCK:
            message = "every thread of the block writes this element, which is a data race"
            raise CompileError(message, stmt.span, "put it under `if ff.thread_id() == 0:`")


def _needed(
    body: ir.Block, forward: ir.Block, accesses: Accesses, originals: Mapping[ir.Expr, ir.Var]
) -> set[Need]:
    """The forward sweep writes to memory only what a load that is needed may see."""
    barriers = [id(stmt) for stmt in statements(forward) if isinstance(stmt, ir.Barrier)]
    writes = [id(access.stmt) for access in accesses.of.values() if access.writes]
    also: dict[Need, list[int]] = dict.fromkeys(writes, barriers)
    for array in accesses.to:
        stores = accesses.writes(array)
        for load in accesses.loads(array):
            also[targets(load.stmt)[0]] = [id(s.stmt) for s in stores if accesses.may_follow(s, load)]
    also.update({copy: also[var] for copy, var in originals.items() if var in also})
    return needed(body, (), {*barriers, *writes}, also)


def _check_reads(
    kernel: ir.Kernel,
    accesses: Accesses,
    originals: Mapping[ir.Expr, ir.Var],
    kept: Collection[Need],
) -> Iterator[tuple[str, Span]]:
    """Refuse values that can't be had again. Yields the written arguments whose old values are needed."""
    recomputed, arrays = {var for copy, var in originals.items() if copy in kept}, kernel.arrays
    for access in accesses.of.values():
        stmt, name = access.stmt, hint_of(access.array).lstrip("~")
        if not any(var in kept or var in recomputed for var in targets(stmt)):
            continue
        if isinstance(stmt, ir.Atomic):
            raise CompileError(
                "the derivative needs this atomic's result, which may differ from one launch to the next",
                stmt.span,
                "compute it in a kernel of its own, and pass it in an array",
            )
        stores = accesses.writes(access.array)
        later = [s for s in stores if id(s.stmt) in kept and accesses.may_follow(access, s)]
        if later and targets(stmt)[0] in recomputed:
            raise CompileError(
                f"the derivative needs this element of '{name}', which line {later[0].stmt.span.line} "
                "may have overwritten by then",
                stmt.span,
                "keep the value in a variable, or write each element once",
            )
        if stores and arrays[access.array].space == "global" and not accesses.follows_a_store(access):
            yield access.array, stmt.span


def _describe(
    kernel: ir.Kernel, backward: ir.Kernel, gradients: Mapping[str, str], needs_before: Collection[str]
) -> str:
    loaded = loaded_arrays(kernel.body)
    written, changed = written_arrays(kernel.body), written_arrays(backward.body)
    lines = [f"The gradient of {kernel.name}. Launch it in the same way."]
    for name, gradient in gradients.items():
        if name not in written:
            lines.append(f"{gradient}: the gradient of {name} is added to it.")
        elif name in loaded:
            lines.append(f"{gradient}: the gradient of the new {name}, which becomes that of the old.")
        else:
            lines.append(
                f"{gradient}: the gradient of {name}{', which is overwritten' * (gradient in changed)}."
            )
    lines += (f"{name} must hold what it did before {kernel.name} ran." for name in needs_before)
    lines += (
        f"{name} is overwritten."
        for name in kernel.arrays
        if name in changed and kernel.arrays[name].space == "global"
    )
    return "\n".join(lines)
