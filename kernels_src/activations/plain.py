"""Activations of one array, and their gradients."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, bf16, f32

from ..arguments import FLOATS, check_array, check_dtype, real
from . import curves

__all__ = [
    "elu", "elu_backward", "exp_backward", "gelu", "gelu_backward", "leaky_relu", "leaky_relu_backward",
    "mish", "mish_backward", "relu", "relu_backward", "sigmoid", "sigmoid_backward", "silu", "silu_backward",
    "softplus", "softplus_backward", "tanh_backward",
]  # fmt: skip


@ff.elementwise
def activation(x: Any, alpha: Any, CURVE: Const[Any], NARROW: Const[bool]) -> Any:
    """The activation of each element."""
    return CURVE(x, x, alpha, NARROW)[0]


@ff.elementwise
def activation_gradient(dy: Any, x: Any, alpha: Any, CURVE: Const[Any], NARROW: Const[bool]) -> Any:
    """`dy` times the activation's slope at `x`."""
    return CURVE(x, dy, alpha, NARROW)[1]


def _exported(name: str) -> ff.Kernel:
    curve = name.removesuffix("_backward")
    rest = 1.0 if curve in ("leaky_relu", "elu") else None, getattr(curves, curve), False
    return activation.kernel(f32, *rest) if name == curve else activation_gradient.kernel(f32, f32, *rest)


_OTHER_GELUS = ("gelu_tanh", "gelu_tanh_backward", "gelu_sigmoid", "gelu_sigmoid_backward")
globals().update({f"{name}_f32": _exported(name) for name in (*__all__, *_OTHER_GELUS)})
gelu_bf16 = activation.kernel(bf16, None, curves.gelu, True)


def _forward(op: str, curve: Any, x: Any, out: Any, alpha: float | None = None) -> Any:
    if type(x) is ff.DeviceArray and out is None and x.dtype in FLOATS:
        return activation(x, alpha, curve, x.dtype.itemsize == 2)
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    check_dtype(op, "x", x, FLOATS)
    activation(x, alpha, curve, x.dtype.itemsize == 2, out=call.output(x.shape, x.dtype, in_place=True))
    return call.finish()


def _backward(op: str, curve: Any, dy: Any, x: Any, out: Any, alpha: float | None = None) -> Any:
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    check_dtype(op, "x", x, FLOATS)
    check_array(op, "dy", dy, x.dtype, x.shape)
    dx = call.output(x.shape, x.dtype, in_place=True)
    activation_gradient(dy, x, alpha, curve, x.dtype.itemsize == 2, out=dx)
    return call.finish()


def relu(x: Any, *, out: Any = None) -> Any:
    """`max(x, 0)`."""
    return _forward("relu", curves.relu, x, out)


def relu_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `relu`."""
    return _backward("relu_backward", curves.relu, dy, x, out)


def leaky_relu(x: Any, alpha: float = 0.01, *, out: Any = None) -> Any:
    """`x` where it is above 0, and else `alpha * x`."""
    return _forward("leaky_relu", curves.leaky_relu, x, out, real("leaky_relu", "alpha", alpha))


def leaky_relu_backward(dy: Any, x: Any, alpha: float = 0.01, *, out: Any = None) -> Any:
    """The gradient of `leaky_relu`."""
    return _backward(
        "leaky_relu_backward", curves.leaky_relu, dy, x, out, real("leaky_relu_backward", "alpha", alpha)
    )


def elu(x: Any, alpha: float = 1.0, *, out: Any = None) -> Any:
    """`x` where it is above 0, and else `alpha * (exp(x) - 1)`."""
    return _forward("elu", curves.elu, x, out, real("elu", "alpha", alpha))


def elu_backward(dy: Any, x: Any, alpha: float = 1.0, *, out: Any = None) -> Any:
    """The gradient of `elu`."""
    return _backward("elu_backward", curves.elu, dy, x, out, real("elu_backward", "alpha", alpha))


def sigmoid(x: Any, *, out: Any = None) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _forward("sigmoid", curves.sigmoid, x, out)


def sigmoid_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `sigmoid`."""
    return _backward("sigmoid_backward", curves.sigmoid, dy, x, out)


def silu(x: Any, *, out: Any = None) -> Any:
    """`x * sigmoid(x)`."""
    return _forward("silu", curves.silu, x, out)


def silu_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `silu`."""
    return _backward("silu_backward", curves.silu, dy, x, out)


def softplus(x: Any, *, out: Any = None) -> Any:
    """`log(1 + exp(x))`."""
    return _forward("softplus", curves.softplus, x, out)


def softplus_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `softplus`."""
    return _backward("softplus_backward", curves.softplus, dy, x, out)


def mish(x: Any, *, out: Any = None) -> Any:
    """`x * tanh(softplus(x))`."""
    return _forward("mish", curves.mish, x, out)


def mish_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `mish`."""
    return _backward("mish_backward", curves.mish, dy, x, out)


def gelu(x: Any, approximate: str = "none", *, out: Any = None) -> Any:
    """`x` times the normal distribution function of `x`, or its "tanh" or "sigmoid" approximation."""
    return _forward("gelu", curves.gelu_form("gelu", approximate), x, out)


def gelu_backward(dy: Any, x: Any, approximate: str = "none", *, out: Any = None) -> Any:
    """The gradient of `gelu`."""
    return _backward("gelu_backward", curves.gelu_form("gelu_backward", approximate), dy, x, out)


def tanh_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `tanh`."""
    return _backward("tanh_backward", curves.tanh, dy, x, out)


def exp_backward(dy: Any, x: Any, *, out: Any = None) -> Any:
    """The gradient of `exp`."""
    return _backward("exp_backward", curves.exp, dy, x, out)
