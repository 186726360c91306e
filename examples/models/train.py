"""Train a small Llama-style transformer to predict a file's next byte: python train.py book.txt

Every op has an `op_backward(dy, *arguments)`, so a short tape gives all gradients. A whole step is one graph.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fourfold as ff
from fourfold import DeviceArray, f32, i32, ops

BYTES, WIDTH, INNER, HEADS, LAYERS = 256, 64, 128, 2, 2
BATCH, LENGTH = 4, 32
RATE, DECAY, MOMENTUM, MEMORY = 3e-3, 0.01, 0.9, 0.999
# These ops only move elements, so each one's gradient is the other.
INVERSES = {"split_heads": "merge_heads", "merge_heads": "split_heads"}


class Tape:
    """Runs ops by name, and remembers them."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, tuple[Any, ...], dict[str, Any], DeviceArray]] = []

    def __call__(self, op: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(ops, op)(*arguments, **options)
        self.calls.append((op, arguments, options, result))
        return result

    def gradients(self, last: DeviceArray) -> dict[int, DeviceArray]:
        """By the `id` of each input, given the gradient of the last result."""
        found = {id(self.calls[-1][-1]): last}
        for op, arguments, options, result in reversed(self.calls):
            dy = found.pop(id(result))
            if op in INVERSES:
                parts = getattr(ops, INVERSES[op])(dy, *arguments[1:])
            else:
                parts = getattr(ops, f"{op}_backward")(dy, *arguments, **options)
            inputs = [x for x in arguments if isinstance(x, DeviceArray) and x.dtype == np.float32]
            for x, part in zip(inputs, parts if isinstance(parts, tuple) else [parts], strict=True):
                found[id(x)] = found[id(x)] + part if id(x) in found else part
        return found


def first_weights(seed: int) -> dict[str, NDArray[np.float32]]:
    """Named as `transformers` names a Llama's, less "model." and ".weight"."""
    shapes = {"embed_tokens": (BYTES, WIDTH), "norm": (WIDTH,)}
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        shapes |= {f"{layer}.{norm}_layernorm": (WIDTH,) for norm in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (WIDTH, INNER)
    random = np.random.default_rng(seed)
    return {
        name: (random.normal(0, 0.05, shape) if len(shape) == 2 else np.ones(shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def logits_of(run: Tape, weights: Mapping[str, DeviceArray], tokens: DeviceArray) -> Any:
    def linear(x: DeviceArray, name: str) -> Any:
        return run("linear", x, weights[f"{name}_proj"])

    x, layout = run("embedding", weights["embed_tokens"], tokens), (BATCH, LENGTH, HEADS)
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        h = run("rms_norm", x, weights[f"{layer}.input_layernorm"])
        q, k, v = (run("split_heads", linear(h, f"{layer}.self_attn.{name}"), *layout) for name in "qkv")
        q, k = (run("rope", each, 1, WIDTH // HEADS) for each in (q, k))
        mixed = run("merge_heads", run("scaled_dot_product_attention", q, k, v, causal=True), *layout)
        x = run("add", x, linear(mixed, f"{layer}.self_attn.o"))
        h = run("rms_norm", x, weights[f"{layer}.post_attention_layernorm"])
        h = run("swiglu", linear(h, f"{layer}.mlp.gate"), linear(h, f"{layer}.mlp.up"))
        x = run("add", x, linear(h, f"{layer}.mlp.down"))
    return run("linear", run("rms_norm", x, weights["norm"]), weights["embed_tokens"])


@ff.elementwise
def cross_entropy(logit: f32, log_total: f32, byte: i32, target: i32) -> tuple[f32, f32]:
    """A logit's share of the mean loss, and its gradient."""
    wanted, count = f32(byte == target), BATCH * LENGTH
    return wanted * (log_total - logit) / count, (ff.exp(logit - log_total) - wanted) / count


@ff.kernel
def adamw(weight: ff.Array[f32], gradient: ff.Array[f32], moments: ff.Array[f32], step: f32) -> None:
    i = ff.global_id()
    mean = moments[0, i] = MOMENTUM * moments[0, i] + (1 - MOMENTUM) * gradient[i]
    square = moments[1, i] = MEMORY * moments[1, i] + (1 - MEMORY) * gradient[i] * gradient[i]
    change = mean / (1 - MOMENTUM**step) / (ff.sqrt(square / (1 - MEMORY**step)) + 1e-8)
    weight[i] -= RATE * (change + DECAY * weight[i])


def random_batches(text: bytes, count: int, seed: int) -> Iterator[NDArray[np.int32]]:
    """Passages of LENGTH + 1 bytes."""
    if len(text) <= LENGTH:
        raise ValueError(f"the text must have more than {LENGTH} bytes, not {len(text)}")
    passages = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), LENGTH + 1)
    random = np.random.default_rng(seed)
    return (random.choice(passages, BATCH).astype(np.int32) for _ in range(count))


def train(weights: Mapping[str, DeviceArray], batches: Iterable[NDArray[np.int32]]) -> Iterator[float]:
    """Updates the weights in place, and gives the loss before each update."""
    passages, step, tape = ff.zeros((BATCH, LENGTH + 1), i32), ff.scalar(f32), Tape()
    moments = {name: ff.zeros((2, weight.size), f32) for name, weight in weights.items()}
    with ff.capture() as graph:
        logits = logits_of(tape, weights, passages[:, :-1].flatten())
        log_totals, targets = ops.logsumexp(logits, -1, keepdims=True), passages[:, 1:].reshape(-1, 1)
        shares, slopes = cross_entropy(logits, log_totals, ops.arange(BYTES), targets)
        loss, gradients = ops.sum(shares), tape.gradients(slopes)
        for name, weight in weights.items():
            adamw(weight.ravel(), gradients[id(weight)].ravel(), moments[name], step, threads=weight.size)
    for number, batch in enumerate(batches, 1):
        passages[...] = batch
        step.set(number)
        graph.replay()
        yield loss.item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer, and print its loss.")
    parser.add_argument("text", nargs="?", default=Path(__file__), type=Path, help="by default, this script")
    parser.add_argument("--steps", default=100, type=int)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    try:
        batches = random_batches(options.text.read_bytes(), options.steps, seed=0)
        weights = {name: ff.asarray(weight) for name, weight in first_weights(seed=0).items()}
    except (OSError, ValueError, ff.DeviceError) as error:
        sys.exit(f"error: {error}")
    for step, loss in enumerate(train(weights, batches), 1):
        if step in (1, options.steps) or step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
