"""One unit's step, and its gradients. Tuples have an item for each gate: one, or a GRU's r, z and n."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff


@ff.func
def _gru_gates(gi: Any, gh: Any) -> Any:
    reset = 1.0 / (1.0 + ff.exp(-gi[0] - gh[0]))
    keep = 1.0 / (1.0 + ff.exp(-gi[1] - gh[1]))
    return reset, keep, ff.tanh(gi[2] + reset * gh[2])


@ff.func
def next_state(gi: Any, gh: Any, h: Any) -> Any:
    if len(gi) == 1:
        return ff.tanh(gi[0] + gh[0])
    _, keep, new = _gru_gates(gi, gh)
    return (1.0 - keep) * new + keep * h


@ff.func
def step_gradients(gi: Any, gh: Any, h: Any, dy: Any) -> Any:
    """The gradients of `gi` and `gh`, and the part of that of `h` which does not pass through `gh`."""
    if len(gi) == 1:
        y = ff.tanh(gi[0] + gh[0])
        dsum = dy * (1.0 - y * y)
        return (dsum,), (dsum,), type(dy)(0.0)
    reset, keep, new = _gru_gates(gi, gh)
    dnew = dy * (1.0 - keep) * (1.0 - new * new)
    dreset = dnew * gh[2] * reset * (1.0 - reset)
    dkeep = dy * (h - new) * keep * (1.0 - keep)
    return (dreset, dkeep, dnew), (dreset, dkeep, dnew * reset), dy * keep
