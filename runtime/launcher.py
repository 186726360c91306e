"""Calling a kernel from Python.

There are three ways in, each slower than the one before. The function of fast_call.py takes device arrays
in buffers of their own. `_other_call` adds CUDA tensors and arrays that share memory. Both only repeat
launches that `_first_call` has checked and planned, and leave it all that has to be copied to the device.
"""

from __future__ import annotations

import abc
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from .array import DeviceArray
from .checks import check_array, extents_of, launch_grid, scalar_values
from .fast_call import make_call
from .instance import MAX_PLANS, Instance
from .interop import Transfer, as_pairs
from .plan import Plan
from .scalars import Scalar
from .spec import COMPLEX64, Spec
from .steps import OBSERVED
from .tensors import try_borrow

if TYPE_CHECKING:
    from ..dsl.frontend.builder import Watch

Extents = SupportsIndex | Sequence[SupportsIndex]
_MAX_OVERLAPS = 64


class _Site:
    """The launches of one instance that have one grid and the same specs."""

    def __init__(self, instance: Instance, specs: Sequence[Spec]) -> None:
        self.instance, self.device = instance, specs[0].device
        self.written = [position for position, is_written in enumerate(instance.written) if is_written]
        self.watches: tuple[Watch, ...] = ()
        # Pairs that must not overlap unnoticed, and the distances between their addresses at which they do.
        self._pairs = [
            (i, j, specs[i].reach[0] - specs[j].reach[1], specs[i].reach[1] - specs[j].reach[0])
            for i, j in itertools.combinations(range(len(specs)), 2)
            if instance.written[i] or instance.written[j]
        ]
        self.plans: dict[tuple[int, ...], Plan] = {}

    def overlap(self, arrays: Sequence[DeviceArray]) -> tuple[int, ...]:
        """Empty if no written array shares memory. Otherwise it is equal only for arrays that share alike."""
        if type(arrays[0]._handle) is int:
            for i, j, low, high in self._pairs:
                if low < arrays[j]._handle - arrays[i]._handle < high:
                    return tuple([array._handle - arrays[i]._handle for array in arrays])
            return ()
        buffers = [array._buffer for array in arrays]
        for i, j, _, _ in self._pairs:
            if buffers[i] is buffers[j]:
                return tuple(map(buffers.index, buffers))
        return ()


class Launcher(abc.ABC):
    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._plans: dict[Hashable, tuple[Plan, tuple[Watch, ...]]] = {}
        self._sites: dict[Hashable, _Site] = {}

    @abc.abstractmethod
    def _describe(self) -> tuple[inspect.Signature, Mapping[str, str]]:
        """The arguments of a call, and the kind of each.

        That is "array", "value", "const", or "generic" for a value whose type chooses the instance.
        """

    @abc.abstractmethod
    def _instance(self, arguments: Mapping[str, Any]) -> Instance: ...

    @functools.cached_property
    def _call(self) -> Callable[..., None]:
        """Made at the first call, so that defining a kernel costs nothing."""
        signature, kinds = self._describe()
        self._names = tuple(kinds)
        self._generic_names = [name for name, kind in kinds.items() if kind == "generic"]
        return make_call(self.__name__, signature, kinds, self._plans, self._other_call)

    if TYPE_CHECKING:

        def __call__(
            self, /, *args: Any, threads: Extents | None = None, blocks: Extents | None = None, **named: Any
        ) -> None:
            """Launch, without waiting. Give `threads` for independent threads, or else `blocks`."""

    else:
        # A method that passed the arguments on would add a frame to every launch.
        __call__ = property(operator.attrgetter("_call"))
        __iter__ = None

        def __getitem__(self, grid: object) -> NoReturn:
            name = self.__name__
            raise TypeError(
                f"{name}: launch it as {name}(..., threads=n) or {name}(..., blocks=n), with no []"
            )

    def _other_call(
        self,
        args: Sequence[Any],
        given: Sequence[Any],
        scalars: Sequence[Any],
        threads: Any,
        blocks: Any,
        choices: tuple[Hashable, ...],
    ) -> None:
        key = [_plain(threads), _plain(blocks), choices]
        arrays = []
        for value in given:
            array = value if type(value) is DeviceArray else try_borrow(value)
            if array is None:
                return self._first_call(args, scalars, threads, blocks, choices)
            arrays.append(array)
            key.append(array._spec)
        site = self._sites.get(tuple(key))
        plan = site and site.plans.get(site.overlap(arrays))
        for read, value in site.watches if site else ():
            if read() is not value:
                plan = None
        if not (site and plan):
            return self._first_call(args, scalars, threads, blocks, choices)
        for array in arrays:
            if array._buffer.owner is not None:
                array._buffer.before_use(site.device)
        plan(arrays, scalars)
        for position in site.written:
            arrays[position]._buffer.after_write()

    def _first_call(
        self,
        args: Sequence[Any],
        scalars: Sequence[Any],
        threads: Any,
        blocks: Any,
        choices: tuple[Hashable, ...],
    ) -> None:
        arguments = dict(zip(self._names, args, strict=True))
        # A generic parameter takes its type from its value.
        typed = {
            name: arguments[name]._type.dtype.type(0)
            for name in self._generic_names
            if isinstance(arguments[name], Scalar)
        }
        instance = self._instance(arguments | typed)
        signature = instance.signature
        originals = [arguments[argument.name] for argument in signature.arrays]
        for argument in signature.arrays:
            if argument.fields == ("f32", "f32"):
                arguments[argument.name] = as_pairs(argument.name, arguments[argument.name])
            check_array(signature.name, argument, arguments[argument.name])
        grid = launch_grid(signature, threads, blocks)
        if 0 in grid:
            scalar_values(signature.name, signature.scalars, scalars)
            return
        given = {argument.name: arguments[argument.name] for argument in signature.arrays}
        written = [argument.name for argument in signature.arrays if argument.is_written]
        transfer = Transfer(given, written)
        arrays = [transfer.arrays[name] for name in given]
        plan = instance.launch(transfer.device, arrays, scalars, grid)
        for name in written:
            transfer.arrays[name]._buffer.after_write()
        transfer.finish()
        if plan and arrays and choices[0] != OBSERVED:
            if paired := [k for k, value in enumerate(given.values()) if value is not originals[k]]:
                plan, arrays = _taking_complex(plan, arrays, originals, paired)
            self._remember((_plain(threads), _plain(blocks), choices), instance, arrays, plan)

    def _remember(
        self, head: tuple[Hashable, ...], instance: Instance, arrays: Sequence[DeviceArray], plan: Plan
    ) -> None:
        specs = [array._spec for array in arrays]
        key = *head, *specs
        site = self._sites.get(key)
        if site is None or site.instance is not instance or len(site.plans) >= _MAX_OVERLAPS:
            if len(self._sites) >= MAX_PLANS:
                self._sites.clear()
                self._plans.clear()
            site = self._sites[key] = _Site(instance, specs)
        site.watches = tuple((read, read()) for read, _ in instance.watches)
        overlap = site.overlap(arrays)
        site.plans[overlap] = plan
        if not overlap:
            self._plans[key] = plan, site.watches


def _taking_complex(
    plan: Plan, arrays: Sequence[DeviceArray], originals: Sequence[Any], paired: Sequence[int]
) -> tuple[Plan, list[DeviceArray]]:
    """The plan and its arrays as later calls will give them: complex, where it was made for their pairs."""
    specs = {k: arrays[k]._spec for k in paired}

    def run(given: Sequence[DeviceArray], scalars: Sequence[Any]) -> None:
        plan([DeviceArray(a._buffer, specs[k]) if k in specs else a for k, a in enumerate(given)], scalars)

    # Plans are found by the identity of specs, which a view back to complex would not have.
    later = list(arrays)
    for k in paired:
        own = originals[k] if type(originals[k]) is DeviceArray else try_borrow(originals[k])
        later[k] = arrays[k].view(COMPLEX64)[..., 0] if own is None else own
    return run, later


def _plain(extents: Any) -> Hashable:
    """`threads` or `blocks` in Python's own integers. An invalid value gives what equals nothing."""
    if extents is None or type(extents) is int:
        return extents
    try:
        grid = extents_of(extents)
    except TypeError:
        return object()
    return grid if isinstance(extents, Sequence) else grid[0]
