"""Updating one array from another. Each thread takes one element; the compiler widens that to vectors."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, bf16, f16, f32

from ..arguments import FLOATS, check_array, check_dtype, real

__all__ = ["add_inplace", "mul_inplace", "scaled_add_inplace", "silu_mul_inplace"]

T = TypeVar("T")


@ff.kernel
def add_elements(a: Array[T], b: Array[T]) -> None:
    """a += b"""
    i = ff.global_id()
    a[i] += b[i]


@ff.kernel
def scaled_add_elements(a: Array[T], b: Array[T], scale: T) -> None:
    """a += scale * b"""
    i = ff.global_id()
    a[i] += scale * b[i]


@ff.kernel
def mul_elements(a: Array[T], b: Array[T]) -> None:
    """a *= b"""
    i = ff.global_id()
    a[i] *= b[i]


@ff.kernel
def silu_mul_elements(a: Array[T], b: Array[T]) -> None:
    """a = silu(clamp(a, -80, 80)) * b"""
    i = ff.global_id()
    gate = ff.clamp(a[i], -80.0, 80.0)
    a[i] = gate / (1.0 + ff.exp(-gate)) * b[i]


add_inplace_f32 = add_elements.specialize(T=f32)
add_inplace_f16 = add_elements.specialize(T=f16)
add_inplace_bf16 = add_elements.specialize(T=bf16)
scaled_add_inplace_f32 = scaled_add_elements.specialize(T=f32)
scaled_add_inplace_f16 = scaled_add_elements.specialize(T=f16)
scaled_add_inplace_bf16 = scaled_add_elements.specialize(T=bf16)
mul_inplace_f32 = mul_elements.specialize(T=f32)
mul_inplace_f16 = mul_elements.specialize(T=f16)
mul_inplace_bf16 = mul_elements.specialize(T=bf16)
silu_mul_inplace_f32 = silu_mul_elements.specialize(T=f32)
silu_mul_inplace_f16 = silu_mul_elements.specialize(T=f16)
silu_mul_inplace_bf16 = silu_mul_elements.specialize(T=bf16)


def add_inplace(a: Any, b: Any) -> Any:
    """`a += b`, for float arrays of one shape. Returns `a`."""
    return _update("add_inplace", add_elements, a, b)


def scaled_add_inplace(a: Any, b: Any, scale: float) -> Any:
    """`a += scale * b`, for float arrays of one shape. Returns `a`."""
    op = "scaled_add_inplace"
    return _update(op, scaled_add_elements, a, b, real(op, "scale", scale))


def mul_inplace(a: Any, b: Any) -> Any:
    """`a *= b`, for float arrays of one shape. Returns `a`."""
    return _update("mul_inplace", mul_elements, a, b)


def silu_mul_inplace(a: Any, b: Any) -> Any:
    """`a = silu(clamp(a, -80, 80)) * b`, for float arrays of one shape. Returns `a`."""
    return _update("silu_mul_inplace", silu_mul_elements, a, b)


def _update(op: str, kernel: ff.Kernel, a: Any, b: Any, *scalars: float) -> Any:
    call = ff.Operands(op, a=a, b=b, updates="a")
    a, b = call.arrays
    shape = a.shape
    check_dtype(op, "a", a, FLOATS)
    check_array(op, "b", b, a.dtype, shape)
    if len(shape) == 1:
        kernel(a, b, *scalars, threads=shape[0])
        return call.finish()
    try:
        flat, is_copy = a.reshape(-1, copy=False), False
    except ValueError:
        flat, is_copy = a.reshape(-1), True
    kernel(flat, b.reshape(-1), *scalars, threads=a.size)
    if is_copy:
        a[...] = flat.reshape(shape)
    return call.finish()
