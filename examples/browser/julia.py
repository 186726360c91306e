"""The kernel that index.html runs."""

import fourfold as ff
from fourfold import Array, f32, i32, u8


@ff.kernel
def julia(image: Array[u8], c: tuple[f32, f32], steps: i32 = 64) -> None:
    """Draw the Julia set of z -> z * z + c as RGBA pixels."""
    row, col = ff.global_id(0), ff.global_id(1)
    scale = 2.4 / image.shape[0]
    x, y = (col - 0.5 * image.shape[1]) * scale, (row - 0.5 * image.shape[0]) * scale
    taken = 0
    while taken < steps and x * x + y * y < 4.0:
        x, y = x * x - y * y + c[0], 2.0 * x * y + c[1]
        taken += 1
    level = 255 * taken // steps
    image[row, col, 0] = min(3 * level, 255)
    image[row, col, 1] = level
    image[row, col, 2] = 96 - level // 4
    image[row, col, 3] = 255
