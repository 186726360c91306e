"""The kernel that main.c runs."""

import fourfold as ff
from fourfold import Array, f32


@ff.kernel(block=64)
def row_norm(x: Array[f32], out: Array[f32], scale: f32) -> None:
    """The length of each row, times `scale`."""
    row = ff.block_id()
    squares = 0.0
    for col in range(ff.thread_id(), x.shape[1], 64):
        if ff.isnan(x[row, col]):
            ff.fail(ValueError, "x holds a NaN")
        squares += x[row, col] * x[row, col]
    total = ff.block_sum(squares)
    if ff.thread_id() == 0:
        out[row] = scale * ff.sqrt(total)
