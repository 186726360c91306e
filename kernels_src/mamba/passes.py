"""The launches that the scans, the steps and the backwards share."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..reductions.totals import add
from . import decoding, recurrence, rows
from .layout import LANES, MIX, scan_tiling
from .operands import Sizes


@ff.func
def _turn(dt: Any, angle: Any) -> Any:
    return dt * angle


_angles_so_far = ff.scan(add, map=_turn, name="mamba3_angles")
mamba3_angles_so_far_f32 = _angles_so_far.kernel(ff.f32, ff.f32)


class Passes:
    """One call's operands, and the queries, keys, values and factors that are made from them."""

    def __init__(self, call: ff.Operands, sizes: Sizes, given: dict[str, Any]) -> None:
        self.call, self.sizes, self.given = call, sizes, given
        self.grid = sizes.rows, sizes.heads
        x, dt, d = given["x"], given["dt"], given["d"]
        self.factors = self.scratch(MIX + sizes.rank**2)
        gates = given["adt"], dt, given["trap"], dt[0] if d is None else d
        rows.fill_factors(*gates, self.factors, sizes.length, d is not None, threads=self.grid)
        self.theta = self._angles()
        self.q, self.k = self.scratch(sizes.rank, sizes.state), self.scratch(sizes.rank, sizes.state)
        vectors = given["c"], given["b"], given["c_bias"], given["b_bias"]
        rows.rotate(*vectors, self.theta, self.q, self.k, self.factors, blocks=self.grid)
        self.v = self.scratch(sizes.rank, sizes.width) if sizes.is_mimo else x[:, :, None]
        if sizes.is_mimo:
            rows.spread(x, given["mimo_x"], self.v, threads=self.v.shape)

    def scratch(self, *extents: int) -> ff.DeviceArray:
        return self.call.empty((*self.grid, *extents), self.sizes.wide)

    def along_time(self, array: ff.DeviceArray) -> ff.DeviceArray:
        return array.reshape(self.sizes.batch, self.sizes.length, *array.shape[1:])

    def _angles(self) -> ff.DeviceArray:
        theta, dt, angle = self.scratch(self.sizes.pairs), self.given["dt"], self.given["angle"]
        if theta.size and "angle_state" in self.given:
            decoding.advance_angles(dt, angle, self.given["angle_state"], theta, threads=theta.shape)
        elif theta.size:
            factors = self.along_time(dt[:, :, None]), self.along_time(angle[:, None])
            _angles_so_far(*factors, axis=1, out=self.along_time(theta))
        return theta

    def scan(
        self, q: Any, k: Any, v: Any, *, saved: Any = None, backwards: bool = False, mixes: bool = False
    ) -> ff.DeviceArray:
        sizes = self.sizes
        out = self.scratch(*v.shape[2:])
        saved = self.call.empty((1, 1, 0, 1, 1), sizes.wide) if saved is None else saved
        tiling = scan_tiling(self.call.device, q.shape[3], sizes.rank, out.itemsize)
        blocks = sizes.batch, sizes.heads, -(-v.shape[3] // LANES)
        recurrence.scan(
            q, k, v, self.factors, out, saved, backwards, mixes, sizes.rank, *tiling, blocks=blocks
        )
        return out

    def step(self) -> ff.DeviceArray:
        state, last_k, last_v = (self.given[name] for name in ("ssm_state", "k_state", "v_state"))
        out = self.scratch(*self.v.shape[2:])
        arrays = self.q, self.k, self.v, self.factors, last_k, last_v, state, out
        decoding.advance_states(*arrays, self.sizes.rank, blocks=state.shape[:3])
        last_k[...], last_v[...] = self.k, self.v
        return out

    def ending(self) -> tuple[list[Any], tuple[bool, bool, bool]]:
        """The arrays and the flags that `finish` takes. `x` stands in for those that are missing."""
        given, x = self.given, self.given["x"]
        arrays = [x if given[name] is None else given[name] for name in ("z", "mimo_z", "mimo_o")]
        arrays.append(x[0] if given["norm_weight"] is None else given["norm_weight"])
        return arrays, (given["z"] is not None, given["norm_weight"] is not None, self.sizes.is_mimo)
