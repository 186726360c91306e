"""A scan's operands: their checks, and the axes that the kernels take."""

from __future__ import annotations

from typing import Any, NamedTuple

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype
from .layout import MAX_RANK, MAX_WIDTH

SISO = ("c", "b", "x", "z", "adt", "dt", "trap", "angle", "c_bias", "b_bias", "d")
MIMO = (*SISO, "mimo_x", "mimo_z", "mimo_o", "norm_weight")
STATES = ("ssm_state", "angle_state", "k_state", "v_state")
Shape = tuple[int, ...]


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    groups: int
    rank: int
    # The widths of a value and of a key, and the pairs of a key that turn.
    width: int
    state: int
    pairs: int
    is_mimo: bool
    # The type of all that is computed on the way.
    wide: Any

    @property
    def rows(self) -> int:
        return self.batch * self.length

    def shapes(self, name: str) -> tuple[Shape, Shape]:
        """An array's shape for the caller, and for the kernels."""
        batch, length, heads, groups, rank, width, state, pairs, is_mimo, _ = self
        if name in ("c", "b"):
            return (batch, length, rank * groups, state), (self.rows, rank, groups, state)
        if name in _ALONG_TIME:
            rest = ((heads, width), (heads,), (pairs,))[_ALONG_TIME[name]]
            return (batch, length, *rest), (self.rows, *rest)
        if name in ("c_bias", "b_bias", "k_state", "v_state"):
            first = (batch, heads) if name in STATES else (heads,)
            last = width if name == "v_state" else state
            return (*first, *(rank,) * is_mimo, last), (*first, rank, last)
        shape = {
            "d": (heads,),
            "norm_weight": (heads, width),
            "ssm_state": (batch, heads, width, state),
            "angle_state": (batch, heads, pairs),
        }.get(name, (heads, rank, width))
        return shape, shape


_ALONG_TIME = {"x": 0, "z": 0, "dy": 0, "adt": 1, "dt": 1, "trap": 1, "angle": 2}


def checked(op: str, arrays: dict[str, Any]) -> tuple[Sizes, dict[str, Any]]:
    """The sizes, and each array with the kernels' axes."""
    sizes, dtype = _sizes(op, arrays), arrays["x"].dtype
    optional = {"z", "d", "norm_weight", *(("mimo_z",) if arrays["z"] is None else ())}
    if "ssm_state" in arrays:
        check_dtype(op, "ssm_state", arrays["ssm_state"], dict.fromkeys((dtype, sizes.wide.dtype)))
        if sizes.length != 1:
            raise ValueError(f"{op}: 'x' must have a length of 1, not {sizes.length}")
    views = dict.fromkeys(MIMO)
    for name, array in arrays.items():
        if array is not None or name not in optional:
            shape, view = sizes.shapes(name)
            check_array(op, name, array, arrays["ssm_state"].dtype if name in STATES else dtype, shape)
            views[name] = array if view == shape else array.reshape(view)
    return sizes, views


def _sizes(op: str, arrays: dict[str, Any]) -> Sizes:
    is_mimo = "mimo_x" in arrays
    for name, axes in ("x", 4), ("c", 4), ("angle", 3), ("c_bias", 2 + is_mimo):
        check_dtype(op, name, arrays[name], FLOATS)
        if arrays[name].ndim != axes:
            raise ValueError(f"{op}: '{name}' must have {axes} axes, not shape {arrays[name].shape}")
    batch, length, heads, width = arrays["x"].shape
    lines, state = arrays["c"].shape[2:]
    rank, pairs = arrays["c_bias"].shape[1] if is_mimo else 1, arrays["angle"].shape[2]
    for name, what, size, most in (
        ("x", "a width", width, MAX_WIDTH),
        ("c", "a width", state, MAX_WIDTH),
        ("c_bias", "a rank", rank, MAX_RANK),
    ):
        if not 1 <= size <= most:
            raise ValueError(f"{op}: '{name}' must have {what} from 1 to {most}, not {size}")
    if not (heads and lines) or lines % rank or heads % (lines // rank):
        raise ValueError(
            f"{op}: the third axis of 'c' must be the rank, {rank}, times a number of groups that divides "
            f"the {heads} heads, not {lines}"
        )
    if 2 * pairs > state:
        raise ValueError(
            f"{op}: 'angle' must have at most {state // 2} pairs, half of the state, not {pairs}"
        )
    wide = ff.f64 if arrays["x"].itemsize == 8 else ff.f32
    return Sizes(batch, length, heads, lines // rank, rank, width, state, pairs, is_mimo, wide)
