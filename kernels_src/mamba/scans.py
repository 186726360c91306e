"""Mamba-3's scans over a sequence, and its steps for decoding."""

from __future__ import annotations

from typing import Annotated, Any

from fourfold import lang as ff

from . import rows
from .operands import MIMO, SISO, STATES, checked
from .passes import Passes

__all__ = ["mamba3_mimo", "mamba3_mimo_step", "mamba3_siso", "mamba3_siso_step"]

# `ff.torch_op` takes a function that updates its arguments, and gives a bare `Any`, to have no result.
_Result = Annotated[Any, "an array"]


def mamba3_siso(
    c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any, b_bias: Any,
    d: Any = None, *, out: Any = None,
) -> Any:  # fmt: skip
    """The scan with one input and one output to a head, from zero states. `z` and `d` may be None."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d
    return _forward("mamba3_siso", SISO, operands, out)


def mamba3_mimo(
    c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any, b_bias: Any,
    d: Any, mimo_x: Any, mimo_z: Any, mimo_o: Any, norm_weight: Any = None, *, out: Any = None,
) -> Any:  # fmt: skip
    """The scan in which several ranks share a head's state. `z`, `d` and `norm_weight` may be None."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, mimo_x, mimo_z, mimo_o, norm_weight
    return _forward("mamba3_mimo", MIMO, operands, out)


def mamba3_siso_step(
    c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any, b_bias: Any,
    d: Any, ssm_state: Any, angle_state: Any, k_state: Any, v_state: Any, *, out: Any = None,
) -> _Result:  # fmt: skip
    """One step of `mamba3_siso`, which updates the four states in place."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d
    states = ssm_state, angle_state, k_state, v_state
    return _forward("mamba3_siso_step", SISO + STATES, operands + states, out)


def mamba3_mimo_step(
    c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any, b_bias: Any,
    d: Any, mimo_x: Any, mimo_z: Any, mimo_o: Any, norm_weight: Any, ssm_state: Any, angle_state: Any,
    k_state: Any, v_state: Any, *, out: Any = None,
) -> _Result:  # fmt: skip
    """One step of `mamba3_mimo`, which updates the four states in place."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, mimo_x, mimo_z, mimo_o, norm_weight
    states = ssm_state, angle_state, k_state, v_state
    return _forward("mamba3_mimo_step", MIMO + STATES, operands + states, out)


def _forward(op: str, names: tuple[str, ...], operands: tuple[Any, ...], out: Any) -> Any:
    is_step = STATES[0] in names
    call = ff.Operands(
        op, out=out, updates=STATES if is_step else (), **dict(zip(names, operands, strict=True))
    )
    sizes, given = checked(op, dict(zip(names, call.arrays, strict=True)))
    shape, view = sizes.shapes("x")
    y = call.output(shape, given["x"].dtype)
    if y.size:
        passes = Passes(call, sizes, given)
        o = passes.step() if is_step else passes.scan(passes.q, passes.k, passes.v, mixes=True)
        arrays, flags = passes.ending()
        rows.finish(o, *arrays, y.reshape(view), *flags, blocks=passes.grid)
    return call.finish()
