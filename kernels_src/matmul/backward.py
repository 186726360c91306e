"""Gradients of matrix products. Each is a product itself, on views of the arguments."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from ..arguments import check_array
from ..reductions import totals
from .epilogues import ACTIVATIONS
from .plans import Form, plan_product
from .products import check_weight, checked_plan, named

__all__ = ["linear_backward", "matmul_backward", "matmul_bias_activation_backward"]

_NN, _NT, _TN = Form(), Form((False, True)), Form((True, False))
_SLOPES = {name: Form(bias=True, activation=name, residual=True, gradient=True) for name in ACTIVATIONS}


def matmul_backward(dy: Any, a: Any, b: Any) -> Any:
    """The gradients of `a` and `b`, each summed over the axes along which it was broadcast."""
    op = "matmul_backward"
    call = ff.Operands(op, dy=dy, a=a, b=b)
    dy, a, b = call.arrays
    plan = checked_plan(op, _NN, a, b)
    check_array(op, "dy", dy, a.dtype, plan.shape)
    _operand_gradients(op, call, dy, a, b)
    return call.finish()


def matmul_bias_activation_backward(dy: Any, a: Any, b: Any, bias: Any, activation: str) -> Any:
    """The gradients of `a`, `b` and `bias`."""
    op = "matmul_bias_activation_backward"
    form = named(op, "activation", activation, _SLOPES)
    call = ff.Operands(op, dy=dy, a=a, b=b, bias=bias)
    dy, a, b, bias = call.arrays
    plan = checked_plan(op, form, a, b, bias)
    check_array(op, "dy", dy, a.dtype, plan.shape)
    if activation != "none":
        before = call.empty(plan.shape, a.dtype)
        plan.launch(call, a, b, bias, dy, before)
        dy = before
    _operand_gradients(op, call, dy, a, b)
    _bias_gradient(call, dy if b.ndim > 1 else dy[..., None])
    return call.finish()


def linear_backward(dy: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """The gradients of `x`, `weight` and, if there is one, `bias`."""
    op = "linear_backward"
    call = ff.Operands(op, dy=dy, x=x, weight=weight, bias=bias)
    dy, x, weight, bias = call.arrays
    check_weight(op, weight)
    plan = checked_plan(op, _NT, x, weight, names=("x", "weight"))
    check_array(op, "dy", dy, x.dtype, plan.shape)
    if bias is not None:
        check_array(op, "bias", bias, x.dtype, weight.shape[:1])
    dx, rows = call.output(x.shape, x.dtype), math.prod(x.shape[:-1])
    if x.ndim != 2:
        dy, x, dx = (each.reshape(rows, each.shape[-1]) for each in (dy, x, dx))
    _product_into(op, call, _NN, dy, weight, dx)
    _product_into(op, call, _TN, dy, x, call.output(weight.shape, x.dtype))
    if bias is not None:
        _bias_gradient(call, dy)
    return call.finish()


def _product_into(op: str, call: ff.Operands, form: Form, a: Any, b: Any, out: ff.DeviceArray) -> None:
    plan = plan_product(op, form, call.device, a.itemsize, (a.shape, a.strides), (b.shape, b.strides))
    plan.launch(call, a, b, None, None, out if out.shape == plan.shape else out.reshape(plan.shape))


def _bias_gradient(call: ff.Operands, dy: ff.DeviceArray) -> None:
    totals.sum(dy, axis=tuple(range(dy.ndim - 1)), out=call.output(dy.shape[-1:], dy.dtype))


def _operand_gradients(op: str, call: ff.Operands, dy: Any, a: Any, b: Any) -> None:
    da, db = call.output(a.shape, a.dtype), call.output(b.shape, b.dtype)
    if b.ndim == 1:
        dy, b, db = dy[..., None], b[:, None], db[:, None]
    if a.ndim == 1:
        dy, a, da = dy[..., None, :], a[None], da[None]
    batch = dy.shape[:-2]
    _product_into(op, call, _TN, *_stacked(batch, da, dy.mT, b.mT), da)
    _product_into(op, call, _TN, *_stacked(batch, db, a, dy), db)


def _stacked(batch: tuple[int, ...], gradient: ff.DeviceArray, *factors: ff.DeviceArray) -> tuple[Any, Any]:
    """The two factors, with the matrices that add to one of `gradient` set one below another.

    So the product itself sums them: it rounds once, and stores no gradient for each.
    """
    axes = len(batch)
    own = (1,) * (axes + 2 - gradient.ndim) + gradient.shape
    summed = [axis for axis in range(axes) if own[axis] != batch[axis]]
    if not summed:
        return factors[0], factors[1]
    kept, copies = [axis for axis in range(axes) if axis not in summed], math.prod(batch[i] for i in summed)
    stacks = []
    for factor in factors:
        moved = factor[(None,) * (axes + 2 - factor.ndim)].transpose(*kept, *summed, axes, axes + 1)
        stacks.append(moved.reshape(*moved.shape[: len(kept)], copies * moved.shape[-2], moved.shape[-1]))
    return stacks[0], stacks[1]
