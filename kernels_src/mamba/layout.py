"""What the kernels agree on. A row is a time step of a batch item, and arrays are (rows, heads, rank, width).

With `U` the sum over ranks of `v k^T`, a scan holds `Z[t] = S[t] + beta[t + 1] U[t]` for the state `S`:

    Z[t] = decay[t] Z[t - 1] + weight[t] U[t],  where weight[t] = gamma[t] + beta[t + 1]
    o[t] = decay[t] Z[t - 1] q[t] + mix[t] v[t],  where mix[t] = gamma[t] q[t] k[t]^T + d

That is a plain linear recurrence, and so are its three gradients, with the roles of the vectors swapped.
"""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

# The fields of `factors[row, head]`. A matrix of rank by rank follows.
DECAY, NEXT_DECAY, WEIGHT, GAMMA, BETA, SKIP, MIX = range(7)
# The fields of `sums[row, head]` in a backward: factors' gradients, and what earlier steps add to the loss.
D_WEIGHT, D_GAMMA, D_SKIP, FROM_EARLIER, D_MIX = range(5)

# Threads that share a row's vector, and the rows of the state that a block of the scan holds.
LANES = 32
# Threads of the scan that share a row of the state.
SLICES = 4
# Steps between the checkpoints of a backward.
INTERVAL = 64
# Rows whose gradients of parameters one block adds up.
STRETCH = 16
MAX_WIDTH, MAX_RANK = 256, 8
_MOST_STAGED, _SHARED_BYTES = 16, 32 * 1024


def scan_tiling(device: Any, width: int, rank: int, itemsize: int) -> tuple[int, int]:
    """The state's elements in a thread, and the steps that are staged at once, which divide `INTERVAL`."""
    span = max(4, 1 << (-(-width // SLICES) - 1).bit_length())
    step_bytes = (rank * (2 * SLICES * span + LANES + SLICES * LANES) + 2) * itemsize
    room = min(device.limits.max_shared_bytes, _SHARED_BYTES) // step_bytes
    return span, min(_MOST_STAGED, 1 << max(room.bit_length() - 1, 0))


@ff.func
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + ff.exp(-x))


@ff.func
def add_to(parts: Any, index: Any, value: Any, is_first: bool) -> None:
    """Adds to a sum that only this thread touches, and that starts unwritten."""
    parts[index] = value if is_first else parts[index] + value
