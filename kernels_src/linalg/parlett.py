"""Any function of a matrix, by the Schur-Parlett method.

Parlett's recurrence divides by differences of eigenvalues. So close ones are gathered into blocks, whose
functions are Taylor series. How close is found by trial, against an estimate of the error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fourfold import lang as ff

from ..elementwise.logic import where
from ..matmul.products import matmul
from . import cluster_kernels as kernels
from .checks import LinAlgError
from .cluster_kernels import CIRCLES, POINTS, TERMS
from .functions import apply, by_diagonals, in_basis, parts_of
from .schur import Triangle, empty_like, norms_of, triangle_of, turned, zeros_like
from .triangular_kernels import HUGE

__all__ = ["funm"]

Sampler = Callable[[ff.DeviceArray], ff.DeviceArray]
# Each trial joins eigenvalues that are within this part of the norm.
REACHES = (0.0, 2.0**-14, 2.0**-10, 2.0**-7, 2.0**-5, 2.0**-4, 2.0**-3, 2.0**-2, 2.0**-1, 2.0)
# In units of rounding: an error that ends the trials, and an imaginary part that is dropped.
GOOD_ENOUGH, REAL_ENOUGH = 16, 1000
# The circles of so many eigenvalues are held at once, unless one matrix has more.
CHUNK = 2048


def funm(a: Any, func: Callable[[Any], Any]) -> Any:
    """The function `func` of each matrix. The result is real if its imaginary part is negligible.

    `func` maps a vector of complex numbers elementwise. That is a device array if `a` is one of f32, and else
    a NumPy array.
    """
    if not callable(func):
        raise TypeError(f"funm: 'func' must be callable, not {type(func).__name__}")
    on_device = isinstance(a, ff.DeviceArray) and a.dtype == np.float32

    def sample(points: ff.DeviceArray) -> ff.DeviceArray:
        flat = points.reshape(-1, 2)
        given = flat.view(np.complex64)[:, 0] if on_device else _as_numbers(flat.numpy())
        # A circle may well reach where the function overflows.
        with np.errstate(all="ignore"):
            found = func(given)
        if getattr(found, "shape", None) != given.shape:
            raise ValueError("funm: 'func' must return an array of its argument's shape")
        if isinstance(found, ff.DeviceArray) and on_device:
            return found.astype(np.complex64).view(np.float32).reshape(points.shape)
        parts = np.ascontiguousarray(found, given.dtype).view(points.dtype)
        return ff.asarray(parts.reshape(points.shape), device=points.device)

    return apply("funm", a, lambda stack: _function_of(stack, sample))


def _as_numbers(parts: Any) -> Any:
    return parts.view(np.result_type(parts, np.complex64))[:, 0]


def _function_of(a: ff.DeviceArray, sample: Sampler) -> ff.DeviceArray:
    count, n, _ = a.shape
    result, step, is_complex = empty_like(a, count, 2 * n, 2 * n), max(CHUNK // n, 1), False
    for start in range(0, count, step):
        f, errors = _best_trial(triangle_of(a[start : start + step]), sample)
        result[start : start + step] = f
        negligible = np.maximum(REAL_ENOUGH * np.finfo(a.dtype).eps, GOOD_ENOUGH * errors)
        is_complex |= bool((norms_of(f[:, 1::2, ::2]).numpy() > negligible * norms_of(f).numpy()).any())
    return parts_of(result, is_complex)


def _best_trial(triangle: Triangle, sample: Sampler) -> tuple[ff.DeviceArray, Any]:
    """The functions, and estimates of their relative errors."""
    count, n, _ = triangle.values.shape
    device, eps, norms = triangle.t.device, np.finfo(triangle.t.dtype).eps, norms_of(triangle.t)
    best, errors, clusters = zeros_like(triangle.t), np.full(count, np.inf), None
    for reach in REACHES:
        labels = _link(triangle.values, norms, reach)
        earlier, clusters = clusters, np.count_nonzero(labels.numpy() == np.arange(n))
        if clusters == earlier:
            continue
        triangle = _sort(triangle, labels)
        f = _of_blocks(triangle.t, labels, sample, TERMS if clusters < count * n else 1)
        by_diagonals(kernels.parlett_diagonal, triangle.t, labels, f)
        sizes, noises = norms_of(f, is_strict=False).numpy().astype(float).reshape(2, count)
        found = np.where((sizes == HUGE) | (noises == HUGE), np.inf, noises / np.maximum(sizes, 1e-300))
        is_better = ff.asarray((found < errors)[:, None, None], device=device)
        best, errors = where(is_better, in_basis(f[:count], triangle.z), best), np.fmin(found, errors)
        if errors.max() <= (GOOD_ENOUGH + n) * eps:
            break
    if errors.max() > eps**0.5:
        raise LinAlgError(
            "funm: under half the digits would be right; 'func' must be finite at the eigenvalues, "
            "and analytic around close ones"
        )
    return best, errors


def _link(values: ff.DeviceArray, norms: ff.DeviceArray, reach: float) -> ff.DeviceArray:
    """Labels only fall, so this ends."""
    count, n, _ = values.shape
    known = np.tile(np.arange(n, dtype=np.int32), (count, 1))
    labels, linked = ff.asarray(known, device=values.device), ff.empty(known.shape, ff.i32, values.device)
    while True:
        kernels.link_values(values, norms, labels, linked, reach, threads=known.shape)
        earlier, known, labels, linked = known, linked.numpy(), linked, labels
        if (known == earlier).all():
            return labels


def _sort(triangle: Triangle, labels: ff.DeviceArray) -> Triangle:
    """Bring each cluster together, and sort `labels` in place."""
    count, n = labels.shape
    for step in range(n):
        if (np.diff(labels.numpy()) >= 0).all():
            break
        t, z, values = triangle
        turns = zeros_like(t)
        kernels.swap_values(t, turns, values, labels, step % 2, threads=(count, n // 2 + 1))
        triangle = turned(t, z, turns, values)
    return triangle


def _of_blocks(t: ff.DeviceArray, labels: ff.DeviceArray, sample: Sampler, length: int) -> ff.DeviceArray:
    """The function of each cluster's block by a series of `length` terms, and then a sample of the errors."""
    count, n = labels.shape
    centres, extents = empty_like(t, count, n, 2), zeros_like(t, count, n, 3)
    kernels.measure_clusters(t, labels, centres, extents, threads=(count, n))
    middles, circles = sample(centres), CIRCLES if length > 1 else 1
    samples, ratings = empty_like(t, count, n, circles, POINTS, 2), zeros_like(t, count, n, circles, 2)
    if length > 1:
        kernels.draw_circles(centres, extents, samples, threads=samples.shape[:-1])
        samples = sample(samples)
        kernels.rate_circles(centres, extents, middles, samples, ratings, threads=(count, n, circles))
    terms, radii = empty_like(t, 2 * count, n, length, 2), empty_like(t, count, n)
    kernels.series_terms(extents, middles, samples, ratings, terms, radii, threads=(count, n, length))
    blocks, f = empty_like(t, 2 * count, 2 * n, 2 * n), zeros_like(t, 2 * count, 2 * n, 2 * n)
    kernels.cluster_blocks(t, labels, centres, radii, blocks, threads=(2 * count, n, n))
    for k in reversed(range(length)):
        kernels.add_term(terms, f, k, threads=(2 * count, n))
        f = matmul(f, blocks) if k else f
    return f
