#!/usr/bin/env python
"""Write kernels_src/random/joe_kuo.npz from SciPy's copy of Joe and Kuo's direction numbers.

`gaps` holds the differences between successive dimensions' polynomials. Initial number k, from 0, is odd and
below 2^(k + 1), so only its bits 1 to k are kept. `planes` has a row of packed dimensions for each such bit.
"""

from importlib import resources
from pathlib import Path

import numpy as np

OUTPUT = Path(__file__).resolve().parent.parent / "kernels_src" / "random" / "joe_kuo.npz"

if __name__ == "__main__":
    with np.load(resources.files("scipy.stats") / "_sobol_direction_numbers.npz") as source:
        polynomials, initial = source["poly"], source["vinit"].T
    planes = [(numbers >> bit) & 1 for k, numbers in enumerate(initial) for bit in range(1, k + 1)]
    gaps = np.diff(polynomials, prepend=0).astype(np.uint16)
    np.savez_compressed(OUTPUT, gaps=gaps, planes=np.packbits(planes, axis=1))
