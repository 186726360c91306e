"""Tuples, vectors, structs, and local arrays."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import pytest
from conformance import case_in, check_like_python, check_rows

import fourfold as ff
from fourfold import Array, bf16, f16, f32, i8, i32, u8, u16, u32, vec2, vec3, vec4

PRIMES = (2, 3, 5, 7, 11)
MANY = tuple(range(-4, 480, 3))
ivec2 = ff.vector(i32, 2)
Untyped = collections.namedtuple("Untyped", "first second")
GROUPS = []
group_case = case_in(GROUPS)


class Interval(NamedTuple):
    low: i32
    high: i32 = 9


class Labelled(NamedTuple):
    interval: Interval
    weights: tuple[f32, f32]
    valid: bool


UNIT = Interval(0, 1)


@ff.func
def widened(interval: Interval, by: i32) -> Interval:
    return Interval(high=interval.high + by, low=interval.low - by)


class Counted(NamedTuple):
    value: Any
    times: i32


@ff.func
def doubled(item: Counted) -> Counted:
    return Counted(2 * item.value, item.times + 1)


@group_case
def a_struct_with_a_field_of_any_type_can_be_an_annotation(a, b):
    return (
        doubled(Counted(a, b)).value + int(doubled(Counted(0.5 * b, 1)).value) + doubled(Counted(a, b)).times
    )


@group_case
def tuple_operations(a, b):
    items = (a, b, 3, a * b)
    longer = (*items[1:], *items[::-2], len(items))
    return longer[-2] + 10 * sum(longer) + 1000 * max(items) + 100000 * min(longer[:2]) + (7 if items else 0)


@group_case
def tuples_change_in_loops_and_branches(a, b):
    state = (0, (1, a))
    for k in range(b):
        state = (state[1][0], (state[0] + k, state[1][1] + 1))
    if a > b:
        state = (state[0], state[1][::-1])
    first, (second, third) = state
    return first + 50 * second + 2500 * third


@group_case
def run_time_indices(a, b):
    return PRIMES[a % 5] + 100 * (a, b, 4)[b % 3] + 10000 * PRIMES[PRIMES[b % 2]]


@group_case
def long_tuples(a, b):
    return (a in MANY) + 2 * (a * b not in MANY) + 4 * max(a * 100, *MANY) + sum((a, *MANY))


@group_case
def structs(a, b):
    interval = Interval(a)
    for _ in range(b):
        interval = widened(interval, UNIT.high)
    if a % 2:
        interval = interval._replace(low=interval.high, high=interval.low)
    low, high = interval
    return low + 50 * high + 2500 * interval[0] + (interval == (9, 1)) + 2 * (type(interval) is Interval)


@group_case
def nested_structs(a, b):
    labelled = Labelled(Interval(a, b), (a * 0.5, 2), a > b)
    other = labelled._replace(interval=UNIT, valid=True) if a % 3 else labelled
    pair = Untyped(other, second=b * 0.25)
    return other.interval.high + int(20 * labelled.weights[0] + 400 * pair.second) + 1000 * pair.first.valid


@group_case
def integer_vectors(a, b):
    v = ivec2(a, b) * 3 - ivec2(1)
    for _ in range(b):
        v = -v + 2 * ivec2(v.y, 1)
    return v.x + 1000 * v[-1] + ff.dot(v, v) + ff.vector(i32, 3)(a).z


def test_tuples_and_structs_mean_what_they_do_in_python(device):
    check_like_python(GROUPS)


def test_vector_arithmetic(device):
    @ff.kernel
    def run(x: Array[vec3], y: Array[vec3], out: Array[vec3], shift: vec3):
        i = ff.global_id()
        a, b = x[i], y[i]
        out[0, i], out[1, i], out[2, i] = a + b * 2 - shift, 1 / (abs(a) + 1), ff.cross(a, b)
        out[3, i], out[4, i] = ff.normalize(a), vec3(ff.dot(a, b), ff.length(b), a == a)
        out[5, i], out[6, i] = ff.clamp(a, -0.5, ff.max(b, 0)), ff.exp(-a.zyx)
        out[7, i], out[8, i] = vec4(a.xy, b.zz).wzx, f32(i32(a * 4) // 3) + math.floor(b)
        copy = a
        copy.x, copy[2] = copy.z, copy.x
        for _ in range(i % 3):
            copy.y += 1
        out[9, i], out[10, i], out[11, i] = copy, a if i % 2 else b, (a[i % 3], max(a), sum(b))
        out[11, i].y *= 2

    a, b = np.random.default_rng(0).normal(size=(2, 50, 3)).astype(np.float32)
    out, i = np.zeros((12, 50, 3), np.float32), np.arange(50)
    run(a, b, out, (1, 2, 3), threads=50)
    norms = np.linalg.norm([a, b], axis=2)
    expected = [a + b * 2 - [1, 2, 3], 1 / (abs(a) + 1), np.cross(a, b), a / norms[0, :, None]]
    expected += [np.stack([(a * b).sum(1), norms[1], np.ones(50)], 1), np.clip(a, -0.5, np.maximum(b, 0))]
    expected += [
        np.exp(-a[:, ::-1]),
        np.stack([b[:, 2], b[:, 2], a[:, 0]], 1),
        np.trunc(a * 4) // 3 + np.floor(b),
    ]
    expected += [a[:, ::-1] + np.outer(i % 3, [0, 1, 0]), np.where(i[:, None] % 2, a, b)]
    expected += [np.stack([a[i, i % 3], 2 * a.max(1), b.sum(1)], 1)]
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=2e-6)


def test_arrays_of_vectors_are_packed(device):
    @ff.kernel
    def run(twos: Array[ivec2], threes: Array[vec3], fours: Array[vec4], out: Array[f32]):
        i = ff.global_id()
        out[i] = threes[i].x + 100 * len(threes)
        twos[i] = twos[i].yx
        fours[i] += vec4(threes[i], twos[i][0])

    twos, threes = np.int32([[7, 8], [9, 10]]), np.float32([[1, 2, 3], [4, 5, 6]])
    fours, out = np.ones((2, 4), np.float32), np.zeros(2, np.float32)
    run(twos, threes, fours, out, threads=2)
    assert out.tolist() == [201, 204] and twos.tolist() == [[8, 7], [10, 9]]
    assert fours.tolist() == [[2, 3, 4, 9], [5, 6, 7, 11]]
    with pytest.raises(TypeError, match="'threes' must hold 3 fields"):
        run(twos, fours, fours, out, threads=2)


class Particle(NamedTuple):
    position: vec2
    charge: i32
    flags: u32


class Pixel(NamedTuple):
    red: u8
    green: u8
    blue: u8


def test_arrays_of_structs_and_struct_arguments(device):
    @ff.kernel
    def run(
        particles: Array[Particle], pixels: Array[Pixel], probe: Particle, size: tuple[i32, f32] = (2, 0.5)
    ):
        i = ff.global_id()
        p = particles[i]
        particles[i] = Particle(p.position.yx + probe.position, p.charge * size[0], p.flags)
        particles[i].flags ^= probe.flags
        particles[i].position.x += size[1] * probe.charge
        pixels[i] = Pixel(pixels[i].blue, pixels[i].green + 200, pixels[i].red)
        pixels[i].red = Pixel(p.charge, 0, 0).red // 2 + pixels[i].red

    rng = np.random.default_rng(1)
    particles = np.zeros(101, [("position", "f4", 2), ("charge", "i4"), ("flags", "u4")])
    particles["position"], particles["charge"] = rng.integers(-9, 9, (101, 2)), rng.integers(-9, 9, 101)
    particles["flags"] = rng.integers(0, 2**32, 101)
    pixels = rng.integers(0, 256, (101, 3), dtype=np.uint8)
    before, (red, green, blue) = particles.copy(), pixels.T.copy()
    run(particles, pixels, Particle(vec2(10, 20), -3, 0xFFC00001), threads=101)
    np.testing.assert_array_equal(particles["position"], before["position"][:, ::-1] + [8.5, 20])
    np.testing.assert_array_equal(particles["charge"], before["charge"] * 2)
    np.testing.assert_array_equal(particles["flags"], before["flags"] ^ 0xFFC00001)
    check_rows(pixels.T, [before["charge"].astype(np.uint8) // 2 + blue, green + 200, red])


def test_a_local_array_is_zeroed_each_time_it_is_made(device):
    @ff.kernel
    def run(out: Array[f32], passes: i32):
        i = ff.global_id()
        kept = ff.local(f32, 4)
        for k in range(passes):
            fresh = ff.local(f32, 4)
            fresh[i % 4] += 1
            kept[i % 4] += 1
            out[k, i], out[k + 3, i] = fresh[i % 4], kept[i % 4] + kept[(i + 1) % 4]

    out = np.zeros((6, 37), np.float32)
    run(out, 3, threads=37)
    check_rows(out, np.repeat([[1], [1], [1], [1], [2], [3]], 37, axis=1))


def test_local_arrays_of_every_kind_of_element(device):
    @ff.kernel
    def run(x: Array[i32], out: Array[f32]):
        i = ff.global_id()
        n, row = x[i], 0
        for type in (i8, u8, u16, f16, bf16, u32):
            values = ff.local(type, (2, 3))
            values[1, i % 3] = type(n) if type is u32 else n
            out[row, i] = values[1, 0] + values[1, 1] + values[-1, -1] + values[0, i % 3]
            row += 1  # noqa: SIM113
        seen: Array[bool] = ff.local(bool, 5)
        seen[i % 5] = True
        particles = ff.local(Particle, 3)
        particles[i % 3] = Particle(vec2(n), -n, 1)
        particles[1].position.y += 1
        out[6, i], out[7, i] = seen[2], particles[1].position.y + 2 * particles[1].charge
        out[8, i] = values.size + 10 * len(values) + 100 * values.shape[1]

    x, i = np.arange(-30, 30, dtype=np.int32) * 301, np.arange(60)
    out = np.zeros((9, 60), np.float32)
    run(x, out, threads=60)
    expected = [
        (x.astype(np.float32) if t.is_float else x).astype(t.dtype) for t in (i8, u8, u16, f16, bf16, u32)
    ]
    expected = [row.astype(np.float32) for row in expected]
    check_rows(out, [*expected, i % 5 == 2, 1 - x * (i % 3 == 1), np.full(60, 326)], x)


def test_an_insertion_sort_in_a_local_array(device):
    @ff.kernel
    def run(rows: Array[f32]):
        i = ff.global_id()
        items = ff.local(f32, 9)
        for k in range(9):
            items[k] = rows[i, k]
            while k > 0 and items[k - 1] > items[k]:
                items[k - 1], items[k] = items[k], items[k - 1]
                k -= 1
        for k in range(9):
            rows[i, k] = items[k]

    rows = np.random.default_rng(2).normal(size=(333, 9)).astype(np.float32)
    expected = np.sort(rows)
    run(rows, threads=333)
    check_rows(rows, expected)


def test_the_type_of_a_bool_is_bool():
    @ff.kernel
    def types(flags: Array[bool]):
        flags[0] = type(flags[1]) is bool and flags.dtype is bool and type(flags[1] + 1) is not bool

    with ff.device("interpreter"):
        types(flags := np.zeros(2, bool), threads=1)
    assert flags[0]


def test_a_local_array_is_zeroed_unless_all_of_it_is_written_first(device):
    @ff.kernel
    def fill(out: Array[i32]):
        for k in range(len(out)):
            whole = ff.local(i32, 2)
            whole[0], whole[1] = k, 2 * k
            part = ff.local(i32, 2)
            part[0] = k
            part[0] = 3
            read = ff.local(i32, 2)
            read[0] = read[k % 2] + 1
            read[1] = 5
            out[k, 0], out[k, 1], out[k, 2] = whole[k % 2], part[k % 2], read[k // 2]
            part[1] = 9

    out = np.zeros((4, 3), np.int32)
    fill(out, threads=1)
    assert out.tolist() == [[0, 3, 1], [2, 0, 1], [2, 3, 5], [6, 0, 5]]
