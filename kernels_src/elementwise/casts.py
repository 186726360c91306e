"""Changing an array's type, and taking complex numbers apart and together."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Loop, Ufunc, f16, f32, i32

from . import complex_maths
from .promotion import BOOL, COMPLEX, F32, Choose, Kinds, Wide, check_present, is_complex, like
from .signatures import Binary, Unary
from .unary import same

__all__ = ["angle", "astype", "complex", "conj", "imag", "real"]


@ff.func
def zero(x: Any) -> Any:
    return type(x)(0)


@ff.func
def real_angle(x: Any) -> Any:
    return ff.atan2(0.0, x)


@ff.func
def paired(real: Any, imag: Any) -> ff.vec2:
    return ff.vec2(real, imag)


def _part(of_complex: Any, of_real: Choose) -> Choose:
    return lambda kinds, wide: (
        Loop(of_complex, (COMPLEX,), F32) if is_complex(kinds[0]) else of_real(kinds, wide)
    )


def _complex_loop(kinds: Kinds, wide: Wide) -> Loop:
    check_present(kinds)
    if any(map(is_complex, kinds)):
        raise TypeError("the two parts must be real")
    return Loop(paired, (F32, F32), COMPLEX)


@functools.cache
def _cast_to(dtype: np.dtype[Any]) -> Ufunc:
    def choose(kinds: Kinds, wide: Wide) -> Loop:
        check_present(kinds)
        if is_complex(kinds[0]) and dtype not in (COMPLEX, BOOL):
            raise TypeError(f"complex64 would lose its imaginary part in {dtype}; cast its .real or abs()")
        return Loop(None, (dtype,), dtype)

    return Ufunc("astype", "x", choose, f"x as {dtype}.")


conj: Unary = Ufunc("conj", "z", like(None, same, complex=complex_maths.conjugate), "The complex conjugate.")
real: Unary = Ufunc("real", "z", _part(complex_maths.real_part, like(None, same)), "The real part.")
imag: Unary = Ufunc("imag", "z", _part(complex_maths.imaginary_part, like(None, zero)), "The imaginary part.")
angle: Unary = Ufunc(
    "angle", "z", _part(complex_maths.phase, like(np.sqrt, real_angle)), "The angle, from -pi to pi."
)
complex: Binary = Ufunc("complex", "real imag", _complex_loop, "real + imag * 1j")


def astype(x: Any, dtype: Any, *, out: Any = None) -> Any:
    """A copy of another type. Integers wrap. A float truncates and saturates into one, and NaN gives 0."""
    return _cast_to(ff.element_dtype(dtype))(x, out=out)


astype_f32_f16, astype_f32_i32 = (_cast_to(np.dtype(to)).kernel(f32) for to in (f16, i32))
conj_c64, real_c64, imag_c64, angle_c64 = (op.kernel(COMPLEX) for op in (conj, real, imag, angle))
complex_f32 = complex.kernel(f32, f32)
