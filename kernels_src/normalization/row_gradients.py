"""The backward kernel of every norm of rows. It reads each array once, and finds the statistics again."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .fused import element

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)


@ff.func
def place(start: int, k: int, cols: int, WIDTH: Const[int]) -> Any:
    """The column of a thread's element k, and whether it is in the row. Past the end, the last run repeats.

    `start` counts runs of WIDTH, which divides `cols`, so each run is one aligned access with no branch.
    """
    run = start + k // WIDTH * ff.block_size() + ff.thread_id()
    return min(run, cols // WIDTH - 1) * WIDTH + k % WIDTH, run < cols // WIDTH


@ff.func
def fetch(x: Any, residual: Any, row: int, start: int, RUNS: Const[int], WIDTH: Const[int]) -> Any:
    """A thread's elements of a row, which are zero past its end."""
    values: Any = ()
    for k in ff.unroll(range(RUNS * WIDTH)):
        col, is_inside = place(start, k, x.shape[1], WIDTH)
        value = element(x, residual, row, col)
        values = (*values, value if is_inside else 0.0)
    return values


@ff.func
def put(out: Any, values: Any, row: int, start: int, WIDTH: Const[int], ADD: Const[bool] = False) -> None:
    """Write a thread's elements of a row, or add them to it."""
    for j in ff.unroll(range(len(values) // WIDTH)):
        run = start + j * ff.block_size() + ff.thread_id()
        if run < out.shape[1] // WIDTH:
            for k in ff.unroll(range(WIDTH)):
                if ADD:
                    out[row, run * WIDTH + k] += values[j * WIDTH + k]
                else:
                    out[row, run * WIDTH + k] = values[j * WIDTH + k]


@ff.func
def put_sums(
    parts: Any,
    dweight: Any,
    dbias: Any,
    start: int,
    WIDTH: Const[int],
    WEIGHTED: Const[bool],
    BIASED: Const[bool],
    ADD: Const[bool],
) -> None:
    if WEIGHTED:
        put(parts, dweight, ff.block_id(), start, WIDTH, ADD)
    if BIASED:
        put(parts, dbias, ff.grid_size() + ff.block_id(), start, WIDTH, ADD)


@ff.func
def gradient_terms(sums: Any, count: int, eps: Any, CENTRED: Const[bool]) -> Any:
    """The offset, scale, level and slope for which dx = scale * (g - level - slope * (d - offset) * scale).

    `sums` are those of d, d * d, g and g * d over the normalised elements, where d is an element less a
    centre near their mean, and g is dy * weight.
    """
    offset = sums[0] / count if CENTRED else 0.0
    level = sums[2] / count if CENTRED else 0.0
    scale = ff.rsqrt(max(sums[1] / count - offset * offset, 0.0) + eps)
    return offset, scale, level, (sums[3] / count - offset * level) * scale


@ff.func
def through_gate(dy: Any, gate: Any) -> Any:
    """dy times silu(gate), and times its derivative."""
    sigmoid = 1.0 / (1.0 + ff.exp(-gate))
    return dy * gate * sigmoid, dy * sigmoid * (1.0 + gate * (1.0 - sigmoid))


@ff.kernel(block="BLOCK")
def norm_rows_backward(
    dy: Array[T],
    dh: Array[T],
    x: Array[T],
    other: Array[T],
    weight: Array[T],
    bias: Array[T],
    dx: Array[T],
    dother: Array[T],
    parts: Array[S],
    eps: T,
    BLOCK: Const[int],
    RUNS: Const[int],
    WIDTH: Const[int],
    LONG: Const[bool],
    CENTRED: Const[bool],
    OTHER: Const[str] = "none",
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = False,
    DH: Const[bool] = False,
) -> None:
    """The gradients of a norm of rows. `other` is the "residual" or the "gate", as OTHER says.

    A row's length is a multiple of WIDTH, and at most BLOCK * RUNS * WIDTH unless LONG. weight and bias have
    G rows; launch any multiple of G blocks. Block b takes every such row from b, and leaves its sums for row
    b % G of dweight in parts[b], and for dbias in parts[blocks + b]. If LONG, parts must start as zeros.
    """
    block, cols, count, span = ff.block_id(), x.shape[1], RUNS * WIDTH, RUNS * BLOCK
    group = block % (weight if WEIGHTED else bias).shape[0] if OTHER == "gate" else 0
    residual = other if OTHER == "residual" else None
    # A row that fits in registers makes one pass of each loop, and so its loads are made only once.
    stop = cols // WIDTH if LONG else 1
    dweight, dbias = ff.local(S, count), ff.local(S, count)
    for row in range(block, x.shape[0], ff.grid_size()):
        xs, dys = fetch(x, residual, row, 0, RUNS, WIDTH), fetch(dy, None, row, 0, RUNS, WIDTH)
        extras = fetch(dh if DH else other, None, row, 0, RUNS, WIDTH) if DH or OTHER == "gate" else dys
        centre = S(0)
        if CENTRED:
            total = sum(xs)
            for start in range(span, stop, span):
                total += sum(fetch(x, residual, row, start, RUNS, WIDTH))
            centre = ff.block_sum(total) / cols
        offsets, squares, levels, slopes = S(0), S(0), S(0), S(0)
        for start in range(0, stop, span):
            if LONG:
                xs, dys = (
                    fetch(x, residual, row, start, RUNS, WIDTH),
                    fetch(dy, None, row, start, RUNS, WIDTH),
                )
                extras = fetch(other, None, row, start, RUNS, WIDTH) if OTHER == "gate" else extras
            for k in ff.unroll(range(count)):
                col, is_inside = place(start, k, cols, WIDTH)
                d = xs[k] - centre if is_inside else 0.0
                g = through_gate(dys[k], extras[k])[0] if OTHER == "gate" else dys[k]
                g *= weight[group, col] if WEIGHTED else 1.0
                offsets, squares, levels, slopes = offsets + d, squares + d * d, levels + g, slopes + g * d
        if CENTRED:
            offsets, squares, levels, slopes = ff.block_sum((offsets, squares, levels, slopes))
        else:
            squares, slopes = ff.block_sum((squares, slopes))
        offset, scale, level, slope = gradient_terms((offsets, squares, levels, slopes), cols, eps, CENTRED)
        for start in range(0, stop, span):
            if LONG:
                xs, dys = (
                    fetch(x, residual, row, start, RUNS, WIDTH),
                    fetch(dy, None, row, start, RUNS, WIDTH),
                )
                extras = (
                    fetch(dh if DH else other, None, row, start, RUNS, WIDTH)
                    if DH or OTHER == "gate"
                    else dys
                )
            dxs, dgates = ff.local(S, count), ff.local(S, count)
            for k in ff.unroll(range(count)):
                col, _ = place(start, k, cols, WIDTH)
                normal, dnormed = (xs[k] - centre - offset) * scale, dys[k]
                w = weight[group, col] if WEIGHTED else 1.0
                if OTHER == "gate":
                    dnormed, dgate = through_gate(dys[k], extras[k])
                    dgates[k] = dgate * (normal * w + (bias[group, col] if BIASED else 0.0))
                dxs[k] = scale * (dnormed * w - level - slope * normal) + (extras[k] if DH else 0.0)
                dweight[k] = dnormed * normal + (0.0 if LONG else dweight[k])
                dbias[k] = dnormed + (0.0 if LONG else dbias[k])
            put(dx, dxs, row, start, WIDTH)
            if OTHER != "none":
                put(dother, dgates if OTHER == "gate" else dxs, row, start, WIDTH)
            if LONG:
                put_sums(parts, dweight, dbias, start, WIDTH, WEIGHTED, BIASED, True)
    if not LONG:
        put_sums(parts, dweight, dbias, 0, WIDTH, WEIGHTED, BIASED, False)


_ANY_LENGTH = {"T": f32, "S": f32, "BLOCK": 256, "RUNS": 2, "WIDTH": 4, "LONG": True}
rms_norm_backward_f32 = norm_rows_backward.specialize(**_ANY_LENGTH, CENTRED=False)
layer_norm_backward_f32 = norm_rows_backward.specialize(**_ANY_LENGTH, CENTRED=True, BIASED=True)
fused_add_rms_norm_backward_f32 = norm_rows_backward.specialize(
    **_ANY_LENGTH, CENTRED=False, OTHER="residual", DH=True
)
fused_add_layer_norm_backward_f32 = norm_rows_backward.specialize(
    **_ANY_LENGTH, CENTRED=True, OTHER="residual", BIASED=True, DH=True
)
rms_norm_gated_backward_f32 = norm_rows_backward.specialize(
    **_ANY_LENGTH, CENTRED=False, OTHER="gate", BIASED=True
)
