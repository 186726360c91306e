"""The heat, ray-marching and PyTorch examples, from their sources and as exported."""

import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from browser.exporting import compile_to
from PIL import Image
from ray_tracing import assert_is_the_scene
from scipy.fft import dctn, idctn

import fourfold as ff

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.drivers_only


@pytest.fixture(scope="module")
def examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A function of an example's exported module, by their names."""
    out = tmp_path_factory.mktemp("shaders")
    compile_to(out, EXAMPLES / "heat.py")
    compile_to(out, EXAMPLES / "raymarch.py")
    compile_to(out, EXAMPLES / "torch_layer.py", "--backward")
    return lambda module, name: runpy.run_path(str(out / "python" / f"{module}.py"))[name]


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def diffused(start, steps, rate=0.2):
    """With insulated edges, cosines are the stencil's eigenvectors, so each merely decays."""
    decay = [4 * np.sin(np.arange(n) * np.pi / (2 * n)) ** 2 for n in start.shape]
    return idctn(dctn(start.astype(float)) * (1 - rate * np.add.outer(*decay)) ** steps)


@pytest.mark.parametrize("shape", [(9, 16), (7, 5)])
def test_heat_spreads_as_its_modes_decay(device, examples, exported, shape):
    start, new = random(*shape), np.empty(shape, np.float32)
    found = examples("heat").simulate(ff.asarray(start), 11).numpy()
    np.testing.assert_allclose(found, diffused(start, 11), atol=1e-6)
    exported("heat", "diffuse")(new, start, 0.25, threads=shape)
    np.testing.assert_allclose(new, diffused(start, 1, 0.25), atol=1e-6)


def test_the_heat_program_keeps_the_heat_and_plots_it(examples, tmp_path, capsys):
    with ff.device("interpreter"):
        examples("heat").main(["--side", "8", "--steps", "5", "--plot", str(tmp_path / "a plot.png")])
    assert "8.0 at the start, 8.0 at the end" in capsys.readouterr().out
    start = np.zeros((8, 8))
    start[2:4, :4] = 1
    red = np.asarray(Image.open(tmp_path / "a plot.png"))[..., 0]
    np.testing.assert_allclose(red, 255 * np.minimum(3 * diffused(start, 5), 1), atol=1.001)


def test_marched_rays_meet_what_exact_ones_do(device, examples, exported, tmp_path):
    examples("raymarch").main(["--height", "40", "--angle", "0.5", "--plot", str(tmp_path / "balls.png")])
    assert_is_the_scene(np.asarray(Image.open(tmp_path / "balls.png")), 0.5)
    image = np.zeros((31, 45, 4), np.uint8)
    exported("raymarch", "render")(image, 2.0, threads=(31, 45))
    assert_is_the_scene(image, 2.0)


def gaussians(inputs, seed):
    """The layer's result and gradients, by PyTorch in f64."""
    x, centres, sharpness = leaves = [torch.as_tensor(each).double().requires_grad_() for each in inputs]
    out = torch.exp(-sharpness * (x[:, None] - centres).square().sum(-1))
    return out.detach(), *torch.autograd.grad(out, leaves, torch.as_tensor(seed).double())


def test_the_layer_has_pytorchs_gradients(device, examples, exported):
    inputs, seed = (random(6, 3), random(5, 3), random(5)), random(6, 5)
    leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    result = examples("torch_layer").radial_basis_op(*leaves)
    through_torch = result.detach(), *torch.autograd.grad(result, leaves, torch.tensor(seed))
    out, grads = np.empty_like(seed), [*map(np.zeros_like, inputs)]
    exported("torch_layer", "radial_basis")(*inputs, out, threads=out.shape)
    exported("torch_layer", "radial_basis_backward")(*inputs, out, *grads, seed, threads=out.shape)
    for expected, *found in zip(gaussians(inputs, seed), through_torch, (out, *grads), strict=True):
        for each in found:
            np.testing.assert_allclose(each, expected, atol=2e-6)


def test_the_layer_learns_and_refuses_other_widths(examples, capsys):
    with ff.device("interpreter"), torch.random.fork_rng([]):
        examples("torch_layer").main(["--steps", "50"])
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 10
    with pytest.raises(ValueError, match="expected 2 features, not 3"):
        examples("torch_layer").RadialBasis(2, 4)(torch.ones(1, 3))
