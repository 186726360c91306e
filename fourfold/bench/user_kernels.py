"""Kernels as a new user would write them. The benchmark exports this file, and times what comes out."""

import math

import fourfold as ff
from fourfold import Array, f32


@ff.func
def silu(x: f32) -> f32:
    return x / (1.0 + ff.exp(-x))


@ff.kernel
def add_inplace(a: Array[f32], b: Array[f32]) -> None:
    i = ff.global_id()
    a[i] += b[i]


@ff.kernel
def silu_mul_inplace(a: Array[f32], b: Array[f32]) -> None:
    i = ff.global_id()
    a[i] = silu(ff.clamp(a[i], -80.0, 80.0)) * b[i]


@ff.kernel(block=256)
def softmax(x: Array[f32], out: Array[f32]) -> None:
    row = ff.block_id()
    peak = -math.inf
    for col in range(ff.thread_id(), x.shape[1], 256):
        peak = max(peak, x[row, col])
    peak = ff.block_max(peak)
    total = 0.0
    for col in range(ff.thread_id(), x.shape[1], 256):
        total += ff.exp(x[row, col] - peak)
    total = ff.block_sum(total)
    for col in range(ff.thread_id(), x.shape[1], 256):
        out[row, col] = ff.exp(x[row, col] - peak) / total
