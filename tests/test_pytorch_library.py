"""The bridge for library ops, tried with every kind of argument and result that their convention allows."""

import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import fourfold as ff

sys.path.insert(0, str(Path(__file__).parent / "ops"))
from gradient_support import check_bridge
from ops_support import normal

LIBRARY = types.ModuleType("fourfold.kernels_src.for_tests")


def in_library(function):
    function.__module__ = LIBRARY.__name__
    setattr(LIBRARY, function.__name__, function)
    return function


@pytest.fixture(autouse=True)
def _library(monkeypatch):
    monkeypatch.setitem(sys.modules, LIBRARY.__name__, LIBRARY)


def factor(kernel_size, padding, mode):
    return float(np.prod(kernel_size) + (7 if padding == "same" else np.sum(padding)) + len(mode))


@in_library
def mixed(
    x: Any,
    indices: Any,
    bias: Any,
    weight: Any,
    kernel_size: Any,
    padding: int | str | tuple[int, int] = (0, 1),
    *,
    mode: str = "a",
    out: Any = None,
) -> tuple[Any, Any, Any]:
    y = x * weight * factor(kernel_size, padding, mode)
    return y if bias is None else y + bias, indices + 1, x * x


@in_library
def mixed_backward(dy, x, indices, bias, weight, kernel_size, padding=(0, 1), *, mode="a"):
    scaled = dy[0] * factor(kernel_size, padding, mode)
    return scaled * weight + 2 * x * dy[1], None if bias is None else dy[0], scaled * x


@in_library
def masked(x: Any, mask: Any = None, scale: float | None = None) -> tuple[Any, ...]:
    return x * mask * scale, x + 1


@in_library
def masked_backward(dy, x, mask=None, scale=None):
    return dy[0] * mask * scale + dy[1]


X, WEIGHT, BIAS = (normal((3, 4), seed=seed) for seed in range(3))
INDICES = np.arange(3, dtype=np.int32)


@pytest.mark.parametrize(
    ("bias", "rest", "options"),
    [
        (BIAS, [(2, 3)], {"mode": "abc", "thorough": True}),
        (None, [2, "same"], {"thorough": True}),
        (None, [[2, 2], 1], {}),
    ],
)
def test_every_kind_of_argument_and_result(bias, rest, options):
    check_bridge(mixed, mixed_backward, mixed, X, INDICES, bias, WEIGHT, *rest, **options)


def test_any_number_of_results():
    check_bridge(masked, masked_backward, masked, X, WEIGHT, scale=0.5, constant=[1], thorough=True)


def test_a_gradient_that_the_backward_lacks_is_refused():
    x, mask = (torch.ones(2, requires_grad=True) for _ in range(2))
    with pytest.raises(ValueError, match="masked_backward gives no gradient for 'mask'"):
        ff.torch_op(masked, masked_backward)(x, mask, 1.0)[0].sum().backward()


def test_a_wrong_gradient_fails_the_check():
    with pytest.raises(AssertionError, match="the gradient of argument 0"):
        check_bridge(
            masked,
            masked_backward,
            lambda x, m, scale: (x * m * scale, x.detach() + 1),
            X,
            WEIGHT,
            scale=2.0,
            constant=[1],
        )
