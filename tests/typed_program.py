"""The language as a strict type checker wants it written. test_typing.py checks this file, and runs it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, assert_type

import numpy as np

import fourfold as ff
from fourfold import Array, Const, f16, f32, i32, tile, u32, vec2, vec3
from fourfold.ops import linalg

T = TypeVar("T", bound=float)
ivec2: Any = ff.vector(i32, 2)


class Particle(NamedTuple):
    position: vec3
    velocity: vec3
    mass: f32


@ff.func
def first(x: Array[f32]) -> f32:
    return x[0] * 2 + ff.exp(x[1])


@ff.func
def energy(v: vec3, mass: f32) -> f32:
    return 0.5 * mass * ff.dot(v, v)


@ff.kernel
def numbers(x: Array[f32], n: Array[i32], half: Array[f16], flags: Array[bool], bits: Array[u32]) -> None:
    i = ff.global_id()
    if TYPE_CHECKING:
        assert_type(x[i], float)
        assert_type(n[i], int)
        assert_type(flags[i], bool)
        assert_type(ff.sqrt(n[i]), float)
        assert_type(ff.pow(x[i], 2), float)
        assert_type(ff.clamp(n[i], 0, 3), int)
        assert_type(ff.clamp(x[i], 0, 1), float)
        assert_type(ff.clamp(n[i], 0.5, 1.5), float)
        assert_type(ff.min(n[i], 3, i), int)
        assert_type(ff.max(0, x[i]), float)
        assert_type(ff.max((x[i], 1.0)), float)
        assert_type(ff.abs(n[i]), int)
    half[i] = x[n[i] % len(x)] + first(x) + f32(i) + math.floor(x[i])
    bits[i] = (bits[i] << 1) ^ u32(ff.popcount(bits[i])) ^ ff.bitcast(x[i], u32)
    flags[i] = ff.isnan(x[i]) or not flags[i]


@ff.kernel
def vectors(points: Array[vec3], cells: Array[ivec2], shift: vec2) -> None:
    i = ff.global_id()
    v = points[i]
    if TYPE_CHECKING:
        assert_type(v.x, float)
        assert_type(v[1], float)
        assert_type(ff.max(v), float)
        assert_type(ff.length(v.xz + shift), float)
        assert_type(2 * v - 1 / (v**2 + (1, 2, 3)) % 2, vec3)
        assert_type(ff.sqrt(abs(-v)), vec3)
        assert_type(ff.pow(2.0, v), vec3)
        assert_type(ff.clamp(v, 0, 1.0), vec3)
        assert_type(ff.max(0.0, v), vec3)
        assert_type(ff.fma(v, 2.0, v), vec3)
        assert_type(ff.grad(energy)(v, 1.0), vec3)
    v.x = 1.0
    v[1] += 2.0
    v *= 0.5
    points[i] = ff.normalize(ff.cross(v, vec3(v.zy, 1.0)))
    points[i].z += 1.0
    cells[i] += ivec2(i32(v.x), 1)


@ff.kernel
def structs(particles: Array[Particle], dt: f32) -> None:
    i = ff.global_id()
    p: Particle = particles[i]
    particles[i] = p._replace(position=p.position + dt * p.velocity)
    particles[i].mass *= 2.0


@ff.kernel(block="SIZE")
def generic(
    x: Array[T], out: Array[T], scale: T, F: Const[Callable[[float], float]], SIZE: Const[int]
) -> None:
    row, thread = ff.block_id(), ff.thread_id()
    staged = ff.shared(x.dtype, SIZE)
    staged[thread] = F(x[row, thread]) * ff.sqrt(scale)
    ff.barrier()
    ff.atomic_add(out, row, ff.block_sum(staged[SIZE - 1 - thread]) / SIZE)


@ff.kernel(block=32)
def tiles(a: Array[f32], out: Array[f32]) -> None:
    box = tile.load(a, (0, 0), (8, 8))
    ff.tile.store(out, (0, 0), ff.exp(-ff.tile.dot(box, box.T)) + a[tile.rows(8), tile.cols(8)])


@ff.elementwise
def swish(x: f32, beta: f32) -> f32:
    return x / (1.0 + ff.exp(-beta * x))


def launch_all() -> ff.DeviceArray:
    x, square = ff.asarray(np.ones(8, np.float32)), np.eye(8, dtype=np.float32)
    numbers(x, ff.zeros(8, i32), ff.empty(8, f16), ff.zeros(8, bool), ff.zeros(8, u32), threads=len(x))
    vectors(ff.zeros(8, vec3) + 1, ff.zeros(8, ivec2), vec2(1, 2), threads=np.int64(8))
    structs(ff.zeros((8, 7)), dt=0.1, threads=x.shape)
    with ff.device("interpreter"):
        generic.specialize(T=f32, SIZE=8)(square, np.zeros(8, np.float32), 2.0, ff.tanh, blocks=(8,))
        tiles(square, square.copy(), blocks=1)
    assert_type((2 * x[:4] + x[4:]).sum(), ff.DeviceArray)
    ff.ops.add(ff.ops.softmax(swish(x, 1.0), axis=0), 1.0, out=x)
    return x


def use_namespaces(x: ff.DeviceArray) -> None:
    ff.ops.fft.rfft(ff.ops.special.gamma(x), n=8)
    linalg.solve(ff.ops.random.randn((8, 8), seed=0), ff.ops.sparse.from_dense(x))
