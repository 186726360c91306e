"""The gradients of an elementwise function, in one kernel.

The gradient of a broadcast argument is a sum. Each thread walks along one of the summed axes and adds up in
registers, so that only a small array of partial sums is left for a reduction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...dsl.definitions import Func, Parameter, func, grad
from ...dsl.errors import NOWHERE
from ...dsl.types import TYPE_OF_DTYPE, Type
from ..array import DeviceArray
from ..kernel import Kernel
from ..spec import Shape, Spec
from . import axes as geometry
from . import stages
from .axes import Axis
from .binding import Argument, Inputs, array_of, call_text, is_array
from .folding import Fold, Recipe
from .op import Dispatcher, Plan, Request, Run, allocate, dense, kernel_inputs, viewed
from .writer import Writer, subscript

if TYPE_CHECKING:
    from .elementwise import Elementwise, Typed

# The steps of a thread's walk. More make the partial sums smaller, and fewer leave more threads.
_MAX_STEPS, _MAX_STEPS_IN_ROW = 128, 16
_MIN_STEPS = 4
# About as many as a large GPU runs at once, so that no last wave is left half empty.
_ENOUGH_THREADS = {"gpu": 2**17, "cpu": 2**10}
# Runs that a thread takes in each step across rows, where a sum along the last axis can't use the walk.
_SUMMED_SEGMENTS = 4


@dataclass(frozen=True)
class _Form:
    """All that a kernel's text depends on, but for types."""

    rank: int
    # The axes of each broadcast argument, and then of each result's gradient.
    input_axes: tuple[tuple[int, ...], ...]
    # For each gradient: the position of its argument, and the axes that it is not summed along.
    gradients: tuple[tuple[int, tuple[int, ...]], ...]
    # The axis that a thread walks along, if any gradient is summed.
    walked: int | None = None
    # In each step a thread takes `segments` runs, each of `lanes` consecutive elements.
    lanes: int = 1
    segments: int = 1

    def is_summed(self, kept: tuple[int, ...]) -> bool:
        return len(kept) < self.rank


@func
def _add(a: Any, b: Any) -> Any:
    return a + b


@functools.cache
def _sum_of(element: Type) -> Fold:
    recipe = Recipe("partial_sums", _add, commutative=True)
    return Fold(recipe, (Argument(recipe.map.source.parameters[0], "each", element),))


class Backward:
    def __init__(self, op: Elementwise) -> None:
        self._op, self._name = op, f"{op.__name__}.backward"
        self._dispatchers: dict[int, Dispatcher] = {}

    def __call__(
        self, grad_outputs: Any, args: Sequence[Any], wanted: Sequence[bool] | None
    ) -> tuple[Any, ...]:
        grads = grad_outputs if isinstance(grad_outputs, tuple | list) else (grad_outputs,)
        parameters = self._op.source.parameters
        if len(args) != len(parameters) or (wanted is not None and len(wanted) != len(args)):
            raise TypeError(f"{self._name}: give all {len(parameters)} arguments of the function")
        if len(grads) not in self._dispatchers:
            fresh = Writer("", (each.name for each in parameters)).fresh
            extra = [Parameter(fresh("grad_output"), "value", None, None, NOWHERE) for _ in grads]
            self._dispatchers[len(grads)] = Dispatcher(self._name, (*parameters, *extra), self._plan)
        chosen = tuple(
            [k for k, value in enumerate(args) if (wanted is None or wanted[k]) and _holds_floats(value)]
        )
        found = iter(self._dispatchers[len(grads)]((*args, *grads), chosen))
        return tuple([next(found) if k in chosen else None for k in range(len(args))])

    def _plan(self, request: Request) -> Plan:
        count, chosen = len(self._op.source.parameters), request.options
        arguments, grads = request.arguments[:count], request.arguments[count:]
        typed = self._op.typed(arguments)
        own = {each.name: request.specs[each.name] for each in arguments if each.kind == "each"}
        shape = geometry.common_shape(self._name, {name: spec.shape for name, spec in own.items()})
        self._check(typed, grads, request.specs, shape)
        if table := next((arguments[k].name for k in chosen if arguments[k].kind == "table"), None):
            raise TypeError(
                f"{self._name}: '{table}' is indexed by the function, so its gradient needs kernel.backward; "
                "leave it out with gradients(..., wanted=...)"
            )
        results = tuple(
            dense(request.device, arguments[k].type, own[arguments[k].name].shape) for k in chosen
        )

        def prepare(results: Sequence[Spec]) -> Run:
            if not math.prod(shape) or not any(
                _counts(*pair) for pair in zip(grads, typed.results, strict=True)
            ):
                return _clear
            return _prepare(typed, request, shape, results)

        return Plan(results, prepare, typed.watches, is_single=False)

    def _check(self, typed: Typed, grads: Sequence[Argument], specs: dict[str, Spec], shape: Shape) -> None:
        if len(grads) != len(typed.results):
            raise ValueError(
                f"{self._name}: give a gradient, or None, for each of {len(typed.results)} results"
            )
        for given, result in zip(grads, typed.results, strict=True):
            if given.kind == "each" and (found := specs[given.name].shape) != shape:
                raise ValueError(f"{self._name}: a result's gradient must have shape {shape}, not {found}")
            if given.kind == "each" and result.is_float and given.type.computed is not result.computed:
                raise TypeError(f"{self._name}: a result's gradient must hold {result}, not {given.type}")


def _holds_floats(value: Any) -> bool:
    if type(value) is not DeviceArray and not is_array(value):
        return False
    element = TYPE_OF_DTYPE.get(value.dtype)
    return element.is_float if element else bool(getattr(value.dtype, "is_floating_point", False))


def _counts(given: Argument, result: Type) -> bool:
    return given.kind != "const" and result.is_float


def _clear(values: Sequence[Any], results: Sequence[DeviceArray]) -> None:
    for result in results:
        result[...] = 0


def _prepare(typed: Typed, request: Request, shape: Shape, results: Sequence[Spec]) -> Run:
    specs = list(request.specs.values())
    single = Axis(1, (0,) * len(specs) + (1,) * len(results))
    axes = geometry.merged(geometry.axes_of(shape, [*specs, *results])) or [single]
    geometry.check_rank(typed.op.__name__, len(axes))
    views = [geometry.view_along(spec, axes, k) for k, spec in enumerate((*specs, *results))]
    kept = [geometry.varying(axes, k) for k in range(len(views))]
    form = _Form(
        len(axes), tuple(kept[: len(specs)]), tuple(zip(request.options, kept[len(specs) :], strict=True))
    )
    grid = [axis.extent for axis in axes]
    if any(map(form.is_summed, kept[len(specs) :])):
        full = [spec for spec, own in zip(views, kept, strict=True) if len(own) == len(axes)]
        form, grid = _with_walk(form, grid, full or views, request.device.kind)
    grads = request.arguments[len(typed.arguments) :]
    key = "backward", form, tuple(each.key for each in grads)
    if key not in typed.kernels:
        typed.kernels[key] = _Text(typed, grads, form).kernel()
    launch, inputs, threads = typed.kernels[key]._call, kernel_inputs(request.arguments, views), tuple(grid)
    outs = views[len(specs) :]
    sums = {
        k: _partial_sums(outs[k], [Axis(a.extent, (a.strides[len(specs) + k],)) for a in axes], grid)
        for k, (_, own) in enumerate(form.gradients)
        if form.is_summed(own)
    }
    runs = [*(axis.extent for axis in axes[:-1]), axes[-1].extent // form.lanes]
    walk = [] if form.walked is None else [runs[form.walked]]

    def run(values: Sequence[Any], arrays: Sequence[DeviceArray]) -> None:
        targets = list(map(viewed, arrays, outs))
        written = [allocate(sums[k][0]) if k in sums else target for k, target in enumerate(targets)]
        launch(*inputs(values), *written, *walk, threads=threads)
        for k, (_, add_up) in sums.items():
            add_up((written[k],), (targets[k],))

    return run


def _partial_sums(gradient: Spec, axes: Sequence[Axis], grid: Sequence[int]) -> tuple[Spec, Run]:
    """An array with a sum from each thread, and what adds those up. `axes` have the gradient's strides."""
    shape = tuple(axis.extent if axis.strides[0] else n for axis, n in zip(axes, grid, strict=True))
    element = TYPE_OF_DTYPE[gradient.dtype].computed
    sums = dense(gradient.device, element, shape)
    left = [Axis(shape[k], (sums.strides[k], 0, *axis.strides)) for k, axis in enumerate(axes)]
    return sums, stages.reduce(_sum_of(element), [sums], left, [gradient], 0, is_first=False)


def _with_walk(
    form: _Form, extents: list[int], largest: Sequence[Spec], kind: str
) -> tuple[_Form, list[int]]:
    """The form and the grid that leave the least in partial sums."""
    last = form.rank - 1
    widest = 16 // min(max(spec.dtype.itemsize for spec in largest), 8)
    lanes = math.gcd(extents[last], widest)
    runs = [*extents[:last], extents[last] // lanes]
    steps = min(max(math.prod(runs) // _ENOUGH_THREADS[kind], _MIN_STEPS), _MAX_STEPS)
    summed = [kept for _, kept in form.gradients if form.is_summed(kept)]

    def grid_for(walked: int) -> list[int]:
        # A GPU reads whole cache lines only if enough neighbouring threads share a row.
        least, most = (min(runs[last], 8), min(steps, _MAX_STEPS_IN_ROW)) if walked == last else (1, steps)
        return [max(least, -(-extent // most)) if a == walked else extent for a, extent in enumerate(runs)]

    def partial_size(walked: int) -> int:
        grid = grid_for(walked)
        return sum(
            math.prod(extents[a] if a in kept else grid[a] for a in range(form.rank)) for kept in summed
        )

    walked = min(range(form.rank), key=partial_size)
    is_left_out = any(last not in kept and walked in kept for kept in summed)
    grid, segments = grid_for(walked), _SUMMED_SEGMENTS if is_left_out else 1
    if walked == last or grid[last] % segments or grid[last] < 8 * segments:
        segments = 1
    grid[last] //= segments
    return replace(form, walked=walked, lanes=lanes, segments=segments), grid


def _derivative(typed: Typed, grads: Sequence[Argument], positions: Sequence[int]) -> Func[..., Any]:
    """A function of the arguments and of the results' gradients, that gives a tuple of gradients."""
    passed = [each for each in (*typed.arguments, *grads) if each.kind != "const"]
    writer = Writer(f"{typed.op.__name__}_weighted", (each.name for each in passed))
    for each in passed:
        writer.parameter(each.name)
    values = [a.text(writer) for a in typed.arguments]
    result = writer.let("result", call_text(writer, typed.op, values))
    triples = zip(grads, typed.results, typed.paths, strict=True)
    writer.line(
        "return " + " + ".join(f"{g.name} * {result}{path}" for g, t, path in triples if _counts(g, t))
    )
    numbers = tuple(passed.index(typed.arguments[position]) for position in positions)
    return grad(func(writer.function()), argnum=numbers)


class _Text:
    """The kernel takes the arguments, the results' gradients, its own outputs, and where a walk stops."""

    def __init__(self, typed: Typed, grads: Sequence[Argument], form: _Form) -> None:
        self._form, self._arguments, self._fast_math = form, (*typed.arguments, *grads), typed.op.fast_math
        names = (each.name for each in self._arguments if each.kind != "const")
        self._writer = writer = Writer(f"{typed.op.__name__}_backward", names)
        self._inputs, self._outs = Inputs(writer, self._arguments), []
        self._derivative = writer.outside(
            "derivative", _derivative(typed, grads, [k for k, _ in form.gradients])
        )
        for position, kept in form.gradients:
            argument = self._arguments[position]
            stored = argument.type.computed if form.is_summed(kept) else argument.type
            self._outs.append(writer.parameter(writer.fresh(f"d{argument.name}"), array_of(stored)))
        self._ids = writer.positions("global_id", form.rank)
        # The variable that sums each element of a gradient along the walk.
        self._totals: dict[tuple[int, tuple[str, ...]], str] = {}

    def kernel(self) -> Kernel:
        if self._form.walked is None:
            self._step(self._ids)
        else:
            self._walk(self._form.walked)
        return self._writer.kernel(fast_math=self._fast_math)

    def _walk(self, walked: int) -> None:
        writer, ids = self._writer, self._ids
        stop, position = writer.parameter(writer.fresh("stop"), int), writer.fresh("position")
        for k, (_, kept) in enumerate(self._form.gradients):
            for cell in () if walked in kept else self._cells(ids, kept):
                self._totals[k, cell] = writer.let("total", "0.0")
        with writer.block(f"for {position} in range({ids[walked]}, {stop}, {writer.ff}.grid_size({walked}))"):
            self._step([position if axis == walked else each for axis, each in enumerate(ids)])
        for (k, cell), total in self._totals.items():
            writer.line(f"{subscript(self._outs[k], cell)} = {total}")

    def _places(self, at: Sequence[str]) -> list[list[str]]:
        """The indices of each element that a thread takes in one step."""
        form, apart = self._form, f"{self._writer.ff}.grid_size({self._form.rank - 1})"
        if form.walked is None:
            return [list(at)]
        runs = [at[-1], *(f"({at[-1]} + {k} * {apart})" for k in range(1, form.segments))]
        return [[*at[:-1], f"{run} * {form.lanes} + {lane}"] for run in runs for lane in range(form.lanes)]

    def _cells(self, at: Sequence[str], kept: tuple[int, ...]) -> dict[tuple[str, ...], list[int]]:
        """For each element of a gradient that a step adds to, which of the step's places do."""
        found: dict[tuple[str, ...], list[int]] = {}
        for k, place in enumerate(self._places(at)):
            cell = tuple(index if axis in kept else self._ids[axis] for axis, index in enumerate(place))
            found.setdefault(cell, []).append(k)
        return found

    def _step(self, at: Sequence[str]) -> None:
        writer, slopes = self._writer, []
        # All loads come first, so that nothing keeps them from merging into vectors.
        for values in [self._inputs.loaded(self._form.input_axes, place) for place in self._places(at)]:
            passed = (text for a, text in zip(self._arguments, values, strict=True) if a.kind != "const")
            slopes.append(writer.let("slopes", f"{self._derivative}({', '.join(passed)})"))
        for k, (_, kept) in enumerate(self._form.gradients):
            for cell, members in self._cells(at, kept).items():
                value = " + ".join(f"{slopes[member]}[{k}]" for member in members)
                total = self._totals.get((k, cell))
                writer.line(f"{total} += {value}" if total else f"{subscript(self._outs[k], cell)} = {value}")
