"""Softmax, its relatives and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32

from ..arguments import FLOATS, as_rows, check_array, check_dtype, dtypes, integer, real, row_length
from ..reductions.calls import finish_reduction
from .blocks import choose_block
from .softmax_passes import CHUNK, differentiate, normalize

__all__ = [
    "log_softmax", "log_softmax_backward", "logsumexp", "softmax", "softmax_backward",
    "softmax_scaled_masked", "softmax_scaled_masked_backward",
]  # fmt: skip

T = TypeVar("T")
Mask = TypeVar("Mask")
_VECTOR_BYTES = 16
# The most elements of each input that a gradient's thread keeps in registers.
_MOST_HELD = 16


@ff.kernel(block="BLOCK")
def softmax_rows(x: Array[T], out: Array[T], BLOCK: Const[int], LONG: Const[bool]) -> None:
    """The softmax of each row. Launch a block for each."""
    normalize(x, None, None, out, BLOCK, LONG, False)


@ff.kernel(block="BLOCK")
def log_softmax_rows(x: Array[T], out: Array[T], BLOCK: Const[int], LONG: Const[bool]) -> None:
    """The logarithm of the softmax of each row. Launch a block for each."""
    normalize(x, None, None, out, BLOCK, LONG, True)


@ff.kernel(block="BLOCK")
def masked_rows(
    x: Array[T], mask: Array[Mask], out: Array[T], scale: T, BLOCK: Const[int], LONG: Const[bool]
) -> None:
    """The softmax of each row of `x * scale + mask`. Launch a block for each."""
    normalize(x, mask, scale, out, BLOCK, LONG, False)


@ff.kernel(block="BLOCK")
def softmax_gradient(
    dy: Array[T],
    x: Array[T],
    dx: Array[T],
    BLOCK: Const[int],
    RUNS: Const[int],
    WIDTH: Const[int],
    LONG: Const[bool],
    LOG: Const[bool],
) -> None:
    """The gradient of the softmax of each row of `x`, or of its logarithm. Launch a block for each."""
    differentiate(dy, x, None, None, dx, (BLOCK, RUNS, WIDTH), LONG, LOG)


@ff.kernel(block="BLOCK")
def masked_gradient(
    dy: Array[T],
    x: Array[T],
    mask: Array[Mask],
    dx: Array[T],
    scale: T,
    BLOCK: Const[int],
    RUNS: Const[int],
    WIDTH: Const[int],
    LONG: Const[bool],
) -> None:
    """The gradient of the softmax of each row of `x * scale + mask`. Launch a block for each."""
    differentiate(dy, x, mask, scale, dx, (BLOCK, RUNS, WIDTH), LONG, False)


@ff.func
def _one_term(x: Any) -> Any:
    return x, type(x)(1.0)


@ff.func
def _merged(a: Any, b: Any) -> Any:
    """Each is a peak, and a sum of exp(x - peak). Equal peaks may be infinite, so they are not subtracted."""
    gap = 0.0 if a[0] == b[0] else a[0] - b[0]
    higher, lower = a[1] if gap > 0.0 else b[1], b[1] if gap > 0.0 else a[1]
    return max(a[0], b[0]), higher + lower * ff.exp(-abs(gap))


@ff.func
def _logarithm(state: Any) -> Any:
    return state[0] + ff.log(state[1])


_LOGSUMEXP = ff.reduction(
    _merged, map=_one_term, finish=_logarithm, identity=(-math.inf, 0.0), commutative=True, name="logsumexp"
)

softmax_f32 = softmax_rows.specialize(T=f32, BLOCK=256, LONG=False)
softmax_f16 = softmax_rows.specialize(T=f16, BLOCK=256, LONG=False)
softmax_bf16 = softmax_rows.specialize(T=bf16, BLOCK=256, LONG=False)
softmax_long_f32 = softmax_rows.specialize(T=f32, BLOCK=256, LONG=True)
log_softmax_f32 = log_softmax_rows.specialize(T=f32, BLOCK=256, LONG=False)
softmax_scaled_masked_f32 = masked_rows.specialize(T=f32, Mask=f32, BLOCK=256, LONG=False)
_ANY_ROW: dict[str, Any] = {"T": f32, "BLOCK": 256, "RUNS": CHUNK, "WIDTH": 1, "LONG": True}
softmax_backward_f32 = softmax_gradient.specialize(**_ANY_ROW, LOG=False)
log_softmax_backward_f32 = softmax_gradient.specialize(**_ANY_ROW, LOG=True)
softmax_scaled_masked_backward_f32 = masked_gradient.specialize(**_ANY_ROW, Mask=f32)
logsumexp_f32 = _LOGSUMEXP.kernel(f32)


def _gradient_constants(dx: ff.DeviceArray) -> tuple[int, int, int, bool]:
    """`BLOCK`, `RUNS`, `WIDTH` and `LONG`."""
    cols = dx.shape[1]
    block, width = choose_block(dx.device, cols)[0], math.gcd(cols, _VECTOR_BYTES // dx.dtype.itemsize)
    is_long = cols > block * _MOST_HELD
    held = CHUNK if is_long or cols <= block * CHUNK else _MOST_HELD
    return block, held // width, width, is_long


def _forward(kernel: ff.Kernel, x: ff.DeviceArray, out: ff.DeviceArray) -> None:
    rows, cols = x.shape
    kernel(x, out, *choose_block(x.device, cols), blocks=rows)


def _backward(is_log: bool, dy: ff.DeviceArray, x: ff.DeviceArray, dx: ff.DeviceArray) -> None:
    softmax_gradient(dy, x, dx, *_gradient_constants(dx), is_log, blocks=len(dx))


def _along(op: str, call: ff.Operands, axis: int, launch: Callable[..., None], variant: Any) -> Any:
    """The call's arrays are `x`, or `dy` and `x`. `launch` takes `variant`, their rows, and the result's."""
    arrays = call.arrays
    x, is_forward = arrays[-1], len(arrays) == 1
    row_length(op, "x", x, FLOATS)
    if not is_forward:
        check_array(op, "dy", arrays[0], x.dtype, x.shape)
    rank = x.ndim
    axis = integer(op, "axis", axis, -rank, rank - 1) % rank
    result = call.output(x.shape, x.dtype, in_place=is_forward)
    if x.size and axis == rank - 1:
        launch(variant, *map(as_rows, arrays), as_rows(result))
    elif x.size:
        order = (*range(axis), *range(axis + 1, rank), axis)
        moved = [each.transpose(order) for each in arrays]
        scratch = call.empty(moved[0].shape, x.dtype)
        launch(variant, *map(as_rows, moved), as_rows(scratch))
        result.transpose(order)[...] = scratch
    return call.finish()


def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along an axis. A row that holds NaN or +inf, or only -inf, gives NaN."""
    return _along("softmax", ff.Operands("softmax", x=x, out=out), axis, _forward, softmax_rows)


def softmax_backward(dy: Any, x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """The gradient of `softmax`, from its input."""
    op = "softmax_backward"
    return _along(op, ff.Operands(op, dy=dy, x=x, out=out), axis, _backward, False)


def log_softmax(x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """`x - log(sum(exp(x)))` along an axis."""
    return _along("log_softmax", ff.Operands("log_softmax", x=x, out=out), axis, _forward, log_softmax_rows)


def log_softmax_backward(dy: Any, x: Any, axis: int = -1, *, out: Any = None) -> Any:
    """The gradient of `log_softmax`, from its input."""
    op = "log_softmax_backward"
    return _along(op, ff.Operands(op, dy=dy, x=x, out=out), axis, _backward, True)


def logsumexp(
    x: Any, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False, out: Any = None
) -> Any:
    """`log(sum(exp(x)))` over some axes, or all, with no overflow. It is -inf for no elements."""
    call = ff.Operands("logsumexp", x=x, out=out)
    (x,) = call.arrays
    check_dtype("logsumexp", "x", x, FLOATS)
    return finish_reduction(call, _LOGSUMEXP, (x,), axis, keepdims, x.dtype)


def _check_masked(op: str, scores: ff.DeviceArray, mask: ff.DeviceArray, scale: float) -> float:
    row_length(op, "scores", scores, FLOATS)
    check_dtype(op, "mask", mask, dict.fromkeys((scores.dtype, *dtypes(f32))))
    check_array(op, "mask", mask, mask.dtype, scores.shape)
    return real(op, "scale", scale)


def softmax_scaled_masked(scores: Any, mask: Any, scale: float = 1.0, *, out: Any = None) -> Any:
    """`softmax(scores * scale + mask)` along the last axis. A row that is all -inf gives zeros."""
    op = "softmax_scaled_masked"
    call = ff.Operands(op, scores=scores, mask=mask, out=out)
    scores, mask = call.arrays
    scale = _check_masked(op, scores, mask, scale)
    result = call.output(scores.shape, scores.dtype, in_place=True)
    if scores.size:
        rows, cols = (result := as_rows(result)).shape
        # The mask takes registers too, so a row is long at half the length.
        block, is_long = choose_block(call.device, cols)[0], choose_block(call.device, 2 * cols)[1]
        masked_rows(as_rows(scores), as_rows(mask), result, scale, block, is_long, blocks=rows)
    return call.finish()


def softmax_scaled_masked_backward(
    dy: Any, scores: Any, mask: Any, scale: float = 1.0, *, out: Any = None
) -> Any:
    """The gradient of `scores`. The mask gets none."""
    op = "softmax_scaled_masked_backward"
    call = ff.Operands(op, dy=dy, scores=scores, mask=mask, out=out)
    dy, scores, mask = call.arrays
    scale = _check_masked(op, scores, mask, scale)
    check_array(op, "dy", dy, scores.dtype, scores.shape)
    result = call.output(scores.shape, scores.dtype)
    if scores.size:
        dx = as_rows(result)
        masked_gradient(*map(as_rows, call.arrays), dx, scale, *_gradient_constants(dx), blocks=len(dx))
    return call.finish()
