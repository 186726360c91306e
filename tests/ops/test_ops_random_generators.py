"""The four generators against their published vectors, and what all random ops share."""

import functools
import itertools
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from ops_support import BF16, exact, in_depth, lacks

import fourfold as ff
from fourfold import Array, u32
from fourfold.kernels_src.random import pcg, philox, threefry, xoshiro
from fourfold.ops import random

MASK = 2**64 - 1
PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def rotl(x, count):
    return ((x << count) | (x >> (64 - count))) & MASK


def philox_words(key, counter):
    for block in itertools.count(counter):
        c, k = [(block >> 32 * i) % 2**32 for i in range(4)], [key % 2**32, key >> 32]
        for _ in range(10):
            a, b = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
            c = [b[0] ^ c[1] ^ k[0], b[1], a[0] ^ c[3] ^ k[1], a[1]]
            k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
        yield from c


def threefry_words(key, counter):
    turns = [(14, 16), (52, 57), (23, 40), (5, 37), (25, 33), (46, 12), (58, 22), (32, 32)]
    k = [(key >> 64 * i) & MASK for i in range(4)]
    k.append(0x1BD11BDAA9FC1A22 ^ k[0] ^ k[1] ^ k[2] ^ k[3])
    for block in itertools.count(counter):
        x = [((block >> 64 * i) + k[i]) & MASK for i in range(4)]
        for done in range(1, 21):
            a, b = turns[(done - 1) % 8]
            x[0], x[2] = (x[0] + x[1]) & MASK, (x[2] + x[3]) & MASK
            x[3], x[1] = rotl(x[1], a) ^ x[0], rotl(x[3], b) ^ x[2]
            if done % 4 == 0:
                x = [(x[i] + k[(done // 4 + i) % 5] + (i == 3) * done // 4) & MASK for i in range(4)]
        yield from x


def numpy_pcg(seed, stream):
    generator, increment = np.random.PCG64(), (2 * stream + 1) % 2**128
    state = {"state": ((increment + seed) * PCG_MULTIPLIER + increment) % 2**128, "inc": increment}
    generator.state = {**generator.state, "state": state}
    return generator


def xoshiro_step(s0, s1, s2, s3):
    return s0 ^ s3 ^ s1, s1 ^ s2 ^ s0, s2 ^ s0 ^ (s1 << 17) & MASK, rotl(s3 ^ s1, 45)


def splitmix(seed):
    for i in range(1, 5):
        z = (seed + i * 0x9E3779B97F4A7C15) & MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        yield z ^ z >> 31


def xoshiro_words(seed):
    state = seed if isinstance(seed, tuple) else tuple(splitmix(seed))
    while True:
        yield (rotl((state[0] + state[3]) & MASK, 23) + state[0]) & MASK
        state = xoshiro_step(*state)


def first(count, words):
    return np.array(list(itertools.islice(words, count)), np.uint64)


# The words of each, with their top bit as bit 63.
WORDS = {
    "philox": lambda count, *seed: first(count, philox_words(*seed)) << 32,
    "threefry": lambda count, *seed: first(count, threefry_words(*seed)),
    "pcg64": lambda count, *seed: numpy_pcg(*seed).random_raw(count),
    "xoshiro256": lambda count, *seed: first(count, xoshiro_words(*seed)),
}
# The counters carry through every word, and wrap.
CALLS = {
    "philox": [(1, 0, 0), (1003, 0x0123456789ABCDEF, 2**128 - 7), (6, MASK, 2**64 - 1)],
    "threefry": [(2, 0, 0), (403, 3**160, 2**256 - 7), (8, 2**256 - 1, 2**96 - 1)],
    "pcg64": [(3, 42, 54), (17001, 3**80, 2**127 + 5**50)],
    "xoshiro256": [(5, (1, 2, 3, 4)), (1301, MASK - 5)],
}
each_generator = pytest.mark.parametrize("name", WORDS)


def uniforms(words, bits=24):
    return (words >> (64 - bits)) / 2.0**bits


def box_muller(u):
    radius, angle = np.sqrt(-2 * np.log(1 - u[0::2])), 2 * np.pi * u[1::2]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel(), radius.repeat(2)


def test_the_oracles_give_the_published_vectors():
    assert first(4, philox_words(0, 0)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = philox_words(MASK, 2**128 - 1)
    assert first(4, ones).tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    zeros = [0x09218EBDE6C85537, 0x55941F5266D86105, 0x4BD25E16282434DC, 0xEE29EC846BD2E40B]
    assert first(4, threefry_words(0, 0)).tolist() == zeros
    assert numpy_pcg(42, 54).random_raw(2).tolist() == [0x86B1DA1D72062B68, 0x1304AA46C9853D39]
    assert first(3, xoshiro_words((1, 2, 3, 4))).tolist() == [41943041, 58720359, 3588806011781223]
    assert next(splitmix(0)) == 0xE220A8397B1DCDAF


@each_generator
def test_uniforms_are_the_top_bits_of_the_published_sequence(device, name):
    for call in CALLS[name]:
        found = getattr(random, f"{name}_uniform")(*call)
        assert found.device is device
        np.testing.assert_array_equal(found, uniforms(WORDS[name](*call)).astype(np.float32), strict=True)


def assert_normals(name):
    count, *seed = CALLS[name][1]
    expected, radius = box_muller(uniforms(WORDS[name](count + 1, *seed)))
    error = abs(getattr(random, f"{name}_randn")(count, *seed).numpy() - expected[:-1])
    assert (error <= 1e-6 * radius[:-1]).all()


def test_philox_normals_are_box_muller(device):
    assert_normals("philox")


@in_depth
@pytest.mark.parametrize("name", ["threefry", "pcg64", "xoshiro256"])
def test_other_normals_are_box_muller(device, name):
    assert_normals(name)


@in_depth
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BF16, np.dtype(np.float64)], ids=str)
def test_other_float_types_take_as_many_bits_as_they_hold(device, dtype):
    if lacks(device, dtype):
        return
    bits, words = ml_dtypes.finfo(dtype).nmant + 1, first(804, philox_words(9, 0))
    words = words[0::2] | words[1::2] << 32 if bits == 53 else words[:402] << 32
    found = random.rand(402, seed=9, dtype=dtype).numpy()
    np.testing.assert_array_equal(found, uniforms(words, bits).astype(dtype), strict=True)
    expected, _ = box_muller(uniforms(words, max(bits, 24)))
    found = exact(random.randn(402, seed=9, dtype=dtype))
    np.testing.assert_allclose(found, expected, 2.0**-bits, 1e-14 if bits == 53 else 2e-6)
    if bits == 53:
        expected = np.random.Generator(numpy_pcg(7, 3)).random(300)
        np.testing.assert_array_equal(random.pcg64_uniform(300, 7, 3, dtype=dtype), expected)


@ff.kernel
def whole_words(seeds: Array[u32], jumps: Array[u32], out: Array[u32]):
    """What the ops drop the low bits of, and jumps too long to reach by filling an array."""
    i = ff.global_id()
    a = seeds[i, 0], seeds[i, 1], seeds[i, 2], seeds[i, 3]
    b = seeds[i, 4], seeds[i, 5], seeds[i, 6], seeds[i, 7]
    distance = ff.i32(seeds[i, 8])
    x = threefry.threefry4x64((*a, *b), (*a, *b))
    state = (a[0], a[1]), (a[2], a[3]), (b[0], b[1]), (b[2], b[3])
    s = xoshiro.xoshiro_jump(state, jumps, distance // xoshiro.RUN)
    words = (
        *random.philox4x32(a, (b[0], b[1])),
        *(*x[0], *x[1], *x[2], *x[3]),
        *pcg.pcg64_output(pcg.pcg64_jump(a, (b[0] | 1, b[1], b[2], b[3]), distance)),
        *(*s[0], *s[1], *s[2], *s[3]),
    )
    for k in ff.unroll(range(22)):
        out[i, k] = words[k]


def xoshiro_after(state, steps):
    """By powers of the step's matrix, which shares nothing with a jump polynomial."""

    def bits(words):
        return np.unpackbits(np.array(words, np.uint64).view(np.uint8), bitorder="little").astype(np.float32)

    units = [[(1 << bit >> 64 * i) & MASK for i in range(4)] for bit in range(256)]
    matrix, vector = np.array([bits(xoshiro_step(*unit)) for unit in units]), bits(state)
    for bit in range(steps.bit_length()):
        vector, matrix = vector @ matrix % 2 if steps >> bit & 1 else vector, matrix @ matrix % 2
    return np.packbits(vector.astype(np.uint8), bitorder="little").view(np.uint32)


@functools.cache
def whole_word_cases():
    seeds = np.random.default_rng(0).integers(2**32, size=(3, 9), dtype=np.uint32)
    seeds[0], seeds[1], seeds[:, 8] = 0, 2**32 - 1, (1, 0x01000100, 0x7EDCBA00)
    expected = []
    for row in seeds:
        whole, distance = int.from_bytes(row[:8].tobytes(), "little"), int(row[8])
        generator = np.random.PCG64()
        generator.state = {**generator.state, "state": {"state": whole % 2**128, "inc": whole >> 128 | 1}}
        parts = [
            first(4, philox_words(whole >> 128 & MASK, whole % 2**128)).astype(np.uint32),
            first(4, threefry_words(whole, whole)).view(np.uint32),
            generator.advance(distance - 1).random_raw(1).view(np.uint32),
            xoshiro_after(row[:8].view(np.uint64), distance // 256 * 256),
        ]
        expected.append(np.concatenate(parts))
    return seeds, np.array(expected)


def test_whole_words_and_long_jumps(device):
    seeds, expected = whole_word_cases()
    found = np.zeros_like(expected)
    whole_words(seeds, xoshiro.jump_table(device), found, threads=3)
    np.testing.assert_array_equal(found, expected)


def test_the_launch_does_not_change_the_draws(device, monkeypatch):
    expected = random.randn(5003, seed=3).numpy()
    monkeypatch.setattr(philox, "FULL_GRID", 64)
    threads = philox.threads_for_quads(SimpleNamespace(size=5003, device=SimpleNamespace(kind="gpu")))
    assert threads == 128
    philox.philox_randn_f32(found := np.zeros(5003, np.float32), 3, 0, 0, 0, 0, 0, threads=threads)
    np.testing.assert_array_equal(found, expected)


def test_sizes_and_out(device):
    expected = random.philox_uniform(24, [5, 0], (0, 0, 0, 0)).numpy()
    for found in (random.rand(2, 3, 4, seed=5), random.rand((2, 3, 4), seed=np.int64(5))):
        np.testing.assert_array_equal(found, expected.reshape(2, 3, 4), strict=True)
    assert random.rand(seed=5).shape == () and random.rand(seed=5).item() == expected[0]
    assert random.rand(3, 0).shape == (3, 0)
    for out in (ff.zeros((4, 6)), np.zeros((4, 12), np.float32)[:, ::2]):
        assert random.rand(seed=5, out=out) is out
        np.testing.assert_array_equal(out, expected.reshape(4, 6))


@in_depth
def test_out_may_be_any_view_or_a_tensor(device):
    import torch

    expected, base = random.rand(6, seed=5).numpy(), ff.zeros(8)
    random.rand(seed=5, out=base[1:7])
    np.testing.assert_array_equal(base, [0, *expected, 0])
    np.testing.assert_array_equal(random.rand(seed=5, out=ff.zeros((3, 2)).T), expected.reshape(2, 3))
    tensor = torch.zeros(6, dtype=torch.float16)
    assert random.rand(seed=5, out=tensor) is tensor
    np.testing.assert_array_equal(tensor.numpy(), np.floor(expected * 2048) / 2048)


def test_the_device_may_be_named(device):
    with ff.device("interpreter"):
        assert random.rand(3, device=device).device is device
        if device.backend != "interpreter":
            with pytest.raises(ff.DeviceError, match="rand: 'device'"):
                random.rand(device=device, out=ff.zeros(3))


def test_without_a_seed_each_call_and_each_replay_is_fresh(device):
    seed = ff.scalar(u32, 1)
    with ff.capture() as graph:
        fresh, fixed, following = random.rand(8), random.rand(8, seed=1), random.rand(8, seed=seed)
    seen = [random.rand(8).numpy(), random.rand(8).numpy()]
    for value in (1, 2, 2):
        seed.set(value)
        graph.replay()
        seen.append(fresh.numpy())
        np.testing.assert_array_equal(fixed, random.rand(8, seed=1).numpy())
        np.testing.assert_array_equal(following, random.rand(8, seed=value).numpy())
    assert len({draws.tobytes() for draws in seen}) == 5


def test_a_pytorch_graph_needs_a_seed(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    with pytest.raises(RuntimeError, match=r"randn: a PyTorch graph would repeat .* 'seed'"):
        random.randn(3)
