"""The distributions and the quasi-random sequences, against SciPy. Every draw is seeded."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from ops_support import exact, in_depth, lacks
from scipy import stats
from scipy.stats import qmc

import fourfold as ff
from fourfold import Array, f32, i32, u32
from fourfold.kernels_src.random import counts, quasi, shuffles, variates
from fourfold.ops import random

# Some hundreds of tests are made, so a right sampler fails one for about one choice of seeds in a hundred.
LEVEL = 3e-5


def draws_on(device):
    return 2**13 if device.backend == "interpreter" else 2**16


def assert_follows(sample, law):
    """Kolmogorov and Smirnov's test at 512 ranks. A draw may be 4 ULP off, or be flushed, or overflow."""
    info = np.finfo(sample.dtype)
    ranks = np.linspace(0, sample.size - 1, 512).astype(int)
    x = np.sort(exact(sample))[ranks]
    assert law.support()[0] <= x[0] and x[-1] <= law.support()[1]
    finite = x.clip(info.min, info.max)
    slack = 4 * float(info.eps) * abs(finite) + float(info.tiny)
    low, high = law.cdf(np.minimum(x, finite - slack)), law.cdf(np.maximum(x, finite + slack))
    distance = max(((ranks + 1) / sample.size - high).max(), (low - ranks / sample.size).max())
    assert stats.kstwobign.sf(distance * math.sqrt(sample.size)) > LEVEL, (law.dist.name, law.args)


def assert_frequencies(found, chances):
    """Pearson's test. Classes too rare for it are pooled, and take a binomial test."""
    found, expected = np.asarray(found), np.asarray(chances) * np.sum(found)
    rare, total = expected < 10, found.sum()
    assert not found[expected == 0].any()
    assert stats.binomtest(found[rare].sum(), total, min(1, expected[rare].sum() / total)).pvalue > LEVEL
    if (~rare).sum() > 1:
        scaled = expected[~rare] * found[~rare].sum() / expected[~rare].sum()
        assert stats.chisquare(found[~rare], scaled).pvalue > LEVEL


def assert_counts(sample, law):
    sample = np.asarray(sample)
    assert sample.dtype == np.int32 and law.support()[0] <= sample.min() <= sample.max() <= law.support()[1]
    edges = np.unique(np.floor(law.mean() + max(1, law.std()) * np.linspace(-4, 5, 73)))
    found = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    assert_frequencies(found, np.diff(law.cdf(edges), prepend=0, append=1))
    if law.std() > 100:
        # Rounding to f32 would show in the lowest bits.
        assert_frequencies(np.bincount(sample % 64, minlength=64), np.full(64, 1 / 64))


CONTINUOUS = {
    "exponential": (lambda scale: stats.expon(0, scale), [(1,), (1e-30,), (3e30,)]),
    "laplace": (stats.laplace, [(0, 1), (-1e4, 0.5), (0, 1e30)]),
    "gamma": (
        lambda shape, scale: stats.gamma(shape, 0, scale),
        [(1e-30, 1), (1e-3, 1e30), (0.05, 1), (0.999, 2), (1, 1), (2.5, 1e-20), (40, 3), (1e11, 1e-5)],
    ),
    "chisquare": (stats.chi2, [(0.01,), (1,), (7,), (1e9,)]),
    "beta": (
        stats.beta,
        [(1e-30, 3e-30), (1e-3, 2e-3), (0.5, 0.5), (1, 1), (2, 5), (0.1, 1e12), (1e5, 2), (1e8, 3e8)],
    ),
    "standard_t": (stats.t, [(0.02,), (1,), (2.5,), (30,), (1e30,)]),
    "f": (stats.f, [(0.02, 0.03), (1, 1), (5, 2), (0.1, 1e9), (1e8, 3), (1e8, 1e8)]),
}  # fmt: skip


def test_uniforms_and_normals(device):
    size = 4 * draws_on(device)
    assert_follows(random.rand(size, seed=1).numpy(), stats.uniform())
    normals = random.randn(size, seed=2).numpy()
    assert_follows(normals, stats.norm())
    assert abs(np.corrcoef(normals.reshape(-1, 8).T) - np.eye(8)).max() < 4.5 / math.sqrt(size / 8)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(device, name):
    law, cases = CONTINUOUS[name]
    for seed, given in enumerate(cases):
        sample = getattr(random, name)(*given, draws_on(device) + 1, seed).numpy()
        assert sample.dtype == np.float32
        assert_follows(sample, law(*given))


@in_depth
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("name", "given"),
    [("laplace", (1, 2)), ("gamma", (0.1, 3)), ("beta", (1e4, 2e4)), ("standard_t", (3,)), ("f", (0.5, 9))],
)
def test_other_float_types(device, name, given, dtype):
    if not lacks(device, dtype):
        sample = getattr(random, name)(*given, draws_on(device), 11, dtype=dtype).numpy()
        assert sample.dtype == dtype
        assert_follows(sample, CONTINUOUS[name][0](*given))


@ff.kernel
def transformed(words: Array[u32], out: Array[f32]):
    i = ff.global_id()
    first, second = (u32(0), words[i, 0]), (u32(0), words[i, 1])
    out[i, 0] = variates.standard_exponential(first, f32)
    out[i, 1], out[i, 2] = variates.box_muller(first, second, f32)


def test_the_extreme_words_give_accurate_variates(device):
    edges = [(2**k * sign - near) % 2**32 for k in range(33) for sign in (1, -1) for near in (0, 1)]
    words = np.array([*itertools.product(edges, edges)], np.uint32)
    words = np.concatenate([words, np.random.default_rng(0).integers(2**32, size=(9999, 2), dtype=np.uint32)])
    transformed(words, found := np.zeros((len(words), 3), np.float32), threads=len(words))
    np.testing.assert_allclose(found[:, 0], -np.log1p(-(words[:, 0] + 0.5) / 2**32), 5e-7)
    u = (words >> 8) / 2**24
    point = np.sqrt(-2 * np.log1p(-u[:, 0])) * np.exp(2j * np.pi * u[:, 1])
    assert (abs(found[:, 1] + 1j * found[:, 2] - point) <= 1e-6 * abs(point)).all()


def test_bernoulli(device):
    for seed, p in enumerate([0, 1e-12, 0.003, 0.5, 0.9, 1 - 1e-12, 1]):
        sample = random.bernoulli(p, draws_on(device) + 3, seed).numpy()
        assert sample.dtype == np.float32
        assert_frequencies([(sample == 0).sum(), (sample == 1).sum()], [1 - p, p])
        assert np.isin(sample, (0, 1)).all()


def test_bernoulli_resolves_64_bits(device):
    word = 0xE169C58D_6627E8D5  # Philox's first, for a key of 0
    assert [random.bernoulli((word + off) / 2**64, 1, 0).item() for off in (-4096, 4096)] == [0, 1]


def assert_uniform_integers(sample, low, high):
    span = high - low
    offsets = np.array([value - low for value in sample.tolist()], object)
    assert offsets.min() >= 0 and offsets.max() < span
    classes = 3 if span % 3 == 0 else min(span, 16)
    # Taking a remainder would bias the first; scaling one word would bias the second.
    for labels in (offsets * classes // span, offsets % classes):
        assert_frequencies(np.bincount(labels.astype(int), minlength=classes), np.full(classes, 1 / classes))


def test_randint(device):
    for seed, (low, high) in enumerate([(5, 6), (-3, 4), (-(2**31), 2**30), (-(2**31), 2**31)]):
        sample = random.randint(low, high, draws_on(device), seed).numpy()
        assert sample.dtype == np.int32
        assert_uniform_integers(sample, low, high)
    np.testing.assert_array_equal(random.randint(7, size=9, seed=1), random.randint(0, 7, 9, 1).numpy())


@in_depth
def test_other_integer_types(device):
    cases = [(np.uint8, 0, 256), (np.int16, -9, 0), (np.uint32, 2**30, 2**32)]
    if "i64" in device.limits.wide_types:
        cases += [(np.int64, -(2**63), 2**62), (np.int64, -2, 3), (np.uint64, 0, 2**64)]
    for dtype, low, high in cases:
        sample = random.randint(low, high, draws_on(device), 1, dtype=dtype).numpy()
        assert sample.dtype == dtype
        assert_uniform_integers(sample, low, high)
    for dtype in (np.bool_, np.uint8):
        expected = random.bernoulli(0.3, 99, 1).numpy().astype(dtype)
        np.testing.assert_array_equal(random.bernoulli(0.3, 99, 1, dtype=dtype), expected, strict=True)


def test_poisson(device):
    assert not random.poisson(0, 99, 0).numpy().any()
    for seed, lam in enumerate([1e-20, 1e-3, 1, 9.99, 10, 14.7, 1000.5, 3e5, 2**24 + 0.5, 2e9]):
        assert_counts(random.poisson(lam, draws_on(device), seed), stats.poisson(lam))


def test_binomial(device):
    most = 2**31 - 1
    cases = [(0, 0.5), (9, 0), (most, 1), (1, 0.3), (19, 0.5), (20, 0.5), (100, 0.87), (10**6, 0.3)]
    cases += [(most, 0.5), (most, 0.999), (most, 1e-9), (most, 1 - 1e-8)]
    for seed, (n, p) in enumerate(cases):
        assert_counts(random.binomial(n, p, draws_on(device), seed), stats.binom(n, p))


@ff.kernel
def proposals(
    law: counts.Law, words: Array[u32], values: Array[i32], out: Array[f32], POISSON: ff.Const[bool]
):
    i = ff.global_id()
    k, out[i, 0] = counts.propose(law, words[i, 0], words[i, 1])
    values[i], out[i, 1] = k, counts.log_probability(law, max(k, 0), POISSON)


@in_depth
def test_the_hat_covers_probabilities_that_are_accurate(device):
    """Together these make the sampler exact, more closely than any sample could show."""
    positions = np.linspace(0, 2**32 - 1, 1500).astype(np.uint32)
    words = np.array([*itertools.product(positions, (0, 2**32 - 1))], np.uint32)
    values, out = np.zeros(len(words), np.int32), np.zeros((len(words), 2), np.float32)
    means = [10, 10.5, 10.99, 13.3, 21.8, 50, 333.3, 2**18, 2**19, 2**24, 2**30 - 1, 2e9]
    for mean, p in itertools.product(means, (0, 0.03, 0.3, 0.5)):
        trials = math.ceil(mean / p) if p else counts.MAX_TRIALS
        if trials <= counts.MAX_TRIALS:
            law = counts.Law(trials, p and mean / trials, int(mean), mean % 1)
            proposals(law, words, values, out, not p, threads=len(words))
            chances = stats.binom.pmf(values, trials, law.p) if p else stats.poisson.pmf(values, mean)
            assert (chances < out[:, 0]).all() and (chances / out[:, 0]).mean() > 2 / 3
            likely = chances > 1e-12
            np.testing.assert_allclose(np.exp(out[likely, 1]), chances[likely], 3e-5)


def assert_orders(rows, weights):
    """Each row is the start of a sequence of draws without replacement."""
    found, orders = (
        Counter(map(tuple, rows.tolist())),
        [*itertools.permutations(range(len(weights)), rows.shape[1])],
    )
    assert set(found) <= set(orders)
    left = [
        [sum(w for k, w in enumerate(weights) if k not in order[:i]) for i in range(len(order))]
        for order in orders
    ]
    chances = [
        math.prod(weights[k] for k in order) / math.prod(sums)
        for order, sums in zip(orders, left, strict=True)
    ]
    assert_frequencies([found[order] for order in orders], chances)


def test_permutation(device):
    assert random.permutation(0).shape == (0,)
    found = random.permutation(700, 1).numpy()
    np.testing.assert_array_equal(np.sort(found), np.arange(700, dtype=np.int32), strict=True)
    assert stats.spearmanr(found, np.arange(700)).pvalue > LEVEL
    assert stats.spearmanr(found, random.permutation(700, 2).numpy()).pvalue > LEVEL


@in_depth
def test_a_long_permutation(device):
    found = random.permutation(20001, 1).numpy()
    np.testing.assert_array_equal(np.sort(found), np.arange(20001))
    assert abs((np.diff(found) > 0).sum() - 10000) < 4.5 * math.sqrt(20001 / 12)


@pytest.mark.parametrize("kept", [4, 2])
def test_keys_that_collide_leave_no_bias(device, kept):
    keys = np.random.default_rng(0).choice(np.array([0, 2**32 - 1], np.uint32), (6000, 4))
    order, found = np.argsort(keys, stable=True).astype(np.int32), np.zeros((6000, kept), np.int32)
    shuffles.shuffle_ties_i32(np.sort(keys), order, found, 1, 2, threads=found.shape)
    assert_orders(found, [1] * 4)


def test_categorical(device):
    for k in (1, 2, 5, 300):
        weights = np.random.default_rng(k).random((2, k)) ** 4 * [[1e-25], [1e30]]
        weights[:, 2::3] = 0
        found = random.categorical(ff.asarray(weights.astype(np.float32)), draws_on(device), seed=k).numpy()
        for row, each in zip(found, weights, strict=True):
            assert_frequencies(np.bincount(row, minlength=k), each / each.sum())


def test_categorical_without_replacement(device):
    weights = np.array([[1, 0, 2, 5, 0.5], [2e38, 1e-37, 3e-37, 0, 1e38]], np.float32)
    repeats = draws_on(device) // 32
    found = random.categorical(np.tile(weights, (repeats, 1, 1)), 3, False, 1)
    assert isinstance(found, np.ndarray) and found.shape == (repeats, 2, 3)
    for row in range(2):
        assert_orders(found[:, row], weights[row].tolist())


@in_depth
def test_weights_of_any_kind(device):
    weights = np.array([1, 0, 4, 3])
    expected = random.categorical(weights, 50, seed=1)
    strided = ff.asarray(weights.repeat(2).astype(np.float16))[::2]
    for given in (weights.tolist(), weights / 8, strided, ff.asarray(weights.astype(np.uint8))):
        np.testing.assert_array_equal(random.categorical(given, 50, seed=1), expected, strict=True)
    assert random.categorical([1, 2], 0).shape == (0,)
    assert random.categorical(np.ones((0, 3)), 2, False).shape == (0, 2)
    assert random.multinomial(3, [1, 2], (2, 0)).shape == (2, 0, 2)
    assert random.multinomial(3, [0, 2]).numpy().tolist() == [0, 3]
    assert random.multinomial(3, [5], out=np.zeros((2, 1), np.int32)).tolist() == [[3], [3]]


def test_bad_weights_on_the_device_raise_when_read(device):
    for row in ([1, -1], [1, np.nan], [np.inf, 1], [0, 0], [3e38, 3e38]):
        with pytest.raises(ValueError, match="'probs'"):
            random.categorical(ff.asarray(np.array([[1, 1], row], np.float32)), 2).numpy()
    with pytest.raises(ValueError, match="at least 'n' weights above 0"):
        random.categorical(np.array([1, 0, 0, 0, 2], np.float32), 3, False)


def test_multinomial(device):
    # A running sum in f32 would lose the small weights.
    weights = np.array([1, 0, 2**-27, 0.25, 2**-30])
    for seed, trials in enumerate([0, 7, 1000, 2**31 - 1]):
        found = random.multinomial(trials, weights, draws_on(device) // 4, seed)
        assert (found >= 0).all() and (found.sum(1) == trials).all()
        for columns in ([0], [1], [2], [3], [4], [2, 3]):
            law = stats.binom(trials, weights[columns].sum() / weights.sum())
            assert_counts(found[:, columns].sum(1, dtype=np.int32), law)
    weights = np.random.default_rng(0).random(3001)
    assert_frequencies(random.multinomial(10**6, weights, seed=1), weights / weights.sum())


def scipy_sobol(n, d, skip):
    engine = qmc.Sobol(d, scramble=False, bits=32)
    if skip < 10**4:
        return engine.random(1 << (skip + n).bit_length())[skip : skip + n]
    # SciPy would step through every point, so far ones are made from its direction numbers.
    index = np.arange(skip, skip + n)
    is_set = ((index ^ index >> 1)[:, None, None] >> np.arange(32)) & 1
    return np.bitwise_xor.reduce(is_set * engine._sv.astype(np.int64), axis=-1) / 2**32


def scipy_halton(n, d, skip):
    engine = qmc.Halton(d, scramble=False)
    engine.num_generated = skip
    return engine.random(n)


def test_sobol(device):
    for n, d, skip in [(1, 1, 0), (1100, 3, 0), (70, 100, 1001), (3, 21201, 0xAAAAAAAA), (40, 5, 2**32 - 40)]:
        expected = np.floor(scipy_sobol(n, d, skip) * 2**24) / 2**24
        np.testing.assert_array_equal(random.sobol(n, d, skip), expected.astype(np.float32), strict=True)


def test_halton(device):
    for n, d, skip in [(1000, 3, 0), (20, 1000, 77), (9, 40, 2**32 - 9)]:
        found = random.halton(n, d, skip).numpy()
        assert found.dtype == np.float32 and found.max() < 1
        np.testing.assert_allclose(found, scipy_halton(n, d, skip), 1e-6)


def assert_latin(points):
    for strata in (np.floor(len(points) * points), np.floor(len(points) * exact(points))):
        assert (np.arange(len(points)) == np.sort(strata, axis=0).T).all()


def test_points_stay_in_their_strata(device):
    n = 4 * draws_on(device) - 1
    strata = np.random.default_rng(0).permutation(n).astype(np.int32)[None]
    quasi.latin_hypercube_f32(points := np.zeros((n, 1), np.float32), strata, 1, 0, threads=(n, 1))
    assert_latin(points)


@in_depth
def test_latin_hypercube(device):
    points = random.latin_hypercube(700, 12, 1).numpy()
    assert_latin(points)
    assert abs(np.corrcoef(points.T) - np.eye(12)).max() < 4.5 / math.sqrt(700)
    assert stats.kstest(exact(points).ravel() * 700 % 1, "uniform").pvalue > LEVEL


@in_depth
def test_few_points_and_f64_points(device):
    assert_latin(random.latin_hypercube(1, 3, 1).numpy())
    assert (
        random.sobol(0, 3).shape == random.halton(0, 3).shape == random.latin_hypercube(0, 3).shape == (0, 3)
    )
    if not lacks(device, np.float64):
        assert_latin(random.latin_hypercube(700, 2, 1, dtype=np.float64).numpy())
        for call in [(2, 21201, 0xAAAAAAAA), (50, 9, 3)]:
            np.testing.assert_array_equal(random.sobol(*call, dtype=np.float64), scipy_sobol(*call))
        np.testing.assert_allclose(
            random.halton(50, 9, 10**9, dtype=np.float64), scipy_halton(50, 9, 10**9), 1e-14
        )


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        ("rand(-1)", ValueError, "size"),
        ("rand((2, 2.5))", TypeError, "size"),
        ("rand(3, seed=-1)", ValueError, "seed"),
        ("rand(3, seed=2**64)", ValueError, "seed"),
        ("rand(3, seed=0.5)", TypeError, "seed"),
        ("rand(3, seed=ff.scalar(ff.f32))", TypeError, "seed"),
        ("randn(3, dtype=int)", TypeError, "dtype"),
        ("randn(3, dtype='nonsense')", TypeError, "dtype"),
        ("randn(out=np.zeros(3, np.int32))", TypeError, "out"),
        ("randn(out=[0.0])", TypeError, "out"),
        ("randn(4, out=np.zeros(3, np.float32))", ValueError, "out"),
        ("philox_uniform(3, (1, 2, 3))", ValueError, "key"),
        ("philox_uniform(3, (1, 2**32))", ValueError, "key"),
        ("philox_randn(3, 0, 2**128)", ValueError, "counter"),
        ("threefry_uniform(-3, 0)", ValueError, "shape"),
        ("pcg64_uniform(3, 0, -1)", ValueError, "stream"),
        ("xoshiro256_uniform(3, (0, 0, 0, 0))", ValueError, "seed"),
        ("randint(0)", ValueError, "low"),
        ("randint(3, 3)", ValueError, "high"),
        ("randint(0, 2**31 + 1)", ValueError, "high"),
        ("randint(-1, 5, dtype=np.uint8)", ValueError, "low"),
        ("randint(0, 1.5)", TypeError, "high"),
        ("bernoulli(1.01)", ValueError, "p"),
        ("bernoulli(np.ones(3))", TypeError, "p"),
        ("laplace(np.inf)", ValueError, "loc"),
        ("exponential(-1)", ValueError, "scale"),
        ("exponential(ff.scalar(ff.f32))", TypeError, "scale"),
        ("gamma(0)", ValueError, "shape"),
        ("gamma(1, np.nan)", ValueError, "scale"),
        ("beta(1, -1)", ValueError, "b"),
        ("chisquare(np.inf)", ValueError, "df"),
        ("standard_t(0)", ValueError, "df"),
        ("f(1, 0)", ValueError, "dfden"),
        ("poisson(3e9)", ValueError, "lam"),
        ("binomial(2**31, 0.5)", ValueError, "n"),
        ("binomial(3, np.nan)", ValueError, "p"),
        ("permutation(-1)", ValueError, "n"),
        ("categorical([])", ValueError, "probs"),
        ("categorical(None)", TypeError, "probs"),
        ("categorical(np.array(1.0))", ValueError, "probs"),
        ("categorical(['a'])", TypeError, "probs"),
        ("categorical([1, -1])", ValueError, "probs"),
        ("categorical([[1, 1], [0, 0]])", ValueError, "probs"),
        ("categorical([1, 1], 3, False)", ValueError, "n"),
        ("categorical([1, 1], 3, 42)", TypeError, "replacement"),
        ("multinomial(-1, [1])", ValueError, "trials"),
        ("multinomial(1, [[1]])", ValueError, "probs"),
        ("multinomial(1, [1, 1e39])", ValueError, "probs"),
        ("sobol(1, 21202)", ValueError, "d"),
        ("sobol(2, 1, 2**32 - 1)", ValueError, "skip"),
        ("halton(2, 2, dtype=np.float16)", TypeError, "dtype"),
        ("latin_hypercube(2**24 + 1, 0)", ValueError, "n"),
    ],
)
def test_a_bad_argument_is_named(call, error, name):
    with ff.device("interpreter"), pytest.raises(error, match=f"'{name}'"):
        eval(f"random.{call}")
