"""Heat spreads through a plate with insulated edges: a five-point stencil.

python examples/heat.py [--side 512] [--steps 2000] [--plot heat.png]
"""

import argparse

import numpy as np
from PIL import Image

import fourfold as ff
from fourfold import Array, f32


@ff.kernel
def diffuse(new: Array[f32], old: Array[f32], rate: f32 = 0.2) -> None:
    """One step of the heat equation. It is stable for a rate of up to 0.25."""
    row, col = ff.global_id(0), ff.global_id(1)
    rows, cols = old.shape
    # An index of -1 would be out of bounds here, so a cell on the edge is its own neighbour.
    above, below = old[max(row - 1, 0), col], old[min(row + 1, rows - 1), col]
    left, right = old[row, max(col - 1, 0)], old[row, min(col + 1, cols - 1)]
    here = old[row, col]
    new[row, col] = here + rate * (above + below + left + right - 4 * here)


def simulate(start: ff.DeviceArray, steps: int) -> ff.DeviceArray:
    """Threads run in any order, so each step reads one array and writes another. Both stay on the device."""
    old, new = start.copy(), ff.empty(start.shape)
    for _ in range(steps):
        diffuse(new, old, threads=old.shape)
        old, new = new, old
    return old


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=512, help="cells along a side of the plate")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", default="heat.png", help="where to save the picture")
    options = parser.parse_args(arguments)
    if (side := options.side) < 4:
        parser.error("--side must be at least 4")
    start = ff.zeros((side, side))
    start[side // 4 : side // 2, : side // 2] = 1.0
    end = simulate(start, options.steps)
    print(f"Total heat on {ff.device()}: {start.sum():.1f} at the start, {end.sum():.1f} at the end.")
    glow = np.clip(3 * end.numpy()[..., None] - (0, 1, 2), 0, 1)
    Image.fromarray((255 * glow).astype(np.uint8)).save(options.plot)
    print(f"Saved {options.plot}.")


if __name__ == "__main__":
    main()
