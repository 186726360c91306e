"""The singular value decomposition, and the eigenvalues of symmetric matrices."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32

from ..matmul.products import matmul_bt
from .checks import as_stack, check_matrices, check_square
from .jacobi import diagonalise, in_units
from .qr import qr

T = TypeVar("T")


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


@ff.kernel
def mirror_lower(a: Array[T], result: Array[T]) -> None:
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    result[matrix, row, col] = a[matrix, max(row, col), min(row, col)]


@ff.kernel
def orient_columns(q: Array[T], r: Array[T]) -> None:
    """Point each column of Q the way that its column of Q R does."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    q[matrix, row, col] *= -1 if r[matrix, col, col] < 0 else 1


@ff.kernel
def fill_identity(result: Array[T]) -> None:
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    result[matrix, row, col] = result.dtype(row == col)


mirror_lower_f32 = mirror_lower.specialize(T=f32)
orient_columns_f32 = orient_columns.specialize(T=f32)
fill_identity_f32 = fill_identity.specialize(T=f32)


def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """The eigenvalues, ascending, and a column for each. Only the lower ("L") or upper triangle is read."""
    call = ff.Operands("eigh", a=a)
    (a,) = call.arrays
    batch, n = check_square("eigh", "a", a)
    if UPLO not in ("L", "U"):
        raise ValueError(f"eigh: 'UPLO' must be 'L' or 'U', not {UPLO!r}")
    values, vectors = call.output((*batch, n), a.dtype), call.output(a.shape, a.dtype)
    if a.size:
        stack, columns = as_stack(a if UPLO == "L" else a.mT), as_stack(vectors)
        mirror_lower(stack, columns, threads=stack.shape)
        work = diagonalise(call, *in_units(call, columns), as_stack(values, 1), gram=False, planes=2)
        columns[...] = work[:, 1].mT
    return EighResult(*call.finish())


def svd(a: Any, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """`U`, `S` descending and `Vh`, which are thin unless `full_matrices`. Without `compute_uv`, only `S`."""
    call = ff.Operands("svd", a=a)
    (a,) = call.arrays
    batch, m, n = check_matrices("svd", "a", a)
    k = min(m, n)
    if not compute_uv:
        call.output((*batch, k), a.dtype)[...] = singular_values(call, a)
        return call.finish()
    for factor in decompose(call, a, full_matrices):
        call.output(factor.shape, a.dtype)[...] = factor
    return SVDResult(*call.finish())


def singular_values(call: ff.Operands, a: ff.DeviceArray) -> ff.DeviceArray:
    *batch, m, n = a.shape
    values = call.empty((*batch, min(m, n)), a.dtype)
    if a.size:
        scaled, norms = in_units(call, as_stack(a if m >= n else a.mT))
        diagonalise(call, qr(scaled, mode="r"), norms, as_stack(values, 1), gram=True, planes=1)
    return values


def decompose(call: ff.Operands, a: ff.DeviceArray, full: bool = False) -> SVDResult:
    """The factors as device arrays, which may be transposed views.

    With A = Q R, rotations J make the rows of R orthogonal: J R = S Vh. So U is Q times J's transpose. Those
    rows are nearer to orthogonal than A's columns, which saves sweeps where A is ill-conditioned.
    """
    *batch, m, n = a.shape
    if m < n:
        v, values, uh = decompose(call, a.mT, full)
        return SVDResult(uh.mT, values, v.mT)
    values = call.empty((*batch, n), a.dtype)
    if not a.size:
        u = call.empty((*batch, m, m if full else n), a.dtype)
        fill_identity(as_stack(u), threads=as_stack(u).shape)
        return SVDResult(u, values, call.empty((*batch, n, n), a.dtype))
    scaled, norms = in_units(call, as_stack(a))
    u, r = qr(scaled, mode="complete" if full else "reduced")
    work = diagonalise(call, r[:, :n], norms, as_stack(values, 1), gram=True, planes=2)
    matmul_bt(u[..., :n], work[:, 1], out=u[..., :n])
    # Rows that are zero or mere rounding error have no direction, but Householder's Q is always orthogonal.
    v, lengths = qr(work[:, 0].mT)
    orient_columns(v, lengths, threads=v.shape)
    return SVDResult(u.reshape(*batch, m, -1), values, v.reshape(*batch, n, n).mT)
