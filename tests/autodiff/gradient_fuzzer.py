"""Compares `kernel.backward` with PyTorch's autograd, which runs the same source as Python on f64 scalars.

For a longer campaign than the tests': `python gradient_fuzzer.py FIRST_SEED COUNT [DEVICE]`, in this folder.
"""

import collections
import itertools
import re
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from gradient_programs import BLOCKS, COLUMNS, SIZE, THREADS, program

import fourfold as ff

_HEADER = "import fourfold as ff\nfrom fourfold import Array, f64, i32\n"
_SHAPES = {"x": (SIZE,), "w": (SIZE,), "state": (SIZE, COLUMNS), "out": (SIZE, COLUMNS), "sums": (COLUMNS,)}
_RENAMED = {"min": "minimum", "max": "maximum"}
_FOLDS = {
    "barrier": lambda values: values,
    "block_sum": lambda values: values.sum().expand(THREADS),
    "block_max": lambda values: values.amax().expand(THREADS),
    "block_min": lambda values: values.amin().expand(THREADS),
    "block_scan": lambda values: values.cumsum(0),
    "block_broadcast": lambda values, thread: values[thread].expand(THREADS),
}


def _tensor(value):
    return torch.as_tensor(value, dtype=torch.float64)


class _Language:
    """Stands for `ff`. A kernel becomes a generator, which yields where its threads meet."""

    def __init__(self):
        self.thread, self.block_memory = 0, {}

    def __getattr__(self, name):
        if name in _FOLDS:
            return lambda value=0.0, *others: (name, _tensor(value), others)
        return lambda *args: getattr(torch, _RENAMED.get(name, name))(*map(_tensor, args))

    def func(self, function):
        return function

    def kernel(self, block):
        return self.func

    def global_id(self):
        return self.thread

    def thread_id(self):
        return self.thread % THREADS

    def local(self, _, size):
        return [_tensor(0.0)] * size

    def shared(self, _, size):
        return self.block_memory

    def atomic_add(self, array, index, value):
        array[index] = array[index] + value

    def grad(self, function, argnum=0):
        def slope(*args):
            args, step = list(args), _tensor(0.0).requires_grad_()
            args[argnum] = args[argnum] + step
            return torch.autograd.grad(function(*args) + 0 * step, step, create_graph=True)[0]

        return slope


def _run_as_python(source, arrays, scale, n):
    # `+=` would change a tensor that another variable holds too.
    source = re.sub(r"^( *)(.+?) \+= (.+)$", r"\1\2 = \2 + \3", source, flags=re.MULTILINE)
    source = re.sub(r"ff\.(barrier|block_\w+)\(.*$", r"(yield \g<0>)", source, flags=re.MULTILINE)
    language = _Language()
    namespace = {"ff": language, "Array": list, "f64": None, "i32": None}
    exec(source + "    return\n    yield\n", namespace)
    for block in range(BLOCKS):
        threads = [namespace["kernel"](*arrays.values(), scale, n) for _ in range(THREADS)]
        replies = [None] * THREADS
        while True:
            requests = []
            for language.thread, thread, reply in zip(itertools.count(block * THREADS), threads, replies):
                try:
                    requests.append(thread.send(reply))
                except StopIteration:
                    continue
            if not requests:
                break
            name, _, others = requests[0]
            replies = list(_FOLDS[name](torch.stack([value for _, value, _ in requests]), *others))


def _expected(source, values, seeds, n):
    leaves = {name: _tensor(value).requires_grad_() for name, value in values.items()}
    arrays = {
        name: {index if len(index) > 1 else index[0]: leaves[name][index] for index in np.ndindex(shape)}
        for name, shape in _SHAPES.items()
    }
    _run_as_python(source, arrays, leaves["scale"], n)
    loss = sum(value * seeds[name][index] for name in seeds for index, value in arrays[name].items())
    loss.backward()
    return {
        name: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        for name, leaf in leaves.items()
        if name not in ("out", "sums")
    }


def check_seed(seed, folder):
    """Returns "agreed", or "refused" for a program that needs values which it has overwritten."""
    source, cooperative = program(seed)
    path = Path(folder) / f"program_{seed}.py"
    path.write_text(_HEADER + source)
    kernel = runpy.run_path(str(path))["kernel"]
    rng, n = np.random.default_rng(seed), seed % 5
    values = {name: rng.normal(size=shape) for name, shape in (_SHAPES | {"scale": ()}).items()}
    seeds = {name: rng.normal(size=_SHAPES[name]) for name in ("state", "out", "sums")}
    grads = {name: seeds[name].copy() if name in seeds else np.zeros_like(v) for name, v in values.items()}
    launch = {"blocks": BLOCKS} if cooperative else {"threads": SIZE}
    try:
        kernel.backward(*values.values(), n, grads=grads, before={"state": values["state"]}, **launch)
    except ff.CompileError as error:
        if "may have overwritten" not in error.message:
            raise
        return "refused"
    for name, wanted in _expected(source, values, seeds, n).items():
        np.testing.assert_allclose(grads[name], wanted, 1e-7, 1e-9, False, f"{name}, seed {seed}:\n{source}")
    return "agreed"


def main(first, count, device="interpreter"):
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, ff.device(device):
        for seed in range(int(first), int(first) + int(count)):
            try:
                outcomes[check_seed(seed, folder)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
