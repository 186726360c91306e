"""Converting the operands of a `Ufunc`: elements in its kernel, and Python's numbers on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...dsl import language as ff
from ...dsl.definitions import func
from ...dsl.types import BOOL, F32, F64, TYPE_OF_DTYPE, Type
from ..spec import COMPLEX64
from .writer import Writer

_F32_MAX = float(np.finfo(np.float32).max)


@func
def rounded_to_odd(x: ff.f64) -> ff.f32:
    """An f32 that rounds to 16 bits as `x` itself would."""
    near = ff.f32(x)
    if ff.f64(near) == x or not ff.isfinite(near):
        return near
    towards_zero = ff.bitcast(near, ff.u32) - ff.u32(abs(ff.f64(near)) > abs(x))
    odd: float = ff.bitcast(towards_zero | 1, ff.f32)
    return odd


class Converter:
    """Gives the text of conversions, in a kernel that is being written."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def _cast(self, text: str, to: Type) -> str:
        return f"{self._writer.outside(f'to_{to}', to)}({text})"

    def _converted(self, text: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
        if source == target:
            return text
        if source == COMPLEX64:
            assert target == BOOL.dtype
            return f"any({text})"
        if target == COMPLEX64:
            return f"{self._writer.ff}.vec2({text}, 0.0)"
        held, to = TYPE_OF_DTYPE[source], TYPE_OF_DTYPE[target]
        if held is F64 and to.is_float and to.is_narrow:
            text = f"{self._writer.outside('rounded_to_odd', rounded_to_odd)}({text})"
        # A store rounds a float by itself.
        to = to.computed if to.is_float or np.can_cast(source, target) else to
        return text if to is held.computed else self._cast(text, to)

    def operand(self, text: str, source: np.dtype[Any], target: np.dtype[Any], wraps: bool) -> str:
        if wraps and target.kind in "iu":
            return self._cast(text, TYPE_OF_DTYPE[target].computed.unsigned)
        return self._converted(text, source, target)

    def result(self, text: str, result: np.dtype[Any], stored: np.dtype[Any]) -> str:
        """A function may give an integer or bool in any width, but a float only in the one it computes."""
        if result.kind in "biu" or (result != stored and result != COMPLEX64):
            text = self._cast(text, TYPE_OF_DTYPE[result])
        return self._converted(text, result, stored)


def number_converter(
    where: str, given: type, to: np.dtype[Any], part: str | None, adjust: Callable[[Any], Any] | None
) -> Callable[[Any], Any]:
    """From a number of the class `given` to a kernel's argument. Of a complex number, it gives one part."""
    if part is not None:
        convert = number_converter(where, float, F32.dtype, None, None)
        return lambda number: convert(getattr(complex(number), part))
    scalar = TYPE_OF_DTYPE[to]
    if scalar is BOOL:
        return bool
    if scalar.is_float:
        # NumPy rounds it, and warns if that overflows. Packing an f32 rounds it too, and is quicker.
        largest, rounded = _F32_MAX if scalar.size >= 4 else -1.0, to.type
        if given in (int, float):
            return lambda number: number if abs(number) <= largest else float(rounded(float(number)))
        return lambda number: float(rounded(float(number)))
    low, high = scalar.bounds

    def checked(number: Any) -> int:
        whole = int(number) if adjust is None else adjust(int(number))
        if not low <= whole <= high:
            raise OverflowError(f"{where} is {number}, which does not fit in {scalar}; cast the array first")
        return whole

    return checked
