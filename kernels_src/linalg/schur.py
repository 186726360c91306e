"""Schur forms, the QZ decomposition, and the eigenvectors of general matrices."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from fourfold import lang as ff

from ..arguments import check_array
from ..matmul.products import matmul
from . import schur_kernels
from . import triangular_kernels as kernels
from .checks import as_stack, check_square
from .schur_moves import DONE, A, B, State

__all__ = ["eig", "qz", "rsf2csf", "schur"]

# Of loops, in one launch. Some drivers end a thread's loops after 65,535.
PASSES = 20_000
# With no deflation.
MAX_SWEEPS = 300
BALANCING_ROUNDS = 64


class Triangle(NamedTuple):
    """A complex Schur form, as in `complex_form`. `values` is its diagonal, with an axis of two parts."""

    t: ff.DeviceArray
    z: ff.DeviceArray
    values: ff.DeviceArray


def schur(a: Any, output: str = "real") -> Any:
    """`(t, z)`, where `a = z @ t @ z.conj().mT`. A real `t` has a 2 by 2 block for each conjugate pair."""
    if output not in ("real", "complex"):
        raise ValueError(f"schur: 'output' must be 'real' or 'complex', not {output!r}")
    call = ff.Operands("schur", a=a)
    (a,) = call.arrays
    check_square("schur", "a", a)
    if output == "complex":
        return _complex_pair(call, a, None)
    t, z = call.output(a.shape, a.dtype), call.output(a.shape, a.dtype)
    if a.size:
        _real_schur(as_stack(a), as_stack(t), as_stack(z))
    return call.finish()


def rsf2csf(t: Any, z: Any) -> Any:
    """The complex Schur form `(t, z)` of a real one."""
    call = ff.Operands("rsf2csf", t=t, z=z)
    t, z = call.arrays
    check_square("rsf2csf", "t", t)
    check_array("rsf2csf", "z", z, t.dtype, t.shape)
    return _complex_pair(call, t, z)


def qz(a: Any, b: Any, *, eigenvalues: bool = False) -> Any:
    """`(s, t, q, z)`, where `a = q @ s @ z.mT` and `b = q @ t @ z.mT`.

    With `eigenvalues`, complex `alpha` and real `beta` follow. Their quotients are the pencil's eigenvalues.
    """
    call = ff.Operands("qz", a=a, b=b)
    a, b = call.arrays
    _, n = check_square("qz", "a", a)
    check_array("qz", "b", b, a.dtype, a.shape)
    s, t, q, z = (as_stack(call.output(a.shape, a.dtype)) for _ in range(4))
    if eigenvalues:
        alpha, beta = complex_output(call, a.shape[:-1], a.dtype), call.output(a.shape[:-1], a.dtype)
    if a.size:
        work, norms = _reduce(as_stack(a), as_stack(b))
        schur_kernels.finish_schur(work, norms[0], s, z, A, threads=s.shape)
        schur_kernels.finish_schur(work, norms[1], t, q, B, threads=s.shape)
        if eigenvalues:
            schur_kernels.pencil_values(work, norms[0], as_stack(alpha), threads=s.shape[:2])
            as_stack(beta, 1)[...] = t.reshape(len(t), -1)[:, :: n + 1]
    results = call.finish()
    return (*results[:4], as_complex(results[4], a.dtype), results[5]) if eigenvalues else results


def eig(a: Any) -> Any:
    """`(w, v)`: complex eigenvalues, and in the columns of `v` eigenvectors of length 1."""
    call = ff.Operands("eig", a=a)
    (a,) = call.arrays
    _, n = check_square("eig", "a", a)
    w, v = complex_output(call, a.shape[:-1], a.dtype), complex_output(call, a.shape, a.dtype)
    if a.size:
        balanced, scales = _balance(as_stack(a))
        t, z, values = triangle_of(balanced)
        x = zeros_like(t)
        for offset in range(n):
            kernels.vectors_diagonal(t, x, offset, threads=(len(t), n - offset))
        kernels.finish_vectors(matmul(z, x), scales, values, as_stack(v, 3), threads=scales.shape)
        as_stack(w)[...] = values
    return tuple(as_complex(each, a.dtype) for each in call.finish())


def empty_like(a: ff.DeviceArray, *shape: int) -> ff.DeviceArray:
    return ff.empty(shape or a.shape, a.dtype, a.device)


def zeros_like(a: ff.DeviceArray, *shape: int) -> ff.DeviceArray:
    return ff.zeros(shape or a.shape, a.dtype, a.device)


def norms_of(a: ff.DeviceArray, shift: float = 0.0, *, is_strict: bool = True) -> ff.DeviceArray:
    """The infinity norms of `a - shift * I`. With `is_strict`, the next wait raises unless finite."""
    norms = zeros_like(a, len(a))
    kernels.row_norms(a, norms, shift, is_strict, threads=a.shape[:2])
    return norms


def complex_output(call: ff.Operands, shape: tuple[int, ...], real: Any) -> ff.DeviceArray:
    """A result, seen with a last axis for its two parts. Pass what `finish` makes of it to `as_complex`."""
    if real == np.float64:
        return call.output((*shape, 2), real)
    return call.output(shape, np.complex64).view(real).reshape(*shape, 2)


def as_complex(result: Any, real: Any) -> Any:
    """No device array holds complex128, so one of those keeps its last axis."""
    if real != np.float64 or isinstance(result, ff.DeviceArray):
        return result
    if isinstance(result, np.ndarray):
        return result.view(np.complex128)[..., 0]
    return sys.modules["torch"].view_as_complex(result)


def triangle_of(a: ff.DeviceArray) -> Triangle:
    t, z = empty_like(a), empty_like(a)
    _real_schur(a, t, z)
    return _split_blocks(t, z)


def turned(t: ff.DeviceArray, z: ff.DeviceArray, turns: ff.DeviceArray, values: ff.DeviceArray) -> Triangle:
    """The Schur form in the basis `z @ turns`, where its diagonal is known to be `values`."""
    half, new = empty_like(t), Triangle(empty_like(t), empty_like(z), values)
    # The second product takes the first's transpose, and so turns its rows.
    for source, target in ((z, new.z), (t, half), (half.mT, new.t.mT)):
        kernels.times_turns(source, turns, target, threads=t.shape)
    count, n, _ = values.shape
    kernels.set_triangle(new.t, values, threads=(count, n, n))
    return new


def _split_blocks(t: ff.DeviceArray, z: ff.DeviceArray) -> Triangle:
    count, n, _ = t.shape
    wide_t, wide_z, turns = (zeros_like(t, count, 2 * n, 2 * n) for _ in range(3))
    values = zeros_like(t, count, n, 2)
    kernels.split_blocks(t, turns, values, threads=(count, n))
    kernels.to_complex(t, wide_t, threads=t.shape)
    kernels.to_complex(z, wide_z, threads=z.shape)
    return turned(wide_t, wide_z, turns, values)


def _complex_pair(call: ff.Operands, a: ff.DeviceArray, z: ff.DeviceArray | None) -> Any:
    """The complex Schur form of `a`, which is in real Schur form if `z` is given."""
    outputs = [as_stack(complex_output(call, a.shape, a.dtype), 3) for _ in range(2)]
    if a.size:
        found = triangle_of(as_stack(a)) if z is None else _split_blocks(as_stack(a), as_stack(z))
        for matrices, parts in zip(found[:2], outputs, strict=True):
            norms_of(matrices)
            kernels.from_complex(matrices, parts, threads=parts.shape)
    return tuple(as_complex(each, a.dtype) for each in call.finish())


def _real_schur(a: ff.DeviceArray, t: ff.DeviceArray, z: ff.DeviceArray) -> None:
    work, (norms,) = _reduce(a)
    schur_kernels.finish_schur(work, norms, t, z, A, threads=a.shape)


def _reduce(*matrices: ff.DeviceArray) -> tuple[ff.DeviceArray, list[ff.DeviceArray]]:
    """The finished `work` of one stack, or of a pencil of two, and their norms."""
    a, is_pencil = matrices[0], len(matrices) == 2
    count, n, _ = a.shape
    work, bulge = empty_like(a, count, 2 * len(matrices), n, n), empty_like(a, count, 3)
    states = ff.empty((count, len(State._fields)), ff.i32, a.device)
    norms = [norms_of(each) for each in matrices]
    for each, norm, plane in zip(matrices, norms, (A, B), strict=False):
        schur_kernels.start_schur(each, norm, work, states, plane, threads=a.shape)
    threads = 32 if n <= 64 or a.device.kind != "gpu" else 256
    # The first wait refuses what is not finite. After it, each deflation has a limit of sweeps.
    while (states.numpy()[:, 0] != DONE).any():
        schur_kernels.schur_steps(work, bulge, states, PASSES, MAX_SWEEPS, threads, is_pencil, blocks=count)
    return work, norms


def _balance(a: ff.DeviceArray) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    """Similar matrices whose rows and columns are of like sizes, and the scales that gave them."""
    scales, better, balanced = empty_like(a, *a.shape[:2]), empty_like(a, *a.shape[:2]), empty_like(a)
    scales.fill(1)
    for _ in range(BALANCING_ROUNDS):
        moved = ff.zeros(1, ff.i32, a.device)
        kernels.balance_step(a, scales, better, moved, threads=scales.shape)
        scales, better = better, scales
        if not moved.item():
            break
    kernels.balance(a, scales, balanced, threads=a.shape)
    return balanced, scales
