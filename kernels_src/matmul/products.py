"""Matrix products: plain, batched, with a fused ending, and over semirings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype
from .epilogues import ACTIVATIONS
from .plans import Form, Plan, plan_product
from .semirings import SEMIRINGS

__all__ = [
    "bmm", "bmm_nt", "bmm_tn", "linear", "matmul", "matmul_bias", "matmul_bias_activation",
    "matmul_bias_residual", "matmul_bt", "semiring_matmul",
]  # fmt: skip

_NN, _NT, _TN = Form(), Form((False, True)), Form((True, False))
_LINEAR, _RESIDUAL = Form((False, True), bias=True), Form(bias=True, residual=True)
_ACTIVATED = {name: Form(bias=True, activation=name) for name in ACTIVATIONS}
_OVER = {name: Form(semiring=name) for name in SEMIRINGS}


def matmul(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a @ b`, as in NumPy: leading axes are broadcast, and either may be a vector."""
    return _multiply("matmul", _NN, ff.Operands("matmul", a=a, b=b, out=out))


def matmul_bt(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a @ b.mT`."""
    return _multiply("matmul_bt", _NT, ff.Operands("matmul_bt", a=a, b=b, out=out))


def matmul_bias(a: Any, b: Any, bias: Any, *, out: Any = None) -> Any:
    """`a @ b + bias`, with an element of `bias` for each column."""
    op = "matmul_bias"
    return _multiply(op, _ACTIVATED["none"], ff.Operands(op, a=a, b=b, bias=bias, out=out))


def matmul_bias_activation(a: Any, b: Any, bias: Any, activation: str, *, out: Any = None) -> Any:
    """`activation(a @ b + bias)`: "none", "relu", "gelu" (the tanh form), "silu", "sigmoid" or "tanh"."""
    op = "matmul_bias_activation"
    form = named(op, "activation", activation, _ACTIVATED)
    return _multiply(op, form, ff.Operands(op, a=a, b=b, bias=bias, out=out))


def matmul_bias_residual(a: Any, b: Any, bias: Any, residual: Any, *, out: Any = None) -> Any:
    """`a @ b + bias + residual`, where `residual` has the result's shape."""
    op = "matmul_bias_residual"
    return _multiply(op, _RESIDUAL, ff.Operands(op, a=a, b=b, bias=bias, residual=residual, out=out))


def semiring_matmul(a: Any, b: Any, semiring: str, *, out: Any = None) -> Any:
    """`a @ b` with other operations for the sum and the product, named in that order.

    They are "min_plus", "max_plus", "max_min", "min_max", "or_and" (which gives 0 or 1) or "plus_max".
    """
    op = "semiring_matmul"
    return _multiply(op, named(op, "semiring", semiring, _OVER), ff.Operands(op, a=a, b=b, out=out))


def linear(x: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    """`x @ weight.T + bias`, for a `weight` of shape (outputs, inputs)."""
    call = ff.Operands("linear", x=x, weight=weight, bias=bias, out=out)
    check_weight("linear", call.arrays[1])
    return _multiply("linear", _NT if bias is None else _LINEAR, call, ("x", "weight"))


def bmm(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a[i] @ b[i]` for each `i`."""
    return _batched("bmm", _NN, a, b, out)


def bmm_nt(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a[i] @ b[i].T` for each `i`."""
    return _batched("bmm_nt", _NT, a, b, out)


def bmm_tn(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a[i].T @ b[i]` for each `i`."""
    return _batched("bmm_tn", _TN, a, b, out)


def _batched(op: str, form: Form, a: Any, b: Any, out: Any) -> Any:
    call = ff.Operands(op, a=a, b=b, out=out)
    a, b = call.arrays
    if a is not None and b is not None and not (a.ndim == b.ndim == 3 and len(a) == len(b)):
        raise ValueError(
            f"{op}: 'a' and 'b' must have 3 axes, the first of one extent, not shapes {a.shape} and {b.shape}"
        )
    return _multiply(op, form, call)


def named(op: str, name: str, value: Any, forms: Mapping[str, Form]) -> Form:
    if not isinstance(value, str) or value not in forms:
        raise ValueError(f"{op}: '{name}' must be one of {', '.join(forms)}, not {value!r}")
    return forms[value]


def check_weight(op: str, weight: ff.DeviceArray | None) -> None:
    if weight is not None and weight.ndim != 2:
        raise ValueError(f"{op}: 'weight' must have 2 axes, not {weight.ndim}")


def checked_plan(
    op: str, form: Form, a: Any, b: Any, bias: Any = None, names: tuple[str, str] = ("a", "b")
) -> Plan:
    check_dtype(op, names[0], a, FLOATS)
    dtype = a.dtype
    check_dtype(op, names[1], b, (dtype,))
    if not (a.shape and b.shape):
        raise ValueError(f"{op}: '{names[bool(a.shape)]}' must have at least one axis")
    plan = plan_product(op, form, a.device, dtype.itemsize, (a.shape, a.strides), (b.shape, b.strides))
    if form.bias:
        check_array(op, "bias", bias, dtype, plan.shape[-1:] if b.ndim > 1 else (1,))
    return plan


def _multiply(op: str, form: Form, call: ff.Operands, names: tuple[str, str] = ("a", "b")) -> Any:
    a, b, bias, residual = (call.arrays + [None] * 2)[:4]
    plan = checked_plan(op, form, a, b, bias, names)
    if form.residual:
        check_array(op, "residual", residual, a.dtype, plan.shape)
    plan.launch(call, a, b, bias, residual, call.output(plan.shape, a.dtype))
    return call.finish()
