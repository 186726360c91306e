"""The gradients of Mamba-3's scans. They run the scan four times, and only ever multiply by a decay."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..reductions.totals import RUNNING_SUMS, SUMS
from . import row_gradients
from .layout import D_MIX, D_SKIP, INTERVAL, SLICES, STRETCH, scan_tiling
from .operands import MIMO, SISO, checked
from .passes import Passes

__all__ = ["mamba3_mimo_backward", "mamba3_siso_backward"]


def mamba3_siso_backward(
    dy: Any, c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any,
    b_bias: Any, d: Any = None,
) -> Any:  # fmt: skip
    """The gradient of each operand of `mamba3_siso`, in order, with None for one that is None."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d
    return _backward("mamba3_siso_backward", dy, dict(zip(SISO, operands, strict=True)))


def mamba3_mimo_backward(
    dy: Any, c: Any, b: Any, x: Any, z: Any, adt: Any, dt: Any, trap: Any, angle: Any, c_bias: Any,
    b_bias: Any, d: Any, mimo_x: Any, mimo_z: Any, mimo_o: Any, norm_weight: Any = None,
) -> Any:  # fmt: skip
    """The gradient of each operand of `mamba3_mimo`, in order, with None for one that is None."""
    operands = c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, mimo_x, mimo_z, mimo_o, norm_weight
    return _backward("mamba3_mimo_backward", dy, dict(zip(MIMO, operands, strict=True)))


def _backward(op: str, dy: Any, operands: dict[str, Any]) -> Any:
    call = ff.Operands(op, dy=dy, **operands)
    sizes, given = checked(op, dict(zip(("dy", *operands), call.arrays, strict=True)))
    grads = {}
    for name in operands:
        if given[name] is not None:
            shape, view = sizes.shapes(name)
            grads[name] = call.output(shape, given["x"].dtype).reshape(view)
    if sizes.rows:
        _differentiate(Passes(call, sizes, given), grads)
    else:
        for grad in grads.values():
            grad.fill(0)
    results = dict(zip(grads, call.finish(), strict=True))
    return tuple(results.get(name) for name in operands)


def _differentiate(passes: Passes, grads: dict[str, Any]) -> None:
    sizes, sums = passes.sizes, passes.scratch(D_MIX + passes.sizes.rank**2)
    checkpoints = sizes.batch, sizes.heads, (sizes.length - 1) // INTERVAL
    span, _ = scan_tiling(passes.call.device, sizes.state, sizes.rank, sums.itemsize)
    shape = *checkpoints, SLICES * span, sizes.width
    states, dstates = passes.call.empty(shape, sizes.wide), passes.call.empty(shape, sizes.wide)
    do = _through_ending(passes, grads, passes.scan(passes.q, passes.k, passes.v, saved=states, mixes=True))
    _through_values(
        passes, grads, do, passes.scan(passes.k, passes.q, do, saved=dstates, backwards=True), sums
    )
    _through_keys(passes, grads, do, sums)
    flat, blocks = (*checkpoints, SLICES * span * sizes.width), (*checkpoints[:2], checkpoints[2] + 1)
    row_gradients.decays_backward(
        states.reshape(flat), dstates.reshape(flat), passes.factors, sums, grads["adt"], blocks=blocks
    )
    _through_steps(passes, grads, sums)


def _sum(array: ff.DeviceArray, axis: int, out: ff.DeviceArray | None) -> None:
    if out is not None and out.size:
        SUMS[0](array, ff.f64 if array.itemsize == 8 else ff.f32, axis=axis, out=out)


def _parts(passes: Passes, *leading: int) -> tuple[ff.DeviceArray, tuple[int, int]]:
    """Room for the sums over each stretch of rows, which only MIMO needs, and the blocks that fill it."""
    sizes = passes.sizes
    blocks = -(-sizes.rows // STRETCH), sizes.heads
    return passes.call.empty((*leading, *blocks, sizes.rank, sizes.width * sizes.is_mimo), sizes.wide), blocks


def _through_ending(passes: Passes, grads: dict[str, Any], o: ff.DeviceArray) -> ff.DeviceArray:
    """Turns `o` into its gradient."""
    (parts, blocks), (arrays, flags) = _parts(passes, 3), passes.ending()
    dz = grads.get("z", grads["x"])
    row_gradients.finish_backward(passes.given["dy"], o, *arrays, dz, parts, *flags, blocks=blocks)
    if passes.sizes.is_mimo:
        _sum(parts[0], 0, grads.get("mimo_z"))
        _sum(parts[1], 0, grads["mimo_o"])
        _sum(parts[2, :, :, 0], 0, grads.get("norm_weight"))
    return o


def _through_values(passes: Passes, grads: dict[str, Any], do: Any, later: Any, sums: Any) -> None:
    (parts, blocks), x, is_mimo = _parts(passes), passes.given["x"], passes.sizes.is_mimo
    arrays = do, later, x, passes.given["mimo_x"] if is_mimo else x, passes.factors, grads["x"], parts, sums
    row_gradients.values_backward(*arrays, is_mimo, blocks=blocks)
    _sum(parts, 0, grads.get("mimo_x"))
    _sum(sums[:, :, D_SKIP], 0, grads.get("d"))


def _through_keys(passes: Passes, grads: dict[str, Any], do: Any, sums: Any) -> None:
    """Leaves the gradient of `theta` in its place."""
    sizes, q, k, v = passes.sizes, passes.q, passes.k, passes.v
    dq, dk = passes.scan(do, v, k), passes.scan(v, do, q, backwards=True)
    row_gradients.rotate_backward(q, k, passes.factors, dq, dk, passes.theta, sums, blocks=passes.grid)
    for name, grad in ("c", dq), ("b", dk):
        _sum(
            grad.reshape(sizes.rows, sizes.groups, -1, sizes.rank, sizes.state), 2, grads[name].swapaxes(1, 2)
        )
        _sum(grad, 0, grads[f"{name}_bias"])


def _through_steps(passes: Passes, grads: dict[str, Any], sums: Any) -> None:
    given, sizes, dturn = passes.given, passes.sizes, passes.scratch(passes.sizes.pairs)
    if dturn.size:
        dtheta, later = (passes.along_time(each)[:, ::-1] for each in (passes.theta, dturn))
        RUNNING_SUMS[0](dtheta, sizes.wide, axis=1, out=later)
    arrays = given["dt"], given["trap"], given["angle"], sums, dturn, grads["dt"], grads["trap"]
    row_gradients.steps_backward(*arrays, sizes.length, blocks=passes.grid)
    _sum(dturn, 1, grads["angle"])
