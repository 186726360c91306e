"""The kernel of `fourfold demo`."""

import fourfold as ff
from fourfold import Array, f32


@ff.kernel
def swiglu(gate: Array[f32], up: Array[f32], out: Array[f32]) -> None:
    """out = silu(gate) * up"""
    i = ff.global_id()
    out[i] = gate[i] / (1.0 + ff.exp(-gate[i])) * up[i]
