"""The backward kernel of every norm of rows. It reads each array once, and finds the statistics again.

A thread takes RUNS runs of WIDTH columns, which divides a row's length, so each run is one aligned access.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .fused import element

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)


@ff.func
def runs_from(start: int, cols: int, RUNS: Const[int], WIDTH: Const[int]) -> Any:
    """The column of each run, and whether it is in the row. Past the end the last repeats, with no branch."""
    runs: Any = ()
    for j in ff.unroll(range(RUNS)):
        col = start + (j * ff.block_size() + ff.thread_id()) * WIDTH
        runs = (*runs, (min(col, cols - WIDTH), col < cols))
    return runs


@ff.func
def fetch(x: Any, residual: Any, row: int, runs: Any, WIDTH: Const[int]) -> Any:
    """The elements of each run."""
    values: Any = ()
    for col, _ in runs:
        run: Any = ()
        for k in ff.unroll(range(WIDTH)):
            run = (*run, element(x, residual, row, col + k))
        values = (*values, run)
    return values


@ff.func
def sum_inside(values: Any, runs: Any) -> Any:
    total = 0.0
    for j in ff.unroll(range(len(runs))):
        share = sum(values[j])
        total += share if runs[j][1] else 0.0
    return total


@ff.func
def put_run(parts: Any, row: int, col: int, sums: Any, j: int, WIDTH: Const[int], ADD: Const[bool]) -> None:
    """Write run j of a thread's sums, or add it."""
    if ADD:
        before = fetch(parts, None, row, ((col, True),), WIDTH)[0]
    for k in ff.unroll(range(WIDTH)):
        parts[row, col + k] = sums[j, k] + before[k] if ADD else sums[j, k]


@ff.func
def put_sums(parts: Any, dweight: Any, dbias: Any, runs: Any, WIDTH: Const[int], ADD: Const[bool]) -> None:
    for j in ff.unroll(range(len(runs))):
        col, is_inside = runs[j]
        if is_inside:
            if dweight is not None:
                put_run(parts, ff.block_id(), col, dweight, j, WIDTH, ADD)
            if dbias is not None:
                put_run(parts, ff.grid_size() + ff.block_id(), col, dbias, j, WIDTH, ADD)


@ff.func
def add_vectors(a: Any, b: Any) -> Any:
    return a + b


@ff.func
def gradient_terms(sums: Any, share: Any, eps: Any, CENTRED: Const[bool]) -> Any:
    """The offset, scale, level and slope for which dx = scale * (g - level - slope * (d - offset) * scale).

    `sums` are a thread's, of d, d * d, g and g * d, where d is an element less a centre near the mean, and g
    is dy * weight. `share` is 1 / the length of a row.
    """
    # `block_sum` would take barriers for each component.
    if not CENTRED:
        squares, products = ff.block_reduce(sums.yw, add_vectors) * share
        scale = ff.rsqrt(squares + eps)
        return 0.0, scale, 0.0, products * scale
    offset, squares, level, products = ff.block_reduce(sums, add_vectors) * share
    scale = ff.rsqrt(max(squares - offset * offset, 0.0) + eps)
    return offset, scale, level, (products - offset * level) * scale


@ff.func
def through_gate(dy: Any, gate: Any) -> Any:
    """dy times silu(gate), and times its derivative."""
    sigmoid = 1.0 / (1.0 + ff.exp(-gate))
    return dy * (gate * sigmoid), dy * sigmoid * (1.0 + gate * (1.0 - sigmoid))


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
    G rows, where G is 1 with no gate; launch any multiple of G blocks. Block b leaves its sums for row b % G
    of dweight in parts[b], and for dbias in parts[blocks + b]. If LONG, parts must start as zeros.
    """
    number = type(eps)
    block, cols, span, gated = ff.block_id(), x.shape[1], BLOCK * RUNS * WIDTH, OTHER == "gate"
    group = block % (weight if WEIGHTED else bias).shape[0] if gated else 0
    residual, extra = other if OTHER == "residual" else None, other if gated else dh if DH else dy
    dweight, dbias = ff.local(number, (RUNS, WIDTH)), ff.local(number, (RUNS, WIDTH))
    sums_wanted = dweight if WEIGHTED else None, dbias if BIASED else None
    # A row that fits in registers makes one pass of each loop over `start`, and is loaded only once.
    stop, share = cols if LONG else 1, 1.0 / number(cols)
    for row in range(block, x.shape[0], ff.grid_size()):
        runs = runs_from(0, cols, RUNS, WIDTH)
        xs, dys = fetch(x, residual, row, runs, WIDTH), fetch(dy, None, row, runs, WIDTH)
        extras, centre = fetch(extra, None, row, runs, WIDTH), number(0)
        if CENTRED:
            total = sum_inside(xs, runs)
            for start in range(span, stop, span):
                later = runs_from(start, cols, RUNS, WIDTH)
                total += sum_inside(fetch(x, residual, row, later, WIDTH), later)
            centre = ff.block_sum(total) * share
        sums = ff.vector(number, 4)(0.0, 0.0, 0.0, 0.0)
        for start in range(0, stop, span):
            if LONG:
                runs = runs_from(start, cols, RUNS, WIDTH)
                xs, dys = fetch(x, residual, row, runs, WIDTH), fetch(dy, None, row, runs, WIDTH)
                extras = fetch(extra, None, row, runs, WIDTH)
            for j in ff.unroll(range(RUNS)):
                (col, is_inside), with_run = runs[j], sums
                for k in ff.unroll(range(WIDTH)):
                    d, g = xs[j][k] - centre, through_gate(dys[j][k], extras[j][k])[0] if gated else dys[j][k]
                    g *= weight[group, col + k] if WEIGHTED else 1.0
                    with_run += ff.vector(number, 4)(d, d * d, g, g * d)
                sums = with_run if is_inside else sums
        offset, scale, level, slope = gradient_terms(sums, share, eps, CENTRED)
        # One element's gradient is exactly 0, which a fused product less its own mean is not.
        gain = 0.0 if CENTRED and cols == 1 else scale
        for start in range(0, stop, span):
            if LONG:
                runs = runs_from(start, cols, RUNS, WIDTH)
                xs, dys = fetch(x, residual, row, runs, WIDTH), fetch(dy, None, row, runs, WIDTH)
                extras = fetch(extra, None, row, runs, WIDTH)
            for j in ff.unroll(range(RUNS)):
                col, is_inside = runs[j]
                if is_inside:
                    for k in ff.unroll(range(WIDTH)):
                        normal, dnormed = (xs[j][k] - centre - offset) * scale, dys[j][k]
                        w = weight[group, col + k] if WEIGHTED else 1.0
                        if gated:
                            dnormed, dgate = through_gate(dys[j][k], extras[j][k])
                            shift = bias[group, col + k] if BIASED else 0.0
                            dother[row, col + k] = dgate * (normal * w + shift)
                        value = gain * (dnormed * w - level - slope * normal)
                        dx[row, col + k] = value = value + extras[j][k] if DH else value
                        if OTHER == "residual":
                            dother[row, col + k] = value
                        dweight[j, k] = dnormed * normal if LONG else dweight[j, k] + dnormed * normal
                        dbias[j, k] = dnormed if LONG else dbias[j, k] + dnormed
            if LONG:
                put_sums(parts, *sums_wanted, runs, WIDTH, True)
    if not LONG:
        put_sums(parts, *sums_wanted, runs_from(0, cols, RUNS, WIDTH), WIDTH, False)


_ANY_LENGTH = {"T": f32, "S": f32, "BLOCK": 256, "RUNS": 4, "WIDTH": 1, "LONG": True}
rms_norm_backward_f32 = norm_rows_backward.specialize(**_ANY_LENGTH, CENTRED=False)
layer_norm_backward_f32 = norm_rows_backward.specialize(**_ANY_LENGTH, CENTRED=True, BIASED=True)
fused_add_rms_norm_backward_f32 = norm_rows_backward.specialize(
    **_ANY_LENGTH, CENTRED=False, OTHER="residual", DH=True
)
rms_norm_gated_backward_f32 = norm_rows_backward.specialize(
    **_ANY_LENGTH, CENTRED=False, OTHER="gate", BIASED=True
)
