"""Elementwise ops that choose their types for each call, as NumPy's ufuncs do. The op library makes them.

They are dispatched and launched as `ff.elementwise` functions are. Their kernels also convert each operand,
and take complex64 as `ff.vec2`.
"""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...dsl.definitions import Parameter
from ...dsl.errors import Span
from ...dsl.types import BOOL, F32, TYPE_OF_DTYPE
from ...dsl.vectors import vector
from ..array import DeviceArray, element_dtype
from ..device import Device
from ..interop import check_writable, held_dtype, host_array
from ..kernel import Kernel
from ..scalars import Scalar
from ..spec import COMPLEX64, DTYPE_NAMES, Shape, Spec, can_assign, spec_for, view_spec
from . import axes as geometry
from .binding import array_of, is_array
from .conversions import Converter, number_converter
from .launches import Launch, arrange
from .op import Dispatcher, Plan, Run
from .writer import Writer, subscript

# What an operand holds: a dtype; `int`, `float` or `complex` for a number that follows the others; or None.
Kind = Any


@dataclass(frozen=True)
class Loop:
    """How an op computes for operands of given kinds."""

    # None gives the first operand, once converted.
    function: Any
    # What each operand is converted to. One that is None stays so.
    operands: tuple[np.dtype[Any], ...]
    result: np.dtype[Any]
    # Whether the function gets signed integers as unsigned ones, whose arithmetic wraps.
    wraps: bool = False
    # By position, what to do to a Python number before it is converted.
    adjust: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict, compare=False)


# Takes the kinds, and the names of the device's 64-bit types. A `TypeError` says what it can't take.
Choose = Callable[[tuple[Kind, ...], Any], Loop]


@dataclass(frozen=True)
class _Operand:
    """How a kernel gets an operand: from an array of `dtype`, as a number, or from its own result."""

    dtype: np.dtype[Any]
    axes: tuple[int, ...] | None = None
    is_result: bool = False


class Ufunc(Dispatcher):
    """An op on arrays and numbers that broadcast. See docs/elementwise.md."""

    def __init__(self, name: str, operands: str, choose: Choose, doc: str) -> None:
        """`operands` has their names, with spaces between."""
        self.__name__ = self.__qualname__ = name
        self.__doc__, self._choose, self.operands = doc, choose, operands.split()
        self._kernels: dict[Hashable, Kernel] = {}
        super().__init__(name, [Parameter(each, "value", None, None, Span()) for each in self.operands], None)

    def __repr__(self) -> str:
        return f"<op {self.__name__}{self.__signature__}>"

    @property
    def __signature__(self) -> inspect.Signature:
        make = inspect.Parameter
        operands = [make(name, make.POSITIONAL_ONLY) for name in self.operands]
        return inspect.Signature([*operands, make("out", make.KEYWORD_ONLY, default=None)])

    def __call__(self, *values: Any, out: Any = None) -> Any:
        key: tuple[Any, ...] = ()
        for value in values:
            key += (value._spec if type(value) is DeviceArray else type(value),)
        if out is not None:
            key += (type(out) is DeviceArray and out._spec, "out")
        if (found := self._quick.get(key)) is None:
            return self._general(self._checked(values, out), None, out, key)
        plan, run = found
        if out is None:
            (spec,) = plan.results
            out = DeviceArray(spec.device.pool.take(spec.reach[1]), spec)
        else:
            for value in values:
                if (
                    value is not out
                    and type(value) is DeviceArray
                    and not self._may_write(plan, 0, value, out)
                ):
                    return self._general(values, None, out, key)
        run(values, (out,))
        return out

    def kernel(self, *dtypes: Any) -> Kernel:
        """For export: the kernel on arrays of one axis, with the result last. `float` stands for a number."""
        kinds: tuple[Kind, ...] = tuple(each if each is float else element_dtype(each) for each in dtypes)
        loop = self._choose(kinds, ())
        pairs = zip(kinds, loop.operands, strict=True)
        operands = tuple(_Operand(to) if kind is float else _Operand(kind, (0,)) for kind, to in pairs)
        return self._write(loop, operands, loop.result, 1)

    def _checked(self, values: Sequence[Any], out: Any) -> list[Any]:
        if len(values) != len(self.operands):
            raise TypeError(f"{self.__name__} takes {self.__signature__}, not {len(values)} arguments")
        arrays = [host_array(value) if isinstance(value, list | tuple) else value for value in values]
        if not any(map(is_array, (*arrays, out))):
            raise TypeError(f"{self.__name__}: one of the arguments must be an array")
        return arrays

    def _shape_of_out(self, out: Any) -> Shape:
        try:
            held_dtype("out", out)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        return tuple(out.shape)

    def _check_out(self, out: Any, spec: Spec) -> None:
        if not can_assign(spec.dtype, out.dtype):
            result, held = DTYPE_NAMES[spec.dtype], DTYPE_NAMES[out.dtype]
            raise TypeError(f"{self.__name__}: the result is {result}, so 'out' can't hold {held}")
        if out.shape != spec.shape:
            raise ValueError(f"{self.__name__}: 'out' must have shape {spec.shape}, not {out.shape}")
        check_writable("out", out)

    def _kind(self, name: str, value: Any, has_floats: bool) -> Kind:
        if value is None or type(value) is DeviceArray:
            return None if value is None else value.dtype
        if isinstance(value, Scalar):
            # The host can't tell whether its later values will fit a narrower integer.
            return float if value._type.is_float else int if has_floats else value._type.dtype
        if isinstance(value, bool):
            return BOOL.dtype
        if isinstance(value, np.generic) and value.dtype in DTYPE_NAMES and value.dtype not in ("i8", "f8"):
            return value.dtype
        for kind, weak in ((numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex)):
            if isinstance(value, kind):
                return weak
        raise TypeError(f"'{name}' must be an array or a number, not {type(value).__name__}")

    def _new_plan(self, device: Device, values: Sequence[Any], options: Any, outs: tuple[Shape, ...]) -> Plan:
        given = dict(zip(self.operands, values, strict=True))
        specs = {name: value._spec for name, value in given.items() if type(value) is DeviceArray}
        has_floats = any(spec.dtype.kind not in "biu" for spec in specs.values())
        try:
            kinds = tuple(self._kind(name, value, has_floats) for name, value in given.items())
            loop = self._choose(kinds, device.limits.wide_types)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        shapes = {name: spec.shape for name, spec in specs.items()}
        shape = geometry.common_shape(self.__name__, shapes | {"out": next(iter(outs), ())})
        # A plan must not keep the arrays alive.
        forms = [value._spec if type(value) is DeviceArray else type(value) for value in values]

        def prepare(results: Sequence[Spec]) -> Run:
            apart = self._run(loop, forms, results[0], False)
            if forms[0] is not results[0]:
                return apart
            # A launch that is given one buffer twice takes longer.
            in_place = self._run(loop, forms, results[0], True)
            return lambda values, arrays: (in_place if values[0] is arrays[0] else apart)(values, arrays)

        return Plan((spec_for(device, loop.result, shape, None, 0),), prepare, (), True, in_place=True)

    def _run(self, loop: Loop, forms: Sequence[Any], result: Spec, first_is_result: bool) -> Run:
        """Each form is the spec of an array, or the class of anything else."""
        arranged = arrange(self.__name__, result.shape, [f for f in forms if type(f) is Spec], [result])
        views = iter([view_spec(v, "pairs", None) if v.dtype == COMPLEX64 else v for v in arranged.views])
        axes_of_each, launch = iter(arranged.axes_of_each), Launch()
        operands: list[_Operand | None] = []
        for k, (form, to) in enumerate(zip(forms, loop.operands, strict=True)):
            if type(form) is Spec:
                operands.append(_Operand(form.dtype, next(axes_of_each), first_is_result and k == 0))
                view = next(views)
                if k or not first_is_result:
                    launch.array(k, form, view)
            elif form is type(None):
                operands.append(None)
            elif issubclass(form, Scalar):
                operands.append(_Operand(form._type.dtype))
                launch.value(k)
            else:
                operands.append(_Operand(to))
                where = f"{self.__name__}: '{self.operands[k]}'"
                for part in ("real", "imag") if to == COMPLEX64 else (None,):
                    launch.value(k, number_converter(where, form, to, part, loop.adjust.get(k)))
        launch.array(0, result, next(views), is_result=True)
        key = loop, tuple(operands), result.dtype, len(arranged.extents)
        if key not in self._kernels:
            self._kernels[key] = self._write(*key)
        return launch.of(self._kernels[key], arranged.extents)

    def _write(
        self, loop: Loop, operands: Sequence[_Operand | None], stored: np.dtype[Any], rank: int
    ) -> Kernel:
        writer = Writer(self.__name__, (*self.operands, "out"))
        convert, indices, texts = Converter(writer), writer.positions("global_id", rank), []
        for name, operand, to in zip(self.operands, operands, loop.operands, strict=True):
            if operand is None:
                texts.append("None")
                continue
            if operand.is_result:
                text = subscript("out", indices)
            elif operand.axes is not None:
                writer.parameter(name, _array_of(operand.dtype))
                text = subscript(name, (indices[k] for k in operand.axes))
            elif operand.dtype == COMPLEX64:
                parts = [writer.parameter(writer.fresh(f"{name}_{part}"), F32) for part in ("real", "imag")]
                text = f"{writer.ff}.vec2({', '.join(parts)})"
            else:
                text = writer.parameter(name, TYPE_OF_DTYPE[operand.dtype].computed)
            texts.append(convert.operand(text, operand.dtype, to, loop.wraps))
        writer.parameter("out", _array_of(stored))
        result = texts[0]
        if loop.function is not None:
            result = f"{writer.outside('function', loop.function)}({', '.join(texts)})"
        writer.line(f"{subscript('out', indices)} = {convert.result(result, loop.result, stored)}")
        return writer.kernel(doc=self.__doc__)


def _array_of(dtype: np.dtype[Any]) -> Any:
    element: Any = vector(F32, 2) if dtype == COMPLEX64 else TYPE_OF_DTYPE[dtype]
    return array_of(element)
