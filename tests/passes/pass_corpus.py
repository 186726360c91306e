"""Kernels as users write them."""

import math
from typing import TypeVar

import fourfold as ff
from fourfold import Array, f32, i32, u32

T = TypeVar("T")
BLOCK = 32


@ff.func
def silu(x: f32) -> f32:
    return x / (1.0 + ff.exp(-x))


@ff.kernel
def add(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    a[i] += b[i]


@ff.kernel
def add_guarded(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    if i < n:
        a[i] += b[i]


@ff.kernel
def add_returning(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    if i >= len(a):
        return
    a[i] += b[i]


@ff.kernel
def silu_mul(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    a[i] = silu(ff.clamp(a[i], -80.0, 80.0)) * b[i]


@ff.kernel
def silu_mul_guarded(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    if i < n:
        a[i] = silu(ff.clamp(a[i], -80.0, 80.0)) * b[i]


@ff.kernel
def masked_copy(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    if b[i] < 0:
        return
    if i < n and a[i] > 0:
        a[i] = b[i]


@ff.kernel
def swap_and_reread(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    old = a[i]
    a[i] = b[i] * 3
    b[i] = old + a[i]


@ff.kernel
def stencil(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    total = b[i]
    if i > 0:
        total += b[i - 1]
    if i + 4 < len(b):
        total += b[i + 4]
    a[i] = total


@ff.kernel
def pair_sums(a: Array[T], b: Array[T], n: i32):
    i = ff.global_id()
    if 4 * i + 3 < len(a):
        for k in ff.unroll(range(4)):
            a[4 * i + k] = b[4 * i + 3 - k] + b[4 * i + k]


@ff.kernel
def add_2d(a: Array[T], b: Array[T], n: i32):
    r, c = ff.global_id(0), ff.global_id(1)
    a[r, c] += b[r, c]


@ff.kernel
def copy_2d_guarded(a: Array[T], b: Array[T], n: i32):
    r, c = ff.global_id(0), ff.global_id(1)
    if r < a.shape[0] and c < n:
        a[r, c] = b[r, c]


@ff.kernel
def lower_triangle(a: Array[T], b: Array[T], n: i32):
    r, c = ff.global_id(0), ff.global_id(1)
    if c <= 9 * r:
        a[r, c] = b[0, c]


@ff.kernel(block=BLOCK)
def softmax(x: Array[T], weight: Array[T], bias: Array[T], out: Array[T], n: i32):
    row = ff.block_id()
    cols = x.shape[1]
    m = -math.inf
    for col in range(ff.thread_id(), cols, BLOCK):
        m = max(m, x[row, col])
    m = ff.block_max(m)
    s = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        s += ff.exp(x[row, col] - m)
    s = ff.block_sum(s)
    for col in range(ff.thread_id(), cols, BLOCK):
        out[row, col] = ff.exp(x[row, col] - m) / s


@ff.kernel(block=BLOCK)
def rms_norm(x: Array[T], weight: Array[T], bias: Array[T], out: Array[T], n: i32):
    row, tid = ff.block_id(), ff.thread_id()
    squares = 0.0
    for col in range(tid, n, BLOCK):
        v = x[row, col]
        squares += v * v
    scale = ff.rsqrt(ff.block_sum(squares) / n + 1e-5)
    for col in range(tid, n, BLOCK):
        out[row, col] = x[row, col] * scale * weight[col]


@ff.kernel(block=BLOCK)
def layer_norm(x: Array[T], weight: Array[T], bias: Array[T], out: Array[T], n: i32):
    row, cols = ff.block_id(), x.shape[1]
    total = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        total += x[row, col]
    mean = ff.block_sum(total) / cols
    total = 0.0
    for col in range(ff.thread_id(), cols, BLOCK):
        d = x[row, col] - mean
        total += d * d
    scale = ff.rsqrt(ff.block_sum(total) / cols + 1e-5)
    for col in range(ff.thread_id(), cols, BLOCK):
        out[row, col] = (x[row, col] - mean) * scale * weight[col] + bias[col]


@ff.kernel(block=BLOCK)
def rescale_twice(x: Array[T], weight: Array[T], bias: Array[T], out: Array[T], n: i32):
    for row in range(ff.block_id(), x.shape[0], ff.grid_size()):
        peak, count = 1.0, 0
        for col in range(ff.thread_id(), n, BLOCK):
            out[row, col] = x[row, col] + bias[col]
            if weight[col] > 0:
                peak = max(peak, abs(x[row, col]))
                count += 1
        scale = ff.block_sum(count) / ff.block_max(peak)
        for col in range(ff.thread_id(), n, BLOCK):
            out[row, col] *= scale


@ff.kernel(block=BLOCK)
def packed_dot(w: Array[u32], x: Array[u32], out: Array[i32]):
    row = ff.block_id()
    acc = 0
    for k in range(ff.thread_id(), w.shape[1], BLOCK):
        acc = ff.dot4_i8(w[row, k], x[k], acc)
    total = ff.block_sum(acc)
    if ff.thread_id() == 0:
        out[row] = total


@ff.kernel
def histogram(values: Array[i32], counts: Array[i32]):
    i = ff.global_id()
    ff.atomic_add(counts, values[i] % len(counts), 1)
    values[i] //= 3


@ff.kernel(block=BLOCK)
def reverse_blocks(values: Array[i32], counts: Array[i32]):
    tile = ff.shared(i32, BLOCK)
    digits = ff.local(i32, 4)
    i = ff.global_id()
    v = abs(values[i]) if i < len(values) else 0
    while v > 0:
        digits[v % 4] += 1
        v //= 4
    tile[ff.thread_id()] = digits[1] * 10 + digits[3]
    ff.barrier()
    if i < len(values):
        values[i] = tile[BLOCK - 1 - ff.thread_id()]
