"""A PyTorch layer of radial basis functions. It is one kernel, and fourfold derives its gradient.

python examples/torch_layer.py [--steps 200]
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fourfold as ff
from fourfold import Array, f32


@ff.kernel
def radial_basis(x: Array[f32], centres: Array[f32], sharpness: Array[f32], out: Array[f32]) -> None:
    """A Gaussian of each row's distance from each centre, with no array of all the differences."""
    row, unit = ff.global_id(0), ff.global_id(1)
    squares = 0.0
    for k in range(x.shape[1]):
        squares += (x[row, k] - centres[unit, k]) ** 2
    out[row, unit] = ff.exp(-sharpness[unit] * squares)


radial_basis_op: Callable[[Tensor, Tensor, Tensor], Tensor] = ff.torch_op(
    radial_basis,
    outputs={"out": lambda x, centres: x.new_empty(x.shape[0], centres.shape[0])},
    threads=lambda out: out.shape,
)


class RadialBasis(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(units, features))
        self.log_sharpness = nn.Parameter(torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        # The kernel would read past the end of each centre.
        if x.shape[-1] != self.centres.shape[1]:
            raise ValueError(f"expected {self.centres.shape[1]} features, not {x.shape[-1]}")
        return radial_basis_op(x, self.centres, self.log_sharpness.exp())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args(arguments).steps
    torch.manual_seed(0)
    x = torch.randn(256, 2)
    target = (2 * x[:, :1]).sin() * x[:, 1:].cos()
    model = nn.Sequential(RadialBasis(2, 32), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(steps + 1):
        optimiser.zero_grad()
        loss = (model(x) - target).square().mean()
        loss.backward()
        optimiser.step()
        if step % 50 == 0 or step == steps:
            print(f"Step {step} on {ff.device()}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
