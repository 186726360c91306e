"""The attention ops. All four run one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, dtypes, integer, real
from .flash import EXTRA_COLUMNS, LOG2_E, attend, merge_splits
from .tiling import MAX_HEAD_SIZE, choose_splits, choose_tiling

__all__ = [
    "flash_attention",
    "flash_attention_causal",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_causal",
]

_F32 = dtypes(ff.f32)
# Between these, a scale can be applied after the maximum is subtracted.
_LEAST_LATE_SCALE, _MAX_SCALE = 1e-30, 1e38
# With no more queries than this in each head, heads that share keys are worth taking in one block.
_FEW_QUERIES = 64


def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    out: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`, over the last two axes. `causal` hides key j from query i < j.

    `k` and `v` may have fewer heads than `q`, on the third axis from the end.
    """
    return _attention("scaled_dot_product_attention", q, k, v, mask, scale, causal, out)


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    out: Any = None,
) -> Any:
    """The same as `scaled_dot_product_attention`."""
    return _attention("flash_attention", q, k, v, mask, scale, causal, out)


def flash_attention_causal(q: Any, k: Any, v: Any, scale: float | None = None, *, out: Any = None) -> Any:
    """`scaled_dot_product_attention` with `causal=True`."""
    return _attention("flash_attention_causal", q, k, v, None, scale, True, out)


def scaled_dot_product_attention_causal(
    q: Any, k: Any, v: Any, seq_len: int, num_heads: int, *, out: Any = None
) -> Any:
    """Causal attention on packed arrays, of shape (batch * seq_len, num_heads * head size)."""
    op = "scaled_dot_product_attention_causal"
    call = ff.Operands(op, q=q, k=k, v=v, out=out)
    q, k, v = call.arrays
    check_dtype(op, "q", q, FLOATS)
    seq_len, num_heads = integer(op, "seq_len", seq_len, 1), integer(op, "num_heads", num_heads, 1)
    if q.ndim != 2 or q.shape[0] % seq_len or q.shape[1] % num_heads:
        wanted = f"(batch * {seq_len}, {num_heads} * head size)"
        raise ValueError(f"{op}: 'q' must have shape {wanted}, not {q.shape}")
    check_array(op, "k", k, q.dtype, q.shape)
    check_array(op, "v", v, q.dtype, q.shape)
    size = _head_size(op, "q", q.shape[1] // num_heads, 1)
    result = call.output(q.shape, q.dtype)
    if result.size:
        q, k, v, result = (
            x.reshape(-1, seq_len, num_heads, size).transpose(0, 2, 1, 3) for x in (q, k, v, result)
        )
        attend_into(call, [q, k, v, result], size**-0.5, causal=True)
    return call.finish()


def _attention(op: str, q: Any, k: Any, v: Any, mask: Any, scale: Any, causal: bool, out: Any) -> Any:
    call = ff.Operands(op, q=q, k=k, v=v, mask=mask, out=out)
    q, k, v, mask = call.arrays
    masks, scale = checked(op, q, k, v, mask, scale)
    result = call.output((*q.shape[:-1], v.shape[-1]), q.dtype)
    if result.size and k.size:
        for_each_batch([q, k, v, result, *masks], lambda each: attend_into(call, each, scale, bool(causal)))
    elif result.size:
        result[...] = 0
    return call.finish()


def checked(op: str, q: Any, k: Any, v: Any, mask: Any, scale: Any) -> tuple[list[ff.DeviceArray], float]:
    """The mask, if the kernels need one, and the scale."""
    _check_shapes(op, q, k, v)
    scale = q.shape[-1] ** -0.5 if scale is None else real(op, "scale", scale)
    if not abs(scale) <= _MAX_SCALE:
        raise ValueError(f"{op}: 'scale' must be from {-_MAX_SCALE} to {_MAX_SCALE}, not {scale}")
    if mask is None and scale < _LEAST_LATE_SCALE:
        mask = ff.zeros((), q.dtype, q.device)
    return [] if mask is None else [_broadcast_mask(op, mask, q, k.shape[-2])], scale


def _check_shapes(op: str, q: ff.DeviceArray, k: ff.DeviceArray, v: ff.DeviceArray) -> None:
    check_dtype(op, "q", q, FLOATS)
    check_dtype(op, "k", k, (q.dtype,))
    check_dtype(op, "v", v, (q.dtype,))
    shape, keys = q.shape, k.shape
    if len(shape) < 2:
        raise ValueError(f"{op}: 'q' must have shape (..., length, head size), not {shape}")
    if len(keys) != len(shape) or keys[:-3] != shape[:-3] or keys[-1] != shape[-1]:
        raise ValueError(f"{op}: 'k' {keys} may differ from 'q' {shape} only in its heads and length")
    if len(shape) > 2 and (shape[-3] % keys[-3] if keys[-3] else shape[-3]):
        raise ValueError(f"{op}: the {keys[-3]} heads of 'k' must divide the {shape[-3]} heads of 'q'")
    if v.shape[:-1] != keys[:-1]:
        raise ValueError(f"{op}: 'v' {v.shape} may differ from 'k' {keys} only in its head size")
    _head_size(op, "q", shape[-1], 1)
    _head_size(op, "v", v.shape[-1], 0)


def _head_size(op: str, name: str, size: int, least: int) -> int:
    if not least <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"{op}: '{name}' must have a head size from {least} to {MAX_HEAD_SIZE}, not {size}")
    return size


def _broadcast_mask(op: str, mask: ff.DeviceArray, q: ff.DeviceArray, length: int) -> ff.DeviceArray:
    check_dtype(op, "mask", mask, dict.fromkeys((q.dtype, *_F32)))
    scores = (*q.shape[:-1], length)
    if mask.shape == (math.prod(scores[:-1]), length):
        mask = mask.reshape(scores)
    padded = (1,) * (len(scores) - mask.ndim) + mask.shape
    if len(padded) > len(scores) or any(n not in (1, m) for n, m in zip(padded, scores, strict=True)):
        raise ValueError(f"{op}: 'mask' {mask.shape} does not broadcast to the scores' shape {scores}")
    batch = padded[:-3] if math.prod(padded[:-3]) == 1 else scores[:-3]
    return ff.broadcast_to(mask.reshape(padded), (*batch, *padded[-3:-1], length))


def for_each_batch(arrays: list[ff.DeviceArray], launch: Callable[[list[ff.DeviceArray]], None]) -> None:
    """Brings the arrays to four axes. Copying a broadcast mask to do so could take quadratic memory."""
    if arrays[0].ndim != 4:
        try:
            arrays = [x.reshape(-1, *(1, *x.shape)[-3:], copy=False) for x in arrays]
        except ValueError:
            for index in range(len(arrays[0])):
                for_each_batch([x[index % len(x)] for x in arrays], launch)
            return
    launch(arrays)


def attend_into(call: ff.Operands, arrays: list[ff.DeviceArray], scale: float, causal: bool) -> None:
    """`arrays` are q, k, v, the result, and perhaps a mask."""
    q, k, v, result, *masks = arrays
    (batch, heads, rows, depth), (_, key_heads, length, width) = q.shape, v.shape
    masked = bool(masks)
    mask = masks[0] if masked else q
    is_mask_shared = not masked or mask.shape[1:3] == (1, 1)
    if heads > key_heads and rows <= _FEW_QUERIES and not causal and is_mask_shared:
        # The heads of a group become rows of one, so that their keys are read once.
        heads, rows = key_heads, heads // key_heads * rows
        q, result = q.reshape(batch, heads, rows, depth), result.reshape(batch, heads, rows, width)
    tiling = choose_tiling(call.device, q.dtype.itemsize, min(rows, 128), depth, width, masked)
    parts = -(-rows // tiling.queries)
    steps = -(-(min(rows, length) if causal else length) // tiling.keys)
    splits = choose_splits(call.device, batch * heads * parts, steps)
    target = result
    if splits > 1:
        shape = batch, heads, splits, rows, tiling.width + EXTRA_COLUMNS
        target = call.empty(shape, ff.f64 if q.dtype.itemsize == 8 else ff.f32)
    options = *tiling, causal, masked, splits > 1
    attend(q, k, v, mask, target, scale, *options, blocks=(batch, heads, splits, parts))
    if splits > 1:
        merge_splits(target, result, LOG2_E * (1.0 if masked else scale), threads=result.shape)
