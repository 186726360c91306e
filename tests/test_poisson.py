"""examples/poisson.py, on a small grid."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from PIL import Image
from scipy.sparse.linalg import spsolve

EXAMPLE = Path(__file__).parents[1] / "examples" / "poisson.py"


@pytest.mark.parametrize("device", ["interpreter", "cuda"], indirect=True)
def test_the_solution_is_scipys_and_is_plotted(device, tmp_path, capsys):
    example, side, path = runpy.run_path(str(EXAMPLE)), 10, tmp_path / "a plot.png"
    found = example["main"](["--side", str(side), "--plot", str(path)])
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side)) * (side + 1) ** 2
    expected = spsolve(sp.kronsum(line, line, format="csc"), example["charges"](side).ravel())
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5 * abs(expected).max())
    # Plain conjugate gradients take about 25.
    assert int(capsys.readouterr().out.split(" iterations")[0].split()[-1]) <= 8
    red, _, blue = np.asarray(Image.open(path), int)[::-1].reshape(side * side, 3).T
    assert red[expected.argmax()] > blue[expected.argmax()]
    assert red[expected.argmin()] < blue[expected.argmin()]
