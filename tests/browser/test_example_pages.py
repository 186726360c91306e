"""The pages in examples/browser."""

import numpy as np
from ray_tracing import EXAMPLE, assert_is_the_scene

from .chromium import Page
from .exporting import compile_to, example

DRAWING = """async (value) => {
  const [canvas, slider, status] = ["canvas", "input", "p"].map((tag) => document.querySelector(tag));
  slider.value = value;
  slider.dispatchEvent(new Event("input"));
  while (!status.textContent.includes(`${value}`)) {
    if (status.textContent.startsWith("Failed")) throw new Error(status.textContent);
    await new Promise((later) => setTimeout(later, 10));
  }
  return [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data];
}"""


def julia_image(c, height=400, width=600, steps=64):
    rows, cols = np.mgrid[:height, :width]
    z = ((cols - width / 2) + 1j * (rows - height / 2)) * (2.4 / height)
    taken = np.zeros(z.shape, int)
    for _ in range(steps):
        inside = abs(z) < 2
        z[inside] = z[inside] ** 2 + c
        taken += inside
    level = 255 * taken // steps
    return np.dstack([np.minimum(3 * level, 255), level, 96 - level // 4, np.full_like(level, 255)])


def test_the_julia_page_draws_what_numpy_does(tmp_path):
    folder = example("browser", tmp_path)
    compile_to(folder / "shaders", folder / "julia.py", "--host", "js")
    with Page(folder) as page:
        for real in (0.3, -0.8):
            pixels = np.reshape(page.call(DRAWING, real), (400, 600, 4))
            # On the set's edge, f32 rounding can change the step at which a point escapes.
            assert (pixels != julia_image(real + 0.156j)).any(axis=2).mean() < 0.001


def test_the_ray_marching_page_draws_what_exact_rays_meet(tmp_path):
    folder = example("browser", tmp_path)
    compile_to(folder / "shaders", EXAMPLE, "--host", "js")
    with Page(folder, "raymarch.html") as page:
        assert_is_the_scene(np.reshape(page.call(DRAWING, -1.25), (400, 600, 4)), -1.25)
