"""A small model with a fourfold op. As a script, it is one of two DDP workers: `FOLDER RANK`."""

import os
import sys
from pathlib import Path

import torch

import fourfold as ff


@ff.elementwise
def swish(x, beta):
    return x / (1.0 + ff.exp(-beta * x))


swish_op = ff.torch_op(swish)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        self.beta = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.last(swish_op(self.hidden(x), self.beta))


def new_model():
    torch.manual_seed(0)
    return Model()


def train(model, rows):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))[rows]
    with ff.device("interpreter"):
        for _ in range(5):
            model.zero_grad()
            (model(x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
    return getattr(model, "module", model).state_dict()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    trained = train(torch.nn.parallel.DistributedDataParallel(new_model()), slice(rank, None, 2))
    torch.save(trained, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
