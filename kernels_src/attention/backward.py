"""The gradients of the attention ops."""

from __future__ import annotations

import functools
from typing import Any

from fourfold import lang as ff

from ..arguments import check_array
from .flash_gradients import STATISTICS, key_gradients, query_gradients
from .forward import attend_into, checked, for_each_batch
from .tiling import choose_gradient_tiling

__all__ = ["flash_attention_causal_backward", "scaled_dot_product_attention_backward"]


def scaled_dot_product_attention_backward(
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    out: Any = None,
    lse: Any = None,
) -> Any:
    """The gradients of `q`, `k` and `v`. The mask gets none.

    `out` is the forward op's result, which is only read, and spares working it out again. `lse`, each row's
    log-sum-exp, is not needed: the kernels find it on their way.
    """
    return _backward("scaled_dot_product_attention_backward", dy, q, k, v, mask, scale, causal, out, lse)


def flash_attention_causal_backward(
    dy: Any, q: Any, k: Any, v: Any, scale: float | None = None, *, out: Any = None, lse: Any = None
) -> Any:
    """`scaled_dot_product_attention_backward` with `causal=True`."""
    return _backward("flash_attention_causal_backward", dy, q, k, v, None, scale, True, out, lse)


def _backward(
    op: str, dy: Any, q: Any, k: Any, v: Any, mask: Any, scale: Any, causal: bool, out: Any, lse: Any
) -> Any:
    # To `Operands`, `out` is where a result goes.
    call = ff.Operands(op, dy=dy, q=q, k=k, v=v, mask=mask, result=out, lse=lse)
    dy, q, k, v, mask, out, lse = call.arrays
    masks, scale = checked(op, q, k, v, mask, scale)
    shape = *q.shape[:-1], v.shape[-1]
    check_array(op, "dy", dy, q.dtype, shape)
    if out is not None:
        check_array(op, "out", out, q.dtype, shape)
    if lse is not None:
        check_array(op, "lse", lse, ff.element_dtype(_sum_type(q)), shape[:-1])
    gradients = [call.output(x.shape, x.dtype) for x in (q, k, v)]
    if not (dy.size and k.size):
        for gradient in gradients:
            gradient[...] = 0
        return call.finish()
    options = {"scale": scale, "causal": bool(causal)}
    if out is None:
        out = call.empty(shape, q.dtype)
        for_each_batch([q, k, v, out, *masks], functools.partial(attend_into, call, **options))
    if dy.strides[-1] != dy.itemsize or 0 in dy.strides:
        # As autograd gives for a sum. Each tile of keys reads all of it, so a copy pays.
        dy = dy.copy()
    for_each_batch([q, k, v, dy, out, *gradients, *masks], functools.partial(_launch, call, **options))
    return call.finish()


def _sum_type(q: ff.DeviceArray) -> Any:
    return ff.f64 if q.itemsize == 8 else ff.f32


def _launch(call: ff.Operands, arrays: list[ff.DeviceArray], scale: float, causal: bool) -> None:
    q, k, v, dy, out, dq, dk, dv, *masks = arrays
    (batch, heads, rows, depth), (_, key_heads, length, width) = q.shape, v.shape
    masked = bool(masks)
    inputs = q, k, v, masks[0] if masked else q, dy
    tiling, is_apart = choose_gradient_tiling(call.device, q.itemsize, depth, width, masked)
    parts = -(-rows // tiling.queries)
    statistics = call.empty((batch, heads, STATISTICS, parts * tiling.queries), _sum_type(q))
    options = scale, *tiling, causal, masked
    query_gradients(*inputs, out, statistics, dq, *options, blocks=(batch, heads, parts))
    blocks = batch, key_heads, -(-length // tiling.queries)
    for wanted in ((True, False), (False, True)) if is_apart else ((True, True),):
        key_gradients(*inputs, statistics, dk, dv, *options, *wanted, blocks=blocks)
