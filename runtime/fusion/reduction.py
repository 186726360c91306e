"""`ff.reduction` and `ff.scan`: an associative function as an op on arrays. See docs/fusion.md."""

from __future__ import annotations

import abc
import functools
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...dsl.definitions import Func
from ..array import DeviceArray, upload
from ..kernel import Kernel
from ..spec import Shape, Spec, spec_for
from . import axes as geometry
from . import stages
from .axes import Axis
from .binding import Argument, are_current, binder, classify_types
from .folding import Fold, Recipe, itself
from .op import Dispatcher, Plan, Request, Run, dense
from .row_kernels import Stage, row_kernel


class Folding(abc.ABC):
    """`home` holds the globals of the module that made it."""

    def __init__(self, recipe: Recipe, home: dict[str, Any] | None = None) -> None:
        self._recipe, self.__name__, self.home = recipe, recipe.name, home
        self._folds: dict[Hashable, Fold] = {}
        # For `fourfold compile`: what `kernel` and `stages` have made.
        self.named_kernels: list[Kernel] = []

    def __repr__(self) -> str:
        return f"<ff.{type(self).__name__.lower()} {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._recipe,)

    @functools.cached_property
    def _bind(self) -> Callable[..., tuple[Any, ...]]:
        return binder(self.__name__, self._recipe.map, self._recipe.indexed)

    @functools.cached_property
    def _dispatch(self) -> Dispatcher:
        return Dispatcher(
            self.__name__, self._recipe.map.source.parameters[self._recipe.indexed :], self._plan
        )

    def result_types(self, /, *args: Any, **named: Any) -> tuple[np.dtype[Any], ...]:
        """The dtype of each result. It takes the map's arguments, where a dtype may stand for an array."""
        return tuple(each.dtype for each in self._fold_like(self._bind(*args, **named)).results)

    def kernel(self, /, *args: Any, per_row: str | Sequence[str] = (), **named: Any) -> Kernel:
        """A kernel that folds each row of matrices, with a block for each. Call this as `result_types`.

        `per_row` names the arrays that have only one element for each row.
        """
        return self._row_kernel(self._bind(*args, **named), "whole", per_row)

    def stages(self, /, *args: Any, per_row: str | Sequence[str] = (), **named: Any) -> tuple[Kernel, Kernel]:
        """As `kernel`, but two kernels to launch in turn, in which several blocks share each row."""
        values = self._bind(*args, **named)
        return self._row_kernel(values, "first", per_row), self._row_kernel(values, "second", per_row)

    def _row_kernel(self, values: Sequence[Any], stage: Stage, per_row: str | Sequence[str]) -> Kernel:
        fold, names = self._fold_like(values), {per_row} if isinstance(per_row, str) else set(per_row)
        arrays = {each.name for each in fold.arguments if each.kind == "each"}
        if unknown := names - arrays:
            raise ValueError(
                f"{self.__name__}: 'per_row' names {min(unknown)!r}, which is no broadcast array"
            )
        if names == arrays:
            raise TypeError(f"{self.__name__}: at least one argument must be a matrix, given by its type")
        self.named_kernels.append(row_kernel(fold, isinstance(self, Scan), stage, names))
        return self.named_kernels[-1]

    def _fold_like(self, values: Sequence[Any]) -> Fold:
        parameters = self._recipe.map.source.parameters[self._recipe.indexed :]
        return self._fold(classify_types(self.__name__, parameters, values))

    def _fold(self, arguments: tuple[Argument, ...]) -> Fold:
        key = tuple(each.key for each in arguments)
        if key not in self._folds or not are_current(self._folds[key].watches):
            self._folds[key] = Fold(self._recipe, arguments)
        return self._folds[key]

    @abc.abstractmethod
    def _plan(self, request: Request) -> Plan: ...

    def _shape(self, request: Request) -> Shape:
        if not request.specs:
            raise TypeError(f"{self.__name__}: at least one argument must be an array")
        shape = geometry.common_shape(
            self.__name__, {name: spec.shape for name, spec in request.specs.items()}
        )
        # This refuses a broadcast with more elements than an index can count.
        return spec_for(request.device, np.dtype(np.uint8), shape, None, 0).shape

    def _chosen(self, axis: int | tuple[int, ...] | None, rank: int) -> list[int]:
        return sorted(range(rank) if axis is None else normalize_axis_tuple(axis, rank, self.__name__))

    def _axes(
        self, shape: Shape, inputs: Sequence[Spec], folded: Sequence[int], results: Shape
    ) -> list[Axis]:
        """As `stages.Work` has them. `results` is the shape of the results, with every axis."""

        def with_strides(k: int, axis: Axis) -> Axis:
            in_index = self._recipe.indexed and k in folded
            index = math.prod(shape[later] for later in folded if later > k) if in_index else 0
            return Axis(
                axis.extent, (*axis.strides, index, math.prod(results[k + 1 :]) if results[k] > 1 else 0)
            )

        return [with_strides(*pair) for pair in enumerate(geometry.axes_of(shape, inputs))]


class Reduction(Folding):
    """Call it with the map's arguments. `axis` and `keepdims` are as in NumPy."""

    def __call__(
        self, /, *args: Any, axis: Any = None, keepdims: bool = False, out: Any = None, **named: Any
    ) -> Any:
        if axis is not None and type(axis) is not int:
            axis = tuple(map(self._integer, axis)) if isinstance(axis, tuple | list) else self._integer(axis)
        return self._dispatch(self._bind(*args, **named), (axis, bool(keepdims)), out)

    def _integer(self, axis: Any) -> int:
        return _axis_number(self.__name__, axis)

    def _plan(self, request: Request) -> Plan:
        (axis, keepdims), shape, fold = request.options, self._shape(request), self._fold(request.arguments)
        folded, inputs = self._chosen(axis, len(shape)), list(request.specs.values())
        kept = tuple(1 if k in folded else extent for k, extent in enumerate(shape))
        count = math.prod(shape[k] for k in folded)
        if not count and self._recipe.identity is None:
            raise ValueError(
                f"{self.__name__}: there is nothing to reduce, and the reduction has no identity"
            )

        def prepare(results: Sequence[Spec]) -> Run:
            if not count:
                return self._of_nothing(fold, results)
            return stages.reduce(fold, inputs, self._axes(shape, inputs, folded, kept), results, count, True)

        final = kept if keepdims else tuple(extent for k, extent in enumerate(shape) if k not in folded)
        results = tuple(dense(request.device, each, final) for each in fold.results)
        return Plan(results, prepare, fold.watches, fold.result_paths == [""])

    def _of_nothing(self, fold: Fold, results: Sequence[Spec]) -> Run:
        pairs = zip(fold.state_types, fold.identity, strict=True)
        states: list[DeviceArray] = [upload(np.asarray(each(n)), results[0].device) for each, n in pairs]
        axes = [Axis(results[0].size, (0,) * (len(states) + 1) + (1,))]
        run = stages.reduce(fold, [state._spec for state in states], axes, results, 0, is_first=False)
        return lambda values, arrays: run([*states, *(values[k] for k in fold.shared_with_finish)], arrays)


class Scan(Folding):
    """Call it with the map's arguments. Each result includes its own element, unless it is `exclusive`."""

    def __call__(self, /, *args: Any, axis: Any = -1, out: Any = None, **named: Any) -> Any:
        axis = axis if type(axis) is int else _axis_number(self.__name__, axis)
        return self._dispatch(self._bind(*args, **named), axis, out)

    def _plan(self, request: Request) -> Plan:
        shape, fold, inputs = (
            self._shape(request),
            self._fold(request.arguments),
            list(request.specs.values()),
        )
        folded = self._chosen(request.options, len(shape))

        def prepare(results: Sequence[Spec]) -> Run:
            work = stages.Work(
                fold, inputs, self._axes(shape, inputs, folded, shape), folded[0], is_first=True
            )
            return stages.scan(work, results, is_last=True)

        results = tuple(dense(request.device, each, shape) for each in fold.results)
        return Plan(results, prepare, fold.watches, fold.result_paths == [""])


def _axis_number(op: str, axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"{op}: an axis must be an integer, not {axis!r}")
    return operator.index(axis)


def _recipe(kind: str, name: str | None, combine: Any, map: Any, finish: Any, **options: Any) -> Recipe:
    for role, given in (("combine", combine), ("map", map or itself), ("finish", finish or itself)):
        if not isinstance(given, Func):
            raise TypeError(f"ff.{kind}: '{role}' must be a function decorated with @ff.func, not {given!r}")
    if options["indexed"] and map is None:
        raise TypeError(f"ff.{kind}: indexed=True needs a map, which takes the index first")
    return Recipe(name or combine.source.function.__name__, combine, map or itself, finish, **options)


def reduction(
    combine: Func[..., Any],
    /,
    *,
    map: Func[..., Any] | None = None,
    finish: Func[..., Any] | None = None,
    identity: Any = None,
    indexed: bool = False,
    commutative: bool = False,
    name: str | None = None,
) -> Reduction:
    """An op that folds `map` of its broadcast arguments with the associative `combine`, and applies `finish`.

    `identity` is needed only to reduce an empty axis. With `indexed`, `map` first takes the element's
    position among those that are folded together. Unless `commutative`, they meet in row-major order.
    """
    options = {"identity": identity, "indexed": bool(indexed), "commutative": bool(commutative)}
    return Reduction(_recipe("reduction", name, combine, map, finish, **options), sys._getframe(1).f_globals)


def scan(
    combine: Func[..., Any],
    /,
    *,
    map: Func[..., Any] | None = None,
    finish: Func[..., Any] | None = None,
    identity: Any = None,
    indexed: bool = False,
    commutative: bool = False,
    exclusive: bool = False,
    name: str | None = None,
) -> Scan:
    """As `reduction`, but the op gives the result for every prefix of one axis.

    With `exclusive`, each prefix ends before its own element, and the first is `identity`.
    """
    if exclusive and identity is None:
        raise TypeError("ff.scan: exclusive=True needs an identity, which is the first result")
    options = {"identity": identity, "indexed": bool(indexed), "commutative": bool(commutative)}
    options["exclusive"] = bool(exclusive)
    return Scan(_recipe("scan", name, combine, map, finish, **options), sys._getframe(1).f_globals)
