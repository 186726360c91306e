"""An activation of one array times another, and the gradients of both."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, f32

from ..arguments import FLOATS, check_array, check_dtype, integer, row_length
from . import curves

__all__ = [
    "gelu_mul", "gelu_mul_backward", "relu_mul", "relu_mul_backward", "sigmoid_mul", "sigmoid_mul_backward",
    "silu_mul", "silu_mul_backward", "swiglu", "swiglu_backward",
]  # fmt: skip


@ff.elementwise
def gated(a: Any, b: Any, CURVE: Const[Any], NARROW: Const[bool]) -> Any:
    """The activation of `a`, times `b`."""
    return CURVE(a, a, None, NARROW)[0] * b


@ff.elementwise
def gated_gradients(dy: Any, a: Any, b: Any, CURVE: Const[Any], NARROW: Const[bool]) -> Any:
    """The gradients of `a` and `b`, for the activation of `a` times `b`."""
    value, da = CURVE(a, dy * b, None, NARROW)
    return da, dy * value


_EXPORTED = {"silu": curves.silu, "gelu": curves.gelu_tanh, "relu": curves.relu, "sigmoid": curves.sigmoid}
for _name, _curve in _EXPORTED.items():
    globals()[f"{_name}_mul_f32"] = gated.kernel(f32, f32, _curve, False)
    globals()[f"{_name}_mul_backward_f32"] = gated_gradients.kernel(f32, f32, f32, _curve, False)


def _halves(x: ff.DeviceArray) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _factors(
    op: str, names: Iterable[str], a: Any, b: Any, size: int | None
) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    first, second = names
    if b is not None or second != "b":
        check_dtype(op, first, a, FLOATS)
        check_array(op, second, b, a.dtype, a.shape)
    elif row_length(op, "a", a, FLOATS) % 2:
        raise ValueError(f"{op}: without 'b', the last axis of 'a' must be even, not {a.shape[-1]}")
    else:
        a, b = _halves(a)
    if size is not None and (integer(op, "intermediate_size", size, 0),) != a.shape[-1:]:
        raise ValueError(f"{op}: 'intermediate_size' is {size}, but each factor has shape {a.shape}")
    return a, b


def _forward(op: str, curve: Any, out: Any, size: int | None = None, **factors: Any) -> Any:
    call = ff.Operands(op, out=out, **factors)
    a, b = _factors(op, factors, call.arrays[0], call.arrays[1], size)
    gated(a, b, curve, a.dtype.itemsize == 2, out=call.output(a.shape, a.dtype, in_place=True))
    return call.finish()


def _backward(op: str, curve: Any, dy: Any, size: int | None = None, **factors: Any) -> Any:
    call = ff.Operands(op, dy=dy, **factors)
    dy, whole, other = call.arrays
    a, b = _factors(op, factors, whole, other, size)
    check_array(op, "dy", dy, a.dtype, a.shape)
    first = call.output(whole.shape, a.dtype)
    results = _halves(first) if other is None else (first, call.output(a.shape, a.dtype))
    gated_gradients(dy, a, b, curve, a.dtype.itemsize == 2, out=results)
    return call.finish()


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """`silu(gate) * up`."""
    return _forward("swiglu", curves.silu, out, gate=gate, up=up)


def swiglu_backward(dy: Any, gate: Any, up: Any) -> Any:
    """The gradients of `gate` and `up`."""
    return _backward("swiglu_backward", curves.silu, dy, gate=gate, up=up)


def silu_mul(a: Any, b: Any = None, *, intermediate_size: int | None = None, out: Any = None) -> Any:
    """`silu(a) * b`. Without `b`, the factors are the halves of the last axis of `a`."""
    return _forward("silu_mul", curves.silu, out, intermediate_size, a=a, b=b)


def silu_mul_backward(dy: Any, a: Any, b: Any = None, *, intermediate_size: int | None = None) -> Any:
    """The gradient of `a`, and of `b` if that is given."""
    return _backward("silu_mul_backward", curves.silu, dy, intermediate_size, a=a, b=b)


def gelu_mul(a: Any, b: Any = None, approximate: str = "tanh", *, out: Any = None) -> Any:
    """As `silu_mul`, with `gelu`, whose default here is the tanh form."""
    return _forward("gelu_mul", curves.gelu_form("gelu_mul", approximate), out, a=a, b=b)


def gelu_mul_backward(dy: Any, a: Any, b: Any = None, approximate: str = "tanh") -> Any:
    """The gradient of `a`, and of `b` if that is given."""
    return _backward("gelu_mul_backward", curves.gelu_form("gelu_mul_backward", approximate), dy, a=a, b=b)


def relu_mul(a: Any, b: Any = None, *, out: Any = None) -> Any:
    """As `silu_mul`, with `relu`."""
    return _forward("relu_mul", curves.relu, out, a=a, b=b)


def relu_mul_backward(dy: Any, a: Any, b: Any = None) -> Any:
    """The gradient of `a`, and of `b` if that is given."""
    return _backward("relu_mul_backward", curves.relu, dy, a=a, b=b)


def sigmoid_mul(a: Any, b: Any = None, *, out: Any = None) -> Any:
    """As `silu_mul`, with `sigmoid`."""
    return _forward("sigmoid_mul", curves.sigmoid, out, a=a, b=b)


def sigmoid_mul_backward(dy: Any, a: Any, b: Any = None) -> Any:
    """The gradient of `a`, and of `b` if that is given."""
    return _backward("sigmoid_mul_backward", curves.sigmoid, dy, a=a, b=b)
