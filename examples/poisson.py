"""Solve -Δu = f on the unit square, with u = 0 on its edge, by preconditioned conjugate gradients.

    python examples/poisson.py [--side 1000] [--plot poisson.png]

The preconditioner is a multigrid cycle that smooths with IC(0), so the number of iterations hardly grows
with the grid. Unknowns are numbered by the parity of their row and column. No two of one parity are
neighbours, so a triangular solve has four levels at most. SciPy builds the matrix and checks the answer, and
Pillow draws.
"""

import argparse
import math

import numpy as np
import scipy.fft
import scipy.sparse as sp
from PIL import Image

import fourfold as ff
from fourfold import f32
from fourfold.ops import sparse

TOLERANCE = 1e-6
MAX_ITERATIONS = 100


def numbering(side: int) -> np.ndarray:
    """Where each unknown lies in the flattened grid."""
    row, col = np.indices((side, side))
    return np.argsort(2 * ((row + col) % 2) + row % 2, axis=None, kind="stable")


def laplacian(side: int) -> sp.csr_array:
    """The five-point stencil, times the square of the spacing."""
    line, order = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side)), numbering(side)
    return sp.kronsum(line, line, format="csr")[order][:, order]


def interpolation(side: int) -> sp.csr_array:
    """Bilinear, from the grid of every other point."""
    line = sp.diags_array([0.5, 1.0, 0.5], offsets=[-1, 0, 1], shape=(side, side), format="csc")[:, 1::2]
    return sp.kron(line, line, format="csr")[numbering(side)][:, numbering(side // 2)]


def charges(side: int) -> np.ndarray:
    """f on the grid: two positive charges and a negative one."""
    y, x = np.indices((side, side)) / (side + 1) + 1 / (side + 1)
    spots = (0.3, 0.3, 1.0), (0.7, 0.45, -1.2), (0.4, 0.75, 0.6)
    bumps = [charge * np.exp(-200 * ((x - at_x) ** 2 + (y - at_y) ** 2)) for at_x, at_y, charge in spots]
    return np.array(sum(bumps))


class Multigrid:
    """An approximate inverse of `a`, which is symmetric and positive definite as `a` is."""

    def __init__(self, a: sparse.csr_array, side: int) -> None:
        self.a, self.lower = a, sparse.ic0(a)
        self.upper, self.coarser = sparse.csr_array(self.lower.T), None
        # The matrix of a 2 by 2 grid is full by now, so IC(0) is exact.
        if side > 2:
            self.spread = sparse.csr_array(interpolation(side), dtype=a.dtype)
            self.gather = sparse.csr_array(self.spread.T)
            self.coarser = Multigrid(sparse.spgemm(self.gather, sparse.spgemm(a, self.spread)), side // 2)

    def smooth(self, r: ff.DeviceArray) -> ff.DeviceArray:
        halfway = sparse.spsolve_triangular(self.lower, r)
        z: ff.DeviceArray = sparse.spsolve_triangular(self.upper, halfway, lower=False)
        return z

    def __call__(self, r: ff.DeviceArray) -> ff.DeviceArray:
        z = self.smooth(r)
        if self.coarser is not None:
            coarse = self.coarser(sparse.spmv(self.gather, r - sparse.spmv(self.a, z)))
            z += sparse.spmv(self.spread, coarse)
            z += self.smooth(r - sparse.spmv(self.a, z))
        return z


@ff.func
def add(a: f32, b: f32) -> f32:
    return a + b


@ff.func
def multiply(a: f32, b: f32) -> f32:
    return a * b


dot = ff.reduction(add, map=multiply, commutative=True)


@ff.elementwise
def step(x: f32, r: f32, p: f32, ap: f32, rz: f32, pap: f32) -> tuple[f32, f32]:
    return x + rz / pap * p, r - rz / pap * ap


@ff.elementwise
def turn(p: f32, z: f32, rz: f32, last_rz: f32) -> f32:
    return z + rz / last_rz * p


def conjugate_gradients(
    a: sparse.csr_array, b: ff.DeviceArray, precondition: Multigrid
) -> tuple[ff.DeviceArray, int]:
    """The solution and the number of iterations. The host reads one number in each."""
    x, r, goal = ff.zeros(b.shape, b.dtype), b.copy(), TOLERANCE * math.sqrt(dot(b, b).item())
    p = precondition(r)
    rz = dot(r, p)
    for iteration in range(1, MAX_ITERATIONS + 1):
        ap = sparse.spmv(a, p)
        step(x, r, p, ap, rz, dot(p, ap), out=(x, r))
        if math.sqrt(dot(r, r).item()) <= goal:
            return x, iteration
        z = precondition(r)
        rz, last_rz = dot(r, z), rz
        turn(p, z, rz, last_rz, out=p)
    raise RuntimeError(f"no convergence in {MAX_ITERATIONS} iterations")


def solve_with_scipy(b: np.ndarray) -> np.ndarray:
    """The same equations in f64. Sines are the stencil's eigenvectors, so their transform solves them."""
    line = 4 * np.sin(np.arange(1, len(b) + 1) * np.pi / (2 * len(b) + 2)) ** 2
    return np.asarray(scipy.fft.idstn(scipy.fft.dstn(b, type=1) / np.add.outer(line, line), type=1))


def plot(u: np.ndarray, path: str) -> None:
    """Filled contours, from blue through white at 0 to red."""
    bands = np.round(12 * u[::-1] / abs(u).max()) / 12
    colours = [
        np.interp(bands, (-1, 0, 1), channel) for channel in ((30, 250, 180), (80, 250, 20), (170, 250, 40))
    ]
    Image.fromarray(np.dstack(colours).astype(np.uint8)).save(path)


def main(arguments: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=1000, help="points along a side of the grid")
    parser.add_argument("--plot", default="poisson.png", help="where to save the picture")
    options = parser.parse_args(arguments)
    if (side := options.side) < 2:
        parser.error("--side must be at least 2")
    order, b = numbering(side), charges(side) / (side + 1) ** 2
    a = sparse.csr_array(laplacian(side), dtype=f32)
    x, iterations = conjugate_gradients(a, ff.asarray(b.ravel()[order], f32), Multigrid(a, side))
    u = np.empty(b.shape)
    u.flat[order] = x.numpy()
    expected = solve_with_scipy(b)
    error = abs(u - expected).max() / abs(expected).max()
    print(f"{side * side:,} unknowns on {ff.device()}: {iterations} iterations.")
    print(f"The greatest difference from SciPy is {error:.1e} of the peak.")
    if not error < 1e-4:
        raise SystemExit("That is too much.")
    plot(u, options.plot)
    print(f"Saved {options.plot}.")
    return u


if __name__ == "__main__":
    main()
