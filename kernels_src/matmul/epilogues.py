"""What is done to a tile of a product on its way out."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, bf16, f16, tile

ACTIVATIONS = ("none", "relu", "gelu", "silu", "sigmoid", "tanh")
_LOG2_E = math.log2(math.e)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(8.0 / math.pi), 0.044715
# Past this, the slope is 0 or 1 in every type.
_GELU_FLAT = 30.0


@ff.func
def _sigmoid(x: Any, NARROW: Const[bool]) -> Any:
    if NARROW:
        # Matrix units idle meanwhile. This is much quicker than dividing, and errs far below a narrow ulp.
        root = ff.rsqrt(1.0 + ff.exp2(x * -_LOG2_E))
        return root * root
    return 1.0 / (1.0 + ff.exp(-x))


@ff.func
def _activated(x: Any, ACTIVATION: Const[str], NARROW: Const[bool]) -> Any:
    if ACTIVATION == "relu":
        return max(x, 0.0)
    if ACTIVATION == "gelu":
        return x * _sigmoid(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * x * x), NARROW)
    if ACTIVATION == "silu":
        return x * _sigmoid(x, NARROW)
    if ACTIVATION == "sigmoid":
        return _sigmoid(x, NARROW)
    if ACTIVATION == "tanh":
        return ff.tanh(x)
    return x


@ff.func
def slope(x: Any, ACTIVATION: Const[str], NARROW: Const[bool]) -> Any:
    """The activation's derivative. A derived one would divide infinities, far to the left."""
    if ACTIVATION == "relu":
        return 0.0 if x <= 0.0 else 1.0
    if ACTIVATION == "gelu":
        near = ff.clamp(x, -_GELU_FLAT, _GELU_FLAT)
        square = _GELU_SCALE * _GELU_CUBIC * near * near
        gate = _sigmoid(near * (_GELU_SCALE + square), NARROW)
        return gate + gate * (1.0 - gate) * near * (_GELU_SCALE + 3.0 * square)
    if ACTIVATION == "silu":
        gate = _sigmoid(x, NARROW)
        return gate + gate * (1.0 - gate) * x
    # Both of these are even, and on the left nothing cancels.
    gate = _sigmoid(-abs(x) * (2.0 if ACTIVATION == "tanh" else 1.0), NARROW)
    return gate * (1.0 - gate) * (4.0 if ACTIVATION == "tanh" else 1.0)


@ff.func
def store_result(
    out: Any, at: Any, total: Any, bias: Any, bias_row: Any, residual: Any, ACTIVATION: Const[str]
) -> None:
    """out[at] = activation(total + bias) + residual, where `bias` and `residual` may be None."""
    biased = total if bias is None else total + tile.gather(bias, (*bias_row, at[-1]))
    value = _activated(biased, ACTIVATION, out.dtype is f16 or out.dtype is bf16)
    tile.scatter(out, at, value if residual is None else value + tile.gather(residual, at))
