"""Exponentials, logarithms, roots, signs and powers of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fourfold import lang as ff

from ..arguments import real
from ..matmul.products import matmul
from . import function_kernels as kernels
from .checks import LinAlgError, as_stack, check_square
from .function_kernels import RADIUS
from .schur import Triangle, as_complex, complex_output, empty_like, norms_of, triangle_of, zeros_like
from .systems import inv
from .triangular_kernels import from_complex, set_triangle

__all__ = ["expm", "fractional_matrix_power", "logm", "signm", "sqrtm"]

# By the bytes of a float: the terms of each series after which, within `RADIUS`, the rest would round away.
EXP_TERMS, LOG_TERMS = {4: 6, 8: 10}, {4: 8, 8: 17}
MAX_ROOTS = 120


def expm(a: Any) -> Any:
    """The exponential of each matrix."""
    return apply("expm", a, lambda stack: _exponential(stack)[..., None])


def sqrtm(a: Any) -> Any:
    """The principal square root of each matrix. It is complex if any has a negative eigenvalue."""

    def root(stack: ff.DeviceArray) -> ff.DeviceArray:
        t, z, values = triangle_of(stack)
        is_complex = bool((_real_values(values) < 0).any())
        return parts_of(in_basis(_root(t, norms_of(t)), z), is_complex)

    return apply("sqrtm", a, root)


def logm(a: Any) -> Any:
    """The principal logarithm of each matrix. No eigenvalue may be 0, or real and negative."""

    def logarithm(stack: ff.DeviceArray) -> ff.DeviceArray:
        triangle = triangle_of(stack)
        if (_real_values(triangle.values) <= 0).any():
            raise LinAlgError("logm: the matrix has an eigenvalue that is 0, or real and negative")
        return parts_of(in_basis(_logarithm(triangle), triangle.z), False)

    return apply("logm", a, logarithm)


def signm(a: Any) -> Any:
    """The sign of each matrix. No eigenvalue may be on the imaginary axis."""

    def sign(stack: ff.DeviceArray) -> ff.DeviceArray:
        t, z, _ = triangle_of(stack)
        result = zeros_like(t)
        by_diagonals(kernels.sign_diagonal, t, norms_of(t), result)
        return parts_of(in_basis(result, z), False)

    return apply("signm", a, sign)


def fractional_matrix_power(a: Any, t: float) -> Any:
    """Each matrix to the power `t`. Unless that is whole, a negative eigenvalue makes the result complex."""
    op = "fractional_matrix_power"
    exponent = real(op, "t", t)
    if isinstance(t, ff.Scalar) or not math.isfinite(exponent):
        raise ValueError(f"{op}: 't' must be a finite number, not {t}")

    def power(stack: ff.DeviceArray) -> ff.DeviceArray:
        if exponent.is_integer():
            norms_of(stack)
            return _whole_power(inv(stack) if exponent < 0 else stack, abs(int(exponent)))[..., None]
        triangle = triangle_of(stack)
        reals = _real_values(triangle.values)
        if (reals == 0).any():
            raise LinAlgError(f"{op}: the matrix is singular")
        result = _exponential(affine(_logarithm(triangle), exponent, 0))
        return parts_of(in_basis(result, triangle.z), bool((reals < 0).any()))

    return apply(op, a, power)


def apply(op: str, a: Any, function: Callable[[ff.DeviceArray], ff.DeviceArray]) -> Any:
    """`function` takes a stack, and gives one with a last axis for the real part and any imaginary one."""
    call = ff.Operands(op, a=a)
    (a,) = call.arrays
    check_square(op, "a", a)
    if not a.size:
        call.output(a.shape, a.dtype)
        return call.finish()
    parts = function(as_stack(a))
    norms_of(parts.reshape(*parts.shape[:2], -1))
    if parts.shape[-1] == 1:
        as_stack(call.output(a.shape, a.dtype))[...] = parts[..., 0]
        return call.finish()
    as_stack(complex_output(call, a.shape, a.dtype), 3)[...] = parts
    return as_complex(call.finish(), a.dtype)


def in_basis(f: ff.DeviceArray, z: ff.DeviceArray) -> Any:
    return matmul(matmul(z, f), z.mT)


def parts_of(matrices: ff.DeviceArray, is_complex: bool) -> ff.DeviceArray:
    count, n = len(matrices), matrices.shape[1] // 2
    parts = empty_like(matrices, count, n, n, 1 + is_complex)
    from_complex(matrices, parts, threads=parts.shape)
    return parts


def by_diagonals(kernel: ff.Kernel, *arrays: ff.DeviceArray) -> None:
    """Run a recurrence that fills the last of its arrays."""
    count, n = len(arrays[-1]), arrays[-1].shape[1] // 2
    for offset in range(n):
        kernel(*arrays, offset, threads=(count, n - offset))


def affine(a: ff.DeviceArray, scale: float, shift: float) -> ff.DeviceArray:
    result = empty_like(a)
    kernels.scale_and_shift(a, result, float(scale), float(shift), threads=a.shape)
    return result


def _real_values(values: ff.DeviceArray) -> Any:
    parts = values.numpy()
    return parts[..., 0][parts[..., 1] == 0]


def _series(x: ff.DeviceArray, coefficients: Sequence[float]) -> ff.DeviceArray:
    """The first coefficient is that of `x`, the next that of its square, and so on."""
    total = affine(x, coefficients[-1], 0)
    for coefficient in reversed(coefficients[:-1]):
        total = matmul(affine(total, 1, coefficient), x)
    return total


def _exponential(a: ff.DeviceArray) -> ff.DeviceArray:
    norms, small = norms_of(a), empty_like(a)
    largest = float(np.max(norms.numpy()))
    kernels.halve(a, norms, small, threads=a.shape)
    rest = _series(small, [1 / math.factorial(k + 1) for k in range(EXP_TERMS[a.itemsize])])
    ones, new_ones = empty_like(a, *a.shape[:2]), empty_like(a, *a.shape[:2])
    ones.fill(1)
    least = RADIUS
    while True:
        square = matmul(rest, rest) if least <= largest else empty_like(rest)
        kernels.square_step(rest, square, ones, new_ones, norms, least, threads=a.shape)
        if least > largest:
            return square
        rest, ones, new_ones, least = square, new_ones, ones, 2 * least


def _root(t: ff.DeviceArray, norms: ff.DeviceArray) -> ff.DeviceArray:
    root = zeros_like(t)
    by_diagonals(kernels.root_diagonal, t, norms, root)
    return root


def _logarithm(triangle: Triangle) -> ff.DeviceArray:
    """Take square roots until the series of log(1 + x) suits. Diagonals come from the eigenvalues."""
    t, _, values = triangle
    count, n, _ = values.shape
    taken = 0
    while np.max((distances := norms_of(t, 1.0)).numpy()) > RADIUS:
        if taken == MAX_ROOTS:
            raise LinAlgError("linalg: the matrix's square roots did not approach the identity")
        t, taken = _root(t, distances), taken + 1
    logs, roots = empty_like(values), empty_like(values)
    kernels.log_values(values, logs, roots, 0.5**taken, threads=(count, n))
    set_triangle(t, roots, threads=(count, n, n))
    result = _series(t, [(-1) ** k * 2.0**taken / (k + 1) for k in range(LOG_TERMS[t.itemsize])])
    set_triangle(result, logs, threads=(count, n, n))
    return result


def _whole_power(a: ff.DeviceArray, exponent: int) -> ff.DeviceArray:
    result = affine(a, 0, 1)
    for bit in f"{exponent:b}":
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, a)
    return result
