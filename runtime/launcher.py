"""Calling a kernel from Python.

A call whose arrays look like those of an earlier one finds its plan in a single dictionary look-up.
"""

from __future__ import annotations

import abc
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ..dsl.frontend.builder import Watch
from ..dsl.frontend.values import constant_key
from .checks import check_array, launch_grid, scalar_values
from .instance import MAX_PLANS, Instance
from .interop import Transfer
from .plan import Plan, tuple_getter

_Getter = Callable[[Sequence[Any]], Sequence[Any]]


class Launcher(abc.ABC):
    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._plans: dict[Hashable, tuple[Plan, tuple[Watch, ...]]] = {}
        # Set by the first call, so that defining a kernel costs nothing.
        self._arity = -1
        self._arrays: _Getter
        self._scalars: _Getter
        self._constants: _Getter

    @abc.abstractmethod
    def _describe(self) -> tuple[inspect.Signature, Mapping[str, str]]:
        """The arguments of a call, and the kind of each: "array", "value" or "const"."""

    @abc.abstractmethod
    def _instance(self, arguments: Mapping[str, Any]) -> Instance: ...

    def __call__(self, /, *args: Any, threads: Any = None, blocks: Any = None, **named: Any) -> None:
        """Launch, without waiting. Give `threads` for independent threads, `blocks` for cooperating ones."""
        if named or len(args) != self._arity:
            args = self._bind(args, named)
        arrays, constants = self._arrays(args), self._constants(args)
        try:
            key = threads, blocks, constants and constant_key(constants), *[array._spec for array in arrays]
            plan, watches = self._plans[key]
        except (AttributeError, KeyError, TypeError):
            return self._first_call(args, threads, blocks)
        for read, value in watches:
            if read() is not value:
                return self._first_call(args, threads, blocks)
        if len({array._buffer for array in arrays if array._buffer.owner is None}) != len(arrays):
            return self._first_call(args, threads, blocks)
        return plan(arrays, self._scalars(args))

    def _bind(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        if self._arity < 0:
            self._python_signature, kinds = self._describe()
            self._arrays, self._scalars, self._constants = (
                tuple_getter([position for position, kind in enumerate(kinds.values()) if kind == wanted])
                for wanted in ("array", "value", "const")
            )
            self._names = tuple(kinds)
            self._defaults = {
                name: p.default
                for name, p in self._python_signature.parameters.items()
                if p.default is not p.empty
            }
            self._arity = len(kinds)
        rest = self._names[len(args) :]
        available = self._defaults | dict(named)
        if (
            len(args) > self._arity
            or not all(name in rest for name in named)
            or not all(n in available for n in rest)
        ):
            try:
                self._python_signature.bind(*args, **named)
            except TypeError as error:
                raise TypeError(f"{self.__name__}: {error}") from None
        return *args, *[available[name] for name in rest]

    def _first_call(self, args: tuple[Any, ...], threads: Any, blocks: Any) -> None:
        arguments = dict(zip(self._names, args, strict=True))
        instance = self._instance(arguments)
        signature = instance.signature
        for argument in signature.arrays:
            check_array(signature.name, argument, arguments[argument.name])
        grid = launch_grid(signature, threads, blocks)
        given = {argument.name: arguments[argument.name] for argument in signature.arrays}
        if 0 in grid:
            scalar_values(signature.name, signature.scalars, self._scalars(args))
            return
        transfer = Transfer(given, [argument.name for argument in signature.arrays if argument.is_written])
        arrays = [transfer.arrays[name] for name in given]
        plan = instance.launch(transfer.device, arrays, self._scalars(args), grid)
        transfer.finish()
        if plan and arrays and all(isinstance(extents, int | tuple | None) for extents in (threads, blocks)):
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            constants = self._constants(args)
            key = threads, blocks, constants and constant_key(constants), *[array._spec for array in arrays]
            self._plans[key] = plan, tuple((read, read()) for read, _ in instance.watches)
