"""The special functions, against SciPy and mpmath, and to the bounds that docs/special.md states."""

import functools
import itertools
import math

import numpy as np
import pytest
from ops_support import BF16, assert_close, exact, in_depth, lacks
from scipy import special as sp
from special_cases import CASES
from special_trials import GROUPS, Trial, evaluate, stated_bounds

import fourfold as ff
from fourfold.ops import special

INF, NAN = math.inf, math.nan
each_group = pytest.mark.parametrize("group", GROUPS)
LINE = [-INF, -1e30, -2e6, -3, -2, -1, -1e-30, -0.0, 0, 1e-30, 1, 2, 800, 1e30, INF, NAN]
SHAPES = [-INF, -1, 0, 0.25, 1, 3, INF, NAN]
SHARES = [-1, 0, 0.25, 1, 2, NAN]
INDICES = [-4, -3, -1, 0, 1, 2, 3]
# The arguments whose every combination must give what SciPy does. Others take LINE.
EDGES = {
    **dict.fromkeys(("airy_ai", "airy_bi"), ([-INF, -1e30, -2e6, -0.0, 0, 1, INF, NAN],)),
    **dict.fromkeys(("gammainc", "gammaincc"), ([*SHAPES, 1e30], [*SHAPES, 1e25])),
    "beta": ([-INF, -3, -1.5, -1, 0.5, 1, 2, INF, NAN], [-2.5, -0.5, 0.5, 1.5, 2, 3, INF, NAN]),
    "betainc": (SHAPES, SHAPES, SHARES),
    "gammaincinv": (SHAPES, SHARES),
    "betaincinv": ([-1, 0, 0.25, 3, NAN], [-1, 0, 0.25, 3, NAN], SHARES),
    "eval_legendre": (INDICES, [-2, -1, 0, 1, 2, NAN]),
    "lpmv": (INDICES, INDICES, [-2, -1, 0, 0.5, 1, 2, NAN]),
    "sph_harm_real": ([0, 1, 2], [-3, -1, 0, 1, 2, 3], [0, 1, NAN], [0, 1]),
    "hyp1f1": ([-2, -1, 0, 0.5, 2], [-2, -1, 0, 0.5, 2], [-1, 0, 3]),
    "hyp2f1": ([-2, 0, 0.25, 1], [1.5], [-3, 0.875, 2.5, 4], [-3, -1, 0, 1]),
}
# Where SciPy's answer is not ours, or it has none.
DECIDED = {
    "airy_ai": [(1e30, 0)],
    "airy_bi": [(1e30, INF)],
    "beta": [(0, -1, INF), (0, 2, INF), (-1, -1, INF), (-2, 2, 0.5)],
    "betaincinv": [(1, INF, 0.5, 0), (INF, 1, 0.5, 1), (INF, INF, 0.5, NAN), (INF, INF, 1, 1)],
    "eval_legendre": [
        (2.5, 0.5, NAN),
        (2**14 + 1, 0.5, NAN),
        (NAN, 0, NAN),
        (3, -INF, -INF),
        (200, 1e9, INF),
    ],
    "lpmv": [(0.5, 2, 0.5, NAN), (1, INF, 0.5, NAN), (200, 200, 0, INF)],
    "sph_harm_real": [(-1, 0, 1, 1, NAN), (1, 0.5, 1, 1, NAN), (1, 1, 1, INF, NAN)],
    "hyp1f1": [
        *[(1, 2, INF, INF), (1, 2, -INF, 0), (-0.5, 1, INF, -INF), (-0.5, 1, -INF, INF), (-1, 2, INF, -INF)],
        *[(1, 2, 1e30, INF), (1, 1, -1e4, 0), (1, 2, -1e30, 1e-30), (NAN, 1, 1, NAN), (1, 1, NAN, NAN)],
    ],
    "hyp2f1": [
        *[(-1, 1, -1, 0.5, 1.5), (-2, 1, -1, 0.5, INF), (1, 1, 0, 0.5, INF), (1, 1, 3, 2, INF)],
        *[(-2, 1, 3, 2, 1 / 3), (1, 2, 2, 2, NAN), (1, 1, NAN, 0.5, NAN), (1, 1, 2, NAN, NAN)],
    ],
}
trial = functools.cache(functools.partial(Trial, count=400))


def types_of(device):
    return [dtype for dtype in map(np.dtype, ("float32", "float64")) if not lacks(device, dtype)]


def test_every_function_has_a_case_and_a_bound():
    assert set(ff.ops.special.__all__) == set(CASES) == set(stated_bounds()) and len(CASES) == 31


@each_group
def test_errors_in_a_users_kernel_are_within_the_stated_bounds(device, group):
    faults = []
    for dtype in types_of(device):
        for name, found in evaluate({name: trial(name, dtype).arguments for name in GROUPS[group]}).items():
            bound = stated_bounds()[name][dtype.name]
            error, where = trial(name, dtype).worst(found, bound)
            faults += [f"{dtype} {where}: {error:.1f} epsilons"] * (error > bound)
            assert not CASES[name].may_refuse or np.isnan(found).mean() < 0.03
    assert not faults, "\n".join(faults)


def edges_of(name, dtype):
    grid = np.array(list(itertools.product(*EDGES.get(name, (LINE,)))), dtype).T
    with np.errstate(all="ignore"):
        reference = getattr(sp, name) if name[0] in "jy" and name[1:] in "01" else CASES[name].reference
        expected = np.where(np.isnan(grid).any(axis=0), NAN, reference(*exact(grid)))
    decided = np.array(DECIDED.get(name, []), np.float64).reshape(-1, len(grid) + 1).T
    with np.errstate(over="ignore"):
        return np.hstack([grid, decided[:-1].astype(dtype)]), np.append(expected, decided[-1]).astype(dtype)


@each_group
def test_poles_edges_infinities_and_nan(device, group):
    faults = []
    for dtype in types_of(device):
        edges = {name: edges_of(name, dtype) for name in GROUPS[group]}
        for name, found in evaluate({name: grid for name, (grid, _) in edges.items()}).items():
            grid, expected = edges[name]
            slack = 1e-6 if name[0] in "jy" or "sph" in name or "hyp" in name else 1e-37
            wrong = ~np.isclose(found, expected, 1e-4, slack, equal_nan=True)
            faults += [
                f"{dtype} {name}{grid[:, k]} = {found[k]}, not {expected[k]}" for k in np.flatnonzero(wrong)
            ]
    assert not faults, "\n".join(faults)


def test_a_hypergeometric_function_is_right_or_nan_under_heavy_cancellation(device):
    points = {
        # Laguerre and Jacobi polynomials, waves, a logarithm at 1, and b - a within a rounding of -3.
        "hyp1f1": [
            (-60, 1, 25),
            (-25, 1.5, 105),
            (40.5, 1.5, -30),
            (0.5, 1.5, -1e6),
            (1, 1e6, -1e4),
            (3.1, 0.1, -50),
        ],
        "hyp2f1": [(-60, 61, 1, 0.4), (-40, 52, 3, 0.999), (20.5, -30.25, 2, 0.6), (0.5, 0.5, 1, 1 - 1e-6)],
    }
    hopeless = {
        "hyp1f1": [(11.5, -54.5, -40), (1, -1000.5, 300)],
        "hyp2f1": [(2.5, -1.75, -108.5, 0.97), (-0.09, -2.1, -128.35, 0.65), (0.01, 3.2, 1.25, -1e32)],
    }
    for dtype in types_of(device):
        arguments = {name: np.array(points[name] + hopeless[name], dtype).T for name in points}
        for name, found in evaluate(arguments).items():
            expected = np.array(
                [float(CASES[name].exact(*point)) for point in exact(arguments[name]).T.tolist()]
            )
            with np.errstate(over="ignore"):
                is_right = np.isclose(
                    found, expected.astype(dtype), 2e-3 if dtype == np.float32 else 2e-11, 0
                )
            is_right[len(points[name]) :] |= np.isnan(found[len(points[name]) :])
            assert is_right.all(), (name, found, expected)


def test_an_op_broadcasts_and_takes_narrow_floats(device):
    a, x = np.array([[0.25], [3], [40]], np.float16), np.linspace(0, 60, 82).astype(np.float16)[::2]
    out = ff.empty((3, 41), ff.f16)
    assert special.gammaincc(ff.asarray(a), x, out=out) is out
    assert_close(out.numpy(), sp.gammaincc(exact(a), exact(x)), np.float16)


@in_depth
def test_types_of_arguments(device):
    n, x = np.arange(1, 14, dtype=np.int32), np.linspace(-1, 1, 13)
    assert special.gamma(n).tolist() == [math.factorial(k) for k in range(13)]
    assert_close(special.gammaln(n.astype(np.uint8)), sp.gammaln(exact(n)))
    assert_close(special.j0(x.astype(BF16)), sp.j0(exact(x.astype(BF16))), BF16)
    assert_close(special.beta(n, 2), 1 / (n * (n + 1.0)))
    assert_close(special.lpmv(1, n, np.float32(0.25)), sp.lpmv(1, n, 0.25), scale=1)
    assert special.erfinv(np.zeros((0, 3), np.float32)).shape == (0, 3)
    if not lacks(device, np.float64):
        assert_close(special.digamma(n.astype(np.int64)), sp.digamma(exact(n)), np.float64)
        assert_close(special.eval_legendre(5, x), sp.eval_legendre(5, x), np.float64, scale=1)
        assert_close(special.gammainc(0.1, x + 1), sp.gammainc(0.1, x + 1), np.float64)
    with pytest.raises(TypeError, match="'x' must be an array or a number"):
        special.gammainc(n, "1")


@ff.kernel
def with_literals(x: ff.Array[ff.f64], out: ff.Array[ff.f64]):
    i = ff.global_id()
    out[i] = special.gammainc(0.1, x[i]) + special.beta(x[i], 3) + special.lpmv(1, 2, x[i])


@in_depth
def test_a_literal_beside_an_f64_keeps_its_precision(device):
    if lacks(device, np.float64):
        pytest.skip("needs f64")
    x = np.linspace(0.1, 0.9, 5)
    with_literals(x, out := np.empty_like(x), threads=5)
    assert_close(out, sp.gammainc(0.1, x) + sp.beta(x, 3) + sp.lpmv(1, 2, x), np.float64, scale=1)


@in_depth
def test_harmonics_follow_their_formula(device):
    n, m = np.mgrid[:7, -7:8].astype(np.int32)
    k, theta, phi = np.minimum(abs(m), n), 0.75, 2.5
    norm = np.sqrt((2 - (m == 0)) * sp.factorial(n - k) / sp.factorial(n + k)) * (abs(m) <= n)
    expected = norm * sp.lpmv(k, n, np.cos(theta)) * np.where(m < 0, np.sin(k * phi), np.cos(k * phi))
    assert_close(special.sph_harm_real(n, m, theta, phi), expected, scale=1)


@pytest.mark.parametrize("name", CASES)
def test_plain_numbers_are_computed_in_f64(name):
    points = Trial(name, np.float64, 12)
    with np.errstate(all="ignore"):
        found = np.array(
            [getattr(special, name)(*point) for point in np.transpose(points.wide).tolist()], float
        )
    bound = stated_bounds()[name]["float64"]
    assert points.worst(found, bound)[0] <= bound


@in_depth
@pytest.mark.parametrize("name", CASES)
def test_the_slope_along_the_last_argument(device, name):
    function, reference = getattr(special, name), CASES[name].reference
    first = ((3, 2, 1.25) if name == "sph_harm_real" else (2, 3, 1.25))[: len(function.source.parameters) - 1]
    last = np.array(
        [0.25, 0.75] if first or name.startswith(("ellip", "erfinv")) else [0.25, 2.5, 9], np.float32
    )
    below, above = (reference(*np.broadcast_arrays(*first, exact(last) + step)) for step in (-1e-6, 1e-6))
    found = function.backward(np.ones_like(last), *first, last)[-1]
    np.testing.assert_allclose(found, (above - below) / 2e-6, rtol=1e-4, atol=1e-9)


@in_depth
def test_a_slope_along_a_shape_is_nan_and_spoils_no_other(device):
    a, x = np.full(3, 2, np.float32), np.array([0, 1, 5], np.float32)
    along_a, along_x = special.gammainc.backward(np.ones_like(x), a, x)
    assert np.isnan(along_a).all()
    assert_close(along_x, exact(x) * np.exp(-exact(x)))
    assert_close(special.airy_ai.backward(np.ones_like(x), -x)[0], sp.airy(-exact(x))[1], scale=1)
