"""Mamba-3 as its formulas state it, a step at a time, in PyTorch."""

import torch
from torch.nn import functional


def preprocess(
    projected, dt_bias, *, inner, state_size, angles, groups=0, rank=1, eps=1e-5, dt_min=0.001, dt_max=0.1,
    a_floor=1e-4,
):  # fmt: skip
    heads = len(dt_bias)
    keys = rank * (groups or heads) * state_size
    z, x, b, c, raw_dt, raw_a, trap, angle = projected.split(
        [inner] * 2 + [keys] * 2 + [heads] * 3 + [angles], 1
    )
    b, c = (functional.rms_norm(u.unflatten(1, (-1, state_size)), (state_size,), eps=eps) for u in (b, c))
    dt = functional.softplus(raw_dt + dt_bias, threshold=100).clamp(dt_min, dt_max)
    rate = torch.where(raw_a >= 0, 1 + raw_a, 1 / (1 - raw_a.clamp(max=0)))
    return x, z, b.flatten(1), c.flatten(1), dt, -torch.where(rate > a_floor, rate, a_floor) * dt, trap, angle


def _turned(u, theta):
    turning = 2 * theta.shape[-1]
    even, odd, cos, sin = u[..., 0:turning:2], u[..., 1:turning:2], theta.cos(), theta.sin()
    pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return torch.cat([pairs.flatten(-2), u[..., turning:]], -1)


def with_states(c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d, *ranked):
    """The result, and the last state, angles, key and value."""
    heads = x.shape[2]
    mimo_x, mimo_z, mimo_o, norm_weight = ranked or (1.0, 1.0, 1.0, None)
    if not ranked:
        c_bias, b_bias = c_bias[:, None], b_bias[:, None]
    c, b = (u.unflatten(2, (c_bias.shape[1], -1)).transpose(2, 3) for u in (c, b))
    c, b = (u.repeat_interleave(heads // u.shape[2], 2) for u in (c, b))
    theta, state, update, results = 0.0, 0.0, 0.0, []
    for t in range(x.shape[1]):
        step, share = dt[:, t, :, None, None], trap[:, t, :, None, None].sigmoid()
        theta = theta + step * angle[:, t, None, None]
        q, k = _turned(c[:, t] + c_bias, theta), _turned(b[:, t] + b_bias, theta)
        v = x[:, t, :, None] * mimo_x
        state = adt[:, t, :, None, None].exp() * (state + step * (1 - share) * update)
        update = v.mT @ k
        state = state + step * share * update
        o = q @ state.mT
        if d is not None:
            o = o + d[:, None, None] * v
        if norm_weight is not None:
            o = norm_weight[:, None] * o / (o.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        if z is not None:
            o = o * functional.silu(z[:, t, :, None] * mimo_z)
        results.append((mimo_o * o).sum(2))
    return torch.stack(results, 1), state, theta[:, :, 0], *(u if ranked else u[:, :, 0] for u in (k, v))


def scan(*operands):
    return with_states(*operands)[0]
